//! Forty nodes with two transports each. First one transport dies, and then thirty of the nodes.
//!
//! `cargo run -p ballast-examples --example cluster`

mod node;

use tower_ballast::breaker::BreakerState;
use tower_ballast::{BoxError, Policies, Repeat, ServicePolicy};

use node::Node;

const NODES: usize = 40;
const DOOMED: usize = 30;
const CALLS_EACH: u32 = 10;

/// Gives the transport that answered.
async fn ping(cluster: &ServicePolicy, node: &Node) -> Result<&'static str, tower_ballast::Error> {
    let call = cluster.call().node(node.name.clone()).repeat(Repeat::Safe);
    call.failover(&["http", "tcp"], |transport| async move {
        node.ask(transport).await.map(|_| transport)
    })
    .await
}

#[derive(Debug, Default, PartialEq)]
struct Tally {
    by_http: u32,
    by_tcp: u32,
    failed: u32,
    /// Connections to a dead port.
    wasted: u32,
}

/// Calls every node in turn, and tallies the doomed nodes and the others apart.
async fn survey(cluster: &ServicePolicy, nodes: &[Node]) -> [Tally; 2] {
    let mut tallies = <[Tally; 2]>::default();
    for _ in 0..CALLS_EACH {
        for (index, node) in nodes.iter().enumerate() {
            let tally = &mut tallies[usize::from(index >= DOOMED)];
            match ping(cluster, node).await {
                Ok("http") => tally.by_http += 1,
                Ok(_) => tally.by_tcp += 1,
                Err(_) => tally.failed += 1,
            }
            tally.wasted += node.http.take_wasted() + node.tcp.take_wasted();
        }
    }
    tallies
}

struct Phase {
    title: &'static str,
    tallies: [Tally; 2],
    brake: BreakerState,
}

async fn story() -> Result<Vec<Phase>, BoxError> {
    let policies = Policies::parse("cluster", include_str!("cluster.toml"))?;
    let cluster = policies.service("cluster")?;
    let brake = cluster.breaker("brake")?;
    let mut nodes = Vec::new();
    for number in 1..=NODES {
        nodes.push(Node::start(format!("node-{number:02}")).await?);
    }
    let phase = async |title| Phase {
        title,
        tallies: survey(&cluster, &nodes).await,
        brake: brake.summary()[0].state(),
    };

    let healthy = phase("All is well").await;
    nodes.iter().for_each(|node| node.http.kill());
    let one_transport = phase("HTTP dies on every node").await;
    nodes[..DOOMED].iter().for_each(|node| node.tcp.kill());
    Ok(vec![healthy, one_transport, phase("Nodes 1-30 die").await])
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    for Phase {
        title,
        tallies,
        brake,
    } in story().await?
    {
        println!("{title} (the brake is {})", brake.as_str());
        for (group, tally) in ["1-30", "31-40"].into_iter().zip(tallies) {
            let Tally {
                by_http,
                by_tcp,
                failed,
                wasted,
            } = tally;
            println!(
                "  nodes {group:<5}  http {by_http:>3}  tcp {by_tcp:>3}  failed {failed:>3}  sent to a dead port {wasted:>3}"
            );
        }
    }
    Ok(())
}

#[tokio::test]
async fn calls_move_to_the_other_transport_and_ten_survivors_lose_none() {
    let phases = story().await.unwrap();
    let tally = |by_http, by_tcp, failed, wasted| Tally {
        by_http,
        by_tcp,
        failed,
        wasted,
    };
    assert_eq!(
        phases[0].tallies,
        [tally(300, 0, 0, 0), tally(100, 0, 0, 0)]
    );
    // A dead port is tried three times, which opens its breaker.
    assert_eq!(
        phases[1].tallies,
        [tally(0, 300, 0, 90), tally(0, 100, 0, 30)]
    );
    assert_eq!(
        phases[2].tallies,
        [tally(0, 0, 300, 90), tally(0, 100, 0, 0)]
    );
    let tripped: Vec<_> = phases
        .iter()
        .map(|p| p.brake == BreakerState::Open)
        .collect();
    assert_eq!(tripped, [false, false, true]);
}
