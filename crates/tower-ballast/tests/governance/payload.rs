use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::governance::{Declaration, Digest, DigestFuture};
use tower_ballast::{Error, Failure, Protocol, Repeat};

use crate::rig::*;

/// Masks afresh for each attempt, with a new salt, and declares the result.
#[derive(Clone, Default)]
struct Remasking(Arc<AtomicU32>);

struct Row(String, Declaration);

impl Remasking {
    fn mask(&self) -> Row {
        let text = format!("name-{}", self.0.fetch_add(1, SeqCst));
        let declaration = Declaration::new().masked(Digest::of(&text));
        Row(text, declaration)
    }
}

impl Protocol<Row, u32> for Remasking {
    type Saved = ();

    fn save(&self, _: &mut Row) {}

    fn restore(&self, (): &()) -> Option<Row> {
        Some(self.mask())
    }

    fn classify(&self, result: Result<&u32, &Error>) -> Option<Failure> {
        busy(result)
    }

    fn repeat(&self, _: &Row) -> Repeat {
        Repeat::Safe
    }

    fn declaration<'a>(&'a self, row: &'a Row) -> Option<&'a Declaration> {
        Some(&row.1)
    }

    fn digest(&self, row: &mut Row) -> Option<DigestFuture> {
        Some(Box::pin(std::future::ready(Ok(Digest::of(&row.0)))))
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_cannot_send_a_payload_that_was_masked_again() {
    let (world, protocol) = (World::new(), Remasking::default());
    let stack = world
        .service("governance.require = ['masked']")
        .stack(protocol.clone());
    let backend = world.clone();
    let result = stack
        .layer(service_fn(move |_: Row| backend.send(1)))
        .oneshot(protocol.mask())
        .await;
    assert_eq!(denial(result), "NotMasked");
    assert_eq!(world.story(), ["denied 2 NotMasked"]);
    assert_eq!(world.sent(), 1);
}

#[tokio::test(start_paused = true)]
async fn only_the_declared_payload_is_sent() {
    let good = Digest::of("good");
    let (masked, validated) = (
        Declaration::new().masked(good),
        Declaration::new().validated(good),
    );
    for (rule, code, declared, other) in [
        ("masked", "NotMasked", &masked, &validated),
        ("validated", "NotValidated", &validated, &masked),
    ] {
        let world = World::new();
        let service = world.service(&format!("governance.require = ['{rule}']"));
        let carrying = |declared: &Declaration, payload| {
            call(&service)
                .declaration(declared.clone())
                .digest(move || Digest::of(payload))
                .run(|| world.send(1))
        };
        let unseen = call(&service)
            .declaration(declared.clone())
            .run(|| world.send(1));

        assert_eq!(denial(carrying(declared, "raw").await), code);
        assert_eq!(denial(carrying(other, "good").await), code);
        assert_eq!(denial(unseen.await), "PayloadUnreadable");
        assert_eq!(world.sent(), 0);
        assert_eq!(carrying(declared, "good").await.unwrap(), 2);
        assert_eq!(
            world.entries.lock().unwrap().last().unwrap().payload,
            Some(good)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_restricted_dataset_goes_only_to_its_listed_destinations() {
    let world = World::new();
    let service = world.service(
        "governance.restricted = ['sites -> archive:9000', 'sites->vault', 'sealed']
         operations.export.governance.dataset = 'sites'",
    );
    for (operation, dataset, node, allowed) in [
        ("", "sites", "archive:9000", true),
        ("", "sites", "VAULT", true),
        ("", "weather", "mirror", true),
        ("", "sites", "archive:9001", false),
        ("", "Sites ", "mirror", false),
        ("", "sites", "", false),
        ("", "sealed", "vault", false),
        ("export", "weather", "mirror", false),
    ] {
        let call = call(&service)
            .operation(operation)
            .node(node)
            .declaration(Declaration::new().dataset(dataset));
        match call.run(|| world.send(0)).await {
            Ok(_) => assert!(allowed, "{dataset} went to {node}"),
            denied => assert_eq!(
                (denial(denied).as_str(), allowed),
                ("DestinationNotListed", false)
            ),
        }
    }
    assert_eq!(world.sent(), 3);
}

#[tokio::test(start_paused = true)]
async fn failover_cannot_send_a_payload_that_was_masked_again() {
    let (world, protocol) = (World::new(), Remasking::default());
    let service = world.service("retry.enabled = false\ngovernance.require = ['masked']");
    let backend = world.clone();
    let transport = service_fn(move |_: Row| backend.send(1));
    let failover = service.failover(
        protocol.clone(),
        [("first", transport.clone()), ("second", transport)],
    );
    let result = failover.oneshot(protocol.mask()).await;
    assert_eq!((denial(result).as_str(), world.sent()), ("NotMasked", 1));
}
