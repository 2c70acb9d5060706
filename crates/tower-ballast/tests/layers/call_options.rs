//! A closure's key, endpoints, transports and borrowed client combine freely.

use std::future::ready;
use std::io::{self, ErrorKind::ConnectionReset};

use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::idempotency::MemoryStore;
use tower_ballast::stack::{Lent, Target};
use tower_ballast::{Effect, Failure, FnProtocol, Names, Policies, Repeat, ServicePolicy, Stamp};

use crate::scripted::*;

fn keyed_replicas() -> ServicePolicy {
    let toml = "endpoints.urls = ['db://a', 'db://b']\nidempotency.scope = 'none'";
    let policies = Policies::parse("test", toml).unwrap().with_seed(7);
    let policies = policies.with_store(MemoryStore::new(100, 1 << 20));
    policies.service("test").unwrap()
}

fn place(target: &Target) -> String {
    let (node, transport) = (target.endpoint().unwrap().node(), target.transport());
    format!("{node} by {}", transport.unwrap())
}

#[tokio::test(start_paused = true)]
async fn one_claim_covers_endpoints_transports_and_a_borrowed_client() {
    let (service, mut connection) = (keyed_replicas(), Vec::new());
    let mut write = async || {
        let call = service.call().endpoints().transports(&["tls", "plain"]);
        let call = call.classifier(|result| {
            result.err()?;
            Some(Failure::transient("Down").with_effect(Effect::NotApplied))
        });
        let attempt = |mut connection: Lent<'_, Vec<String>>| {
            let place = place(Lent::target(&connection));
            connection.push(place.clone());
            ready(match place.ends_with("plain") {
                true => Ok(place),
                false => Err(io::Error::other("down")),
            })
        };
        let done = call.once("order-1").run_with(&mut connection, attempt);
        done.await.unwrap()
    };
    let (first, repeated) = (write().await, write().await);
    assert_eq!(first, repeated);
    assert_eq!(connection.last(), Some(&first));
    let by_plain = connection.iter().filter(|it| it.ends_with("plain"));
    assert_eq!(by_plain.count(), 1);
    for tried in ["a by tls", "b by tls"] {
        assert!(connection.iter().any(|it| it == tried), "{connection:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn keyed_work_that_may_have_happened_goes_to_no_other_endpoint_or_transport() {
    let (service, sent) = (keyed_replicas(), Log::new());
    for _ in 0..2 {
        let (call, sent) = (service.call::<()>(), sent.clone());
        let call = call.endpoints().transports(&["tls", "plain"]);
        let lost = call.once("order-1").run_to(move |target| {
            sent.push(place(&target));
            async { Err(io::Error::from(ConnectionReset)) }
        });
        assert_eq!(lost.await.unwrap_err().effect(), Effect::Unknown);
    }
    assert_eq!(sent.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_safe_closure_is_hedged_unless_it_borrows_a_client() {
    let (service, began) = (policy("hedge.after = '1s'"), Instant::now());
    let attempts = Log::new();
    let read = || {
        let takes = [secs(5), secs(1), secs(5)][attempts.push(())];
        async move {
            sleep(takes).await;
            io::Result::Ok(())
        }
    };
    service.call().repeat(Repeat::Safe).run(read).await.unwrap();
    assert_eq!((attempts.count(), began.elapsed()), (2, secs(2)));

    let call = service.call().repeat(Repeat::Safe);
    call.run_with(&mut (), |_| read()).await.unwrap();
    assert_eq!((attempts.count(), began.elapsed()), (3, secs(7)));
}

#[tokio::test(start_paused = true)]
async fn a_fallback_is_skipped_unless_it_may_have_credentials_or_is_sent_none() {
    for (forwards, strips) in [(false, false), (true, false), (false, true)] {
        let toml = format!("fallback = [{{ urls = 'db://b', forward_credentials = {forwards} }}]");
        let only_b = |is_b: bool| ready(is_b.then_some(()).ok_or(io::Error::from(ConnectionReset)));
        let mut call = policy(&toml).call().repeat(Repeat::Safe);
        let mut protocol = FnProtocol::<String, ()>::new()
            .repeat(|_| Repeat::Safe)
            .names(|node| Names::new().with_node(node))
            .stamp(|node, stamp| {
                if let Stamp::Endpoint(endpoint) = stamp {
                    endpoint.node().clone_into(node);
                }
            });
        if strips {
            (call, protocol) = (call.strips_credentials(), protocol.strips_credentials());
        }
        let by_closure = call.run_on(|endpoint| only_b(endpoint.is_some())).await;
        let service = policy(&toml)
            .stack(protocol)
            .layer(service_fn(move |node: String| only_b(node == "b")));
        let by_service = service.oneshot("a".into()).await;
        assert_eq!(
            [by_closure.is_ok(), by_service.is_ok()],
            [forwards || strips; 2]
        );
    }
}
