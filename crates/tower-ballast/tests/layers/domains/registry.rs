use tokio::time::advance;
use tower_ballast::{EventKind, Subscription};

use super::*;

pub(super) fn drain(changes: &mut Subscription) -> Vec<String> {
    let describe = |kind: &EventKind| match kind {
        EventKind::Breaker { key, state, .. } => {
            format!("{} {key} {}", key.breaker(), state.as_str())
        }
        other => panic!("{other:?} is not a breaker's change"),
    };
    std::iter::from_fn(|| Some(describe(changes.try_recv()?.kind()))).collect()
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_hears_each_change_however_many_calls_fail_in_between() {
    let (policies, service) = load(TIMED);
    let mut changes = policies.breakers().subscribe();
    for _ in 0..5_000 {
        call(&service, node("a"), false).await.unwrap_err();
    }
    advance(SECOND * 300).await;
    for _ in 0..2 {
        call(&service, node("a"), true).await.unwrap();
    }
    assert_eq!(
        drain(&mut changes),
        ["default a open", "default a half-open", "default a closed"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_that_never_reads_holds_up_no_call() {
    let (policies, service) = load(&format!("{TIMED}breaker.failure_threshold = 1"));
    let mut changes = policies.breakers().subscribe();
    for name in 0..5_000 {
        call(&service, node(&name.to_string()), false)
            .await
            .unwrap_err();
    }
    assert_eq!((drain(&mut changes).len(), changes.missed()), (4_096, 904));
}

#[tokio::test(start_paused = true)]
async fn asking_whether_a_call_would_be_admitted_changes_nothing() {
    let (policies, service) = load(TIMED);
    trip(&service, node("a")).await;
    assert_eq!(
        service.would_admit(node("a")).unwrap_err().retry_after(),
        Some(SECOND * 300)
    );
    advance(SECOND * 300).await;
    let before = policies.breakers().summary();
    for name in ["a", "a", "a", "a", "new"] {
        service.would_admit(node(name)).unwrap();
    }
    assert_eq!(policies.breakers().summary(), before);
    assert_eq!((before.len(), before[0].state()), (1, BreakerState::Open));
}

#[tokio::test(start_paused = true)]
async fn forcing_outlasts_time_results_reloads_and_key_churn_until_a_reset() {
    let policy = &format!("{TIMED}breaker.max_keys = 4");
    let (policies, service) = load(policy);
    let breaker = service.breaker("default").unwrap();
    assert!(breaker.force_open(node("shut"))[0].is_forced());
    breaker.force_closed(node("free"));

    advance(SECOND * 86_400).await;
    policies.replace(set(policy)).unwrap();
    for name in 0..100 {
        call(&service, node(&name.to_string()), false)
            .await
            .unwrap_err();
    }
    assert_eq!(trip(&service, node("shut")).await.0, 0);
    for _ in 0..20 {
        assert_eq!(
            call(&service, node("free"), false)
                .await
                .unwrap_err()
                .kind(),
            ErrorKind::Service
        );
    }

    assert_eq!(breaker.reset(Names::new()).len(), 4);
    assert_eq!(trip(&service, node("shut")).await.0, 5);
    assert_eq!(trip(&service, node("free")).await.0, 5);
}

#[tokio::test(start_paused = true)]
async fn part_of_a_key_selects_every_breaker_that_has_it() {
    let (_, service) = load(&format!("{BARE}breakers.link.kind = 'transport'"));
    for (name, transport) in [("a", "ssh"), ("a", "http"), ("b", "ssh")] {
        call(&service, node(name).with_transport(transport), true)
            .await
            .unwrap();
    }
    let link = service.breaker("link").unwrap();
    let keys = |names| {
        link.force_open(names)
            .iter()
            .map(|s| s.key().to_string())
            .collect::<Vec<_>>()
    };
    assert_eq!(keys(node("a")), ["a http", "a ssh"]);
    assert!(keys(node("b").with_stage("train")).is_empty());
    call(&service, node("b").with_transport("ssh"), true)
        .await
        .unwrap();
    assert!(
        service
            .breaker("lnk")
            .unwrap_err()
            .to_string()
            .contains("link")
    );
}

#[tokio::test(start_paused = true)]
async fn a_refusal_does_not_repeat_the_password_of_a_node_that_is_a_url() {
    let (_, service) = load(TIMED);
    let database = node("postgres://me:hunter2@db/orders?token=hunter2");
    trip(&service, database).await;
    let refusal = call(&service, database, true).await.unwrap_err();
    let shown = format!("{refusal:#} {refusal:?}");
    assert!(
        shown.contains("for db/orders is open") && !shown.contains("hunter2"),
        "{shown}"
    );
}
