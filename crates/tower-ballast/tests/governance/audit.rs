use std::time::Duration;

use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::governance::Digest;
use tower_ballast::{Category, Context, Effect, ErrorKind, Failure, Stop};

use crate::order::ok;
use crate::reliance::keyed;
use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn by_default_the_ledger_has_retries_and_give_ups_and_nothing_else() {
    let world = World::new();
    let service = world.service("retry.max_attempts = 3\n[governance]");
    let not_found =
        |_: Result<&u32, &_>| Some(Failure::permanent("NotFound").with_category(Category::Client));

    let error = on_behalf_of("ann", call(&service).run(|| world.send(3)))
        .await
        .unwrap_err();
    assert_eq!(error.stop(), Some(Stop::Attempts));
    call(&service).run(|| world.send(3)).await.unwrap();
    service
        .call()
        .classifier(not_found)
        .run(|| world.send(9))
        .await
        .unwrap_err();
    assert_eq!(
        world.story(),
        ["retry 2 Busy", "retry 3 Busy", "gave-up 3 Busy"]
    );

    let entries = world.entries.lock().unwrap();
    assert!(
        entries
            .iter()
            .all(|entry| entry.call.is_some() && entry.call == entries[0].call)
    );
    assert_eq!(entries[2].run_id.as_deref(), Some("run-7"));
    assert_eq!(entries[2].subject, Some(Digest::of("ann")));
    assert!(!serde_json::to_string(&*entries).unwrap().contains("ann"));
}

#[tokio::test(start_paused = true)]
async fn an_entry_is_durable_before_its_attempt_is_sent() {
    let world = World::new();
    *world.ledger_mood.lock().unwrap() = Mood::Slow;
    let service = world.service("governance.audit = 'all'");
    let attempt = || {
        assert_eq!(world.story().len() as u32, world.sent() + 1);
        world.send(2)
    };
    assert_eq!(call(&service).run(attempt).await.unwrap(), 3);
    assert_eq!(
        world.story(),
        ["attempt 1", "retry 2 Busy", "retry 3 Busy", "succeeded 3"]
    );
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_cannot_be_recorded_is_not_sent() {
    for mood in [Mood::Fails, Mood::Hangs, Mood::Panics] {
        let world = World::new();
        *world.ledger_mood.lock().unwrap() = mood;
        let result = call(&world.service("[governance]"))
            .run(|| world.send(1))
            .await;
        assert_eq!((denial(result).as_str(), world.sent()), ("LedgerFailed", 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_gate_that_fails_hangs_or_panics_denies() {
    for mood in [Mood::Fails, Mood::Hangs, Mood::Panics] {
        let world = World::new();
        let service = world
            .policies("[governance]")
            .with_gate(mood)
            .service("api")
            .unwrap();
        let error = call(&service).run(|| world.send(0)).await.unwrap_err();
        assert_eq!(
            (error.effect(), error.attempts(), world.sent()),
            (Effect::NotApplied, 0, 0)
        );
        assert_eq!(world.story(), ["denied GateFailed"]);
        assert!(!format!("{:?}", world.entries).contains("hunter2"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_deadline_that_passes_during_a_check_is_not_an_unknown_outcome() {
    // The gate takes a second at admission, and another before the attempt.
    for millis in [500, 1500] {
        let world = World::new();
        let service = world
            .policies("[governance]")
            .with_gate(Mood::Slow)
            .service("api")
            .unwrap();
        let hurried = Context::current().with_timeout(Duration::from_millis(millis));
        let error = hurried
            .scope(service.call().run(|| world.send(0)))
            .await
            .unwrap_err();
        assert_eq!(
            (error.kind(), error.effect(), world.sent()),
            (ErrorKind::Timeout, Effect::NotApplied, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_the_total_timeout_ends_is_recorded_as_given_up() {
    let world = World::new();
    let service = world.service("timeout = { attempt = '5s', total = '5s' }\n[governance]");
    let error = call(&service)
        .run(std::future::pending::<std::io::Result<u32>>)
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    tokio::time::sleep(SLEEP).await;
    assert!(
        matches!(&world.story()[..], [only] if only.starts_with("gave-up 1")),
        "{:?}",
        world.story()
    );
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_leaves_between_retries_is_recorded() {
    let world = World::new();
    let service = world.service("[governance]");
    tokio::time::timeout(SLEEP * 3 / 2, call(&service).run(|| world.send(9)))
        .await
        .unwrap_err();
    tokio::time::sleep(SLEEP).await;
    assert_eq!(world.story(), ["retry 2 Busy", "gave-up 2 Busy"]);
    assert_eq!(
        world.entries.lock().unwrap()[1].detail.as_deref(),
        Some("cancelled")
    );
}

#[tokio::test(start_paused = true)]
async fn a_slow_ledger_does_not_replace_the_real_failure() {
    let world = World::new();
    *world.ledger_mood.lock().unwrap() = Mood::Hangs;
    let service = world.service("timeout = { attempt = '1s', total = '2s' }\n[governance]");
    let error = call(&service).run(|| world.send(9)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.failure().code()),
        (ErrorKind::Service, "Busy")
    );
}

#[tokio::test(start_paused = true)]
async fn the_run_summary_counts_denials_and_names_the_ledger() {
    let world = World::new();
    let policies = world.policies("governance.require = ['consent']");
    let (tally, service) = (policies.tally(), policies.service("api").unwrap());
    denial(on_behalf_of("bob", call(&service).run(|| world.send(0))).await);
    let summary = tally.run("run-7").unwrap();
    assert_eq!(summary.governance_blocks, 1);
    assert_eq!(summary.governance_ref.as_deref(), Some("the test's ledger"));
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_recorded_when_admission_stands_below_the_retry_layer() {
    use tower::ServiceExt;
    use tower_ballast::{FnProtocol, GovernanceLayer, Repeat, RetryLayer};

    let world = World::new();
    let protocol = FnProtocol::<(), u32>::new()
        .repeat(|_| Repeat::Safe)
        .classify(busy);
    let governance = GovernanceLayer::new(protocol.clone()).ledger(world.clone());
    let backend = world.clone();
    let stack = tower::ServiceBuilder::new()
        .layer(RetryLayer::new(protocol))
        .layer(governance.admission())
        .layer(governance)
        .service_fn(move |()| backend.send(1));
    assert_eq!(stack.oneshot(()).await.unwrap(), 2);
    assert!(world.story().contains(&"retry 2".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn the_denial_of_an_ambiguous_path_is_recorded_whichever_operation_comes_first() {
    for path in ["keyed/../people/ann", "people/../keyed/a"] {
        let world = World::new();
        let policy = world.service(
            "operations.keyed = { match.path = '/keyed/**', idempotency.scope = 'none', governance.audit = 'none' }
            operations.people = { match.path = '/people/**', governance.require = ['consent'] }",
        );
        let client = policy.http_client().layer(service_fn(ok));
        let result = on_behalf_of("ann", client.oneshot(keyed(path))).await;
        assert_eq!(denial(result), "AmbiguousPath");
        assert_eq!(world.story(), ["denied AmbiguousPath"], "{path}");
        let entry = world.entries.lock().unwrap().remove(0);
        assert_eq!(entry.operation.as_deref(), Some("people"));
        assert_eq!(entry.subject, Some(Digest::of("ann")));
    }
}
