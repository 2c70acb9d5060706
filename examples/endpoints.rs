//! A protocol of our own over replicas that the program names, one of which is down.

use std::convert::Infallible;
use std::io;

use futures_util::stream;
use tower::discover::Change;
use tower::{ServiceBuilder, ServiceExt};
use tower_ballast::{BoxError, Endpoint, FnProtocol, Names, Policies, Repeat, Stamp};

#[derive(Clone, Default)]
struct Lookup {
    node: String,
}

/// Stands for a client that connects to `lookup.node`.
async fn send(lookup: Lookup) -> io::Result<String> {
    match lookup.node.as_str() {
        "10.0.0.1:7000" => Err(io::ErrorKind::ConnectionRefused.into()),
        _ => Ok(lookup.node),
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let cache = Policies::parse("cache", "")?.service("cache")?;
    let protocol = FnProtocol::<Lookup, String>::new()
        .repeat(|_| Repeat::Safe)
        .stamp(|lookup, stamp| {
            if let Stamp::Endpoint(endpoint) = stamp {
                lookup.node = endpoint.node().to_owned();
            }
        })
        .names(|lookup| Names::new().with_node(&lookup.node));
    let client = ServiceBuilder::new()
        .layer(cache.stack(protocol))
        .service_fn(send);
    let ask = || client.clone().oneshot(Lookup::default());

    cache.set_endpoints([
        "tcp://10.0.0.1:7000".parse()?,
        "tcp://10.0.0.2:7000".parse()?,
    ]);
    println!("{} answered", ask().await?);

    // Stands for a watch on a service registry.
    let third: Endpoint = "tcp://10.0.0.3:7000".parse()?;
    let changes = stream::iter([Ok::<_, Infallible>(Change::Insert("third", third))]);
    tokio::spawn(cache.discover(changes));
    println!("{} answered", ask().await?);

    let answer = cache.call().run_on(|endpoint| {
        let node = endpoint.as_ref().map_or("localhost:7000", Endpoint::node);
        send(Lookup { node: node.into() })
    });
    println!("{} answered a closure", answer.await?);
    Ok(())
}
