//! A tonic client and server, each with the stack. The client calls before the server is up.

use std::time::Duration;

use tokio::net::TcpSocket;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::ServiceBuilder;
use tower_ballast::{BoxError, Policies};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let socket = TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let url = format!("http://{}", socket.local_addr()?);
    tokio::spawn(serve_late(socket));

    let policies = Policies::parse(
        "health",
        "preset = 'http-api'\nwarmup = { max = '1m', refused = true }",
    )?;
    let channel = ServiceBuilder::new()
        .layer(policies.service("health")?.http_client())
        .service(Channel::from_shared(url)?.connect_lazy());
    let mut health = HealthClient::new(channel);

    for service in ["", "unknown"] {
        let request = HealthCheckRequest {
            service: service.into(),
        };
        match health.check(request).await {
            Ok(reply) => println!("{service:?} is {:?}", reply.get_ref().status()),
            Err(status) => println!("{service:?} failed with {:?}", status.code()),
        }
    }
    Ok(())
}

async fn serve_late(socket: TcpSocket) -> Result<(), BoxError> {
    tokio::time::sleep(Duration::from_secs(1)).await;
    let policies = Policies::parse("health-server", "timeout.attempt = '2s'")?;
    let (_reporter, health) = tonic_health::server::health_reporter();
    Server::builder()
        .layer(policies.service("health-server")?.http_server())
        .add_service(health)
        .serve_with_incoming(TcpIncoming::from(socket.listen(128)?))
        .await?;
    Ok(())
}
