use std::net::TcpStream;
use std::process::Child;

use ballast_tests::{ballast, free_addr, wait_until};
use tonic::Code;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::run_example;

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::test]
#[ignore = "builds the ballast command"]
async fn the_proxy_answers_grpc_callers_in_grpc() {
    let dir = tempfile::tempdir().unwrap();
    let policy = dir.path().join("health.toml");
    std::fs::write(&policy, "retry = { max_attempts = 3, base_delay = '1ms' }").unwrap();
    let mut command = ballast();
    let (listen, upstream) = (free_addr(), free_addr());
    command.arg("proxy").arg(&policy).current_dir(&dir);
    command.args(["--listen", &listen.to_string()]);
    command.args(["--upstream", &format!("http://{upstream}")]);
    let _proxy = Running(command.spawn().unwrap());
    wait_until("the proxy", || TcpStream::connect(listen).is_ok());

    let channel = Channel::from_shared(format!("http://{listen}")).unwrap();
    let mut client = HealthClient::new(channel.connect_lazy());
    let about = |service: &str| HealthCheckRequest {
        service: service.into(),
    };
    let down = client.check(about("")).await.unwrap_err();
    assert_eq!(down.code(), Code::Unavailable);
    assert_eq!(down.metadata().get("ballast-attempts").unwrap(), "3");
    assert_eq!(down.metadata().get("grpc-retry-pushback-ms").unwrap(), "-1");

    let (_reporter, health) = tonic_health::server::health_reporter();
    let incoming = TcpIncoming::bind(upstream).unwrap();
    tokio::spawn(Server::builder().serve_with_incoming(health, incoming));
    client.check(about("")).await.unwrap();
    let unknown = client.check(about("unknown")).await.unwrap_err();
    assert_eq!(unknown.code(), Code::NotFound);
}

#[test]
#[ignore = "builds an example"]
fn the_grpc_example_runs() {
    let printed = run_example("grpc", &[]);
    assert!(
        printed.contains("Serving") && printed.contains("NotFound"),
        "{printed}"
    );
}
