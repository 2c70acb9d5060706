use std::rc::Rc;

use tower::{Service, ServiceBuilder, ServiceExt};
use tower_ballast::governance::Declaration;
use tower_ballast::{
    CircuitBreakerLayer, Effect, FnProtocol, GovernanceLayer, Repeat, RetryLayer, Stop,
};

use crate::rig::*;

const CONSENT: &str = "governance.require = ['consent']\n";

#[tokio::test(start_paused = true)]
async fn consent_withdrawn_during_a_backoff_sleep_stops_the_next_attempt() {
    let world = World::new();
    let service = world.service(CONSENT);
    let attempts = on_behalf_of("ann", call(&service).run(|| world.send(9)));
    let (result, ()) = tokio::join!(attempts, async {
        tokio::time::sleep(SLEEP / 2).await;
        world.withdraw();
    });

    let error = result.unwrap_err();
    assert_eq!((error.attempts(), error.stop()), (1, Some(Stop::Refused)));
    assert_eq!(
        error.effect(),
        Effect::Unknown,
        "the first attempt still counts"
    );
    assert_eq!(denial(Err::<(), _>(error)), "NoConsent");
    assert_eq!(world.sent(), 1);
    assert_eq!(world.story(), ["denied 2 NoConsent"]);
}

#[tokio::test(start_paused = true)]
async fn consent_is_for_one_subject_and_one_purpose() {
    let world = World::new();
    let service = world.service(CONSENT);
    let send = || world.send(0);
    let marketing = call(&service).declaration(Declaration::new().purpose("marketing"));
    let by_policy = world.service("governance = { require = ['consent'], purpose = 'ads' }");

    assert_eq!(
        denial(on_behalf_of("bob", call(&service).run(send)).await),
        "NoConsent"
    );
    assert_eq!(
        denial(on_behalf_of("ann", marketing.run(send)).await),
        "NoConsent"
    );
    assert_eq!(
        denial(on_behalf_of("ann", call(&by_policy).run(send)).await),
        "NoConsent"
    );
    assert_eq!(
        denial(on_behalf_of(" ", call(&service).run(send)).await),
        "SubjectMissing"
    );
    assert_eq!(denial(call(&service).run(send).await), "SubjectMissing");
    assert_eq!(
        on_behalf_of("ann", call(&service).run(send)).await.unwrap(),
        1
    );
}

#[tokio::test(start_paused = true)]
async fn an_erasure_needs_a_subject_but_no_consent() {
    let world = World::new();
    let service = world.service(&format!(
        "{CONSENT}operations.forget.governance.erasure = true"
    ));
    let declared = || call(&service).declaration(Declaration::new().erasure());
    let send = || world.send(0);

    on_behalf_of("bob", declared().run(send)).await.unwrap();
    on_behalf_of("bob", call(&service).operation("forget").run(send))
        .await
        .unwrap();
    assert_eq!(denial(declared().run(send).await), "SubjectMissing");

    let nested = on_behalf_of(
        "bob",
        declared().run(|| async {
            Ok::<_, std::io::Error>({
                assert_eq!(
                    denial(call(&service).run(send).await),
                    "NoConsent",
                    "an erasure is not inherited"
                );
                0
            })
        }),
    );
    nested.await.unwrap();
    assert_eq!(world.sent(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_stored_result_is_not_served_without_consent() {
    let world = World::new();
    let service = world.service(
        "idempotency.scope = 'none'\ngovernance = { require = ['consent'], audit = 'all' }",
    );
    let once = || {
        let world = world.clone();
        on_behalf_of(
            "ann",
            call(&service).run_once("order-1", move || world.send(1)),
        )
    };

    assert_eq!(once().await.unwrap(), 2);
    assert_eq!(once().await.unwrap(), 2);
    world.withdraw();
    assert_eq!(denial(once().await), "NoConsent");
    assert_eq!(
        world.story(),
        [
            "attempt 1",
            "retry 2 Busy",
            "succeeded 2",
            "replayed",
            "denied NoConsent"
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn denials_spend_no_budget_and_count_no_failure() {
    let world = World::new();
    let protocol = FnProtocol::<(), u32>::new()
        .repeat(|()| Repeat::Safe)
        .classify(busy);
    // Not `Send`, which `GovernanceLayer` does not ask for.
    let backend = Rc::new(world.clone());
    let mut service = ServiceBuilder::new()
        .layer(
            RetryLayer::new(protocol.clone())
                .budget_ratio(0.0)
                .budget_per_second(0.0)
                .budget_burst(1)
                .local(),
        )
        .layer(
            CircuitBreakerLayer::new(protocol.clone())
                .failure_threshold(3)
                .recovery_timeout(std::time::Duration::from_secs(300)),
        )
        .layer(GovernanceLayer::new(protocol).require_consent(world.clone(), "api"))
        .service_fn(move |()| backend.send(2));
    let mut ask = async |subject| {
        on_behalf_of(subject, async { service.ready().await?.call(()).await }).await
    };

    for _ in 0..10 {
        assert_eq!(denial(ask("bob").await), "NoConsent");
    }
    // This call pays for a retry, which is then denied.
    let (result, ()) = tokio::join!(ask("ann"), async {
        tokio::time::sleep(SLEEP / 2).await;
        world.withdraw();
    });
    assert_eq!(denial(result), "NoConsent");

    world.grants.lock().unwrap().push(("ann", "api"));
    assert_eq!(
        ask("ann").await.unwrap(),
        3,
        "the one retry in the budget is still there"
    );
}

#[tokio::test(start_paused = true)]
async fn a_failover_serves_no_stored_result_once_consent_is_withdrawn() {
    let world = World::new();
    let service = world.service(&format!("{CONSENT}idempotency.scope = 'none'"));
    let ask = || {
        let world = world.clone();
        let ask = call(&service).failover_once("k", &["a", "b"], move |_| world.send(0));
        on_behalf_of("ann", ask)
    };
    assert_eq!((ask().await.unwrap(), ask().await.unwrap()), (1, 1));
    world.withdraw();
    assert_eq!((&*denial(ask().await), world.sent()), ("NoConsent", 1));
}
