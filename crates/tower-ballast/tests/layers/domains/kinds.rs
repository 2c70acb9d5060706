use std::collections::BTreeSet;

use tokio::time::advance;
use tower_ballast::{Category, Failure};

use super::*;

fn everything() -> Names<'static> {
    node("a")
        .with_transport("ssh")
        .with_stage("train")
        .with_operation("sync")
}

#[tokio::test(start_paused = true)]
async fn each_kind_has_its_own_key_threshold_recovery_and_probes() {
    let here = everything();
    for (kind, failures, seconds, probes, successes, spared) in [
        ("node", 5, 300, 3, 2, Some(here.with_node("b"))),
        ("operation", 5, 60, 3, 2, Some(here.with_operation("ping"))),
        ("stage", 5, 300, 3, 2, Some(here.with_stage("export"))),
        ("transport", 3, 120, 1, 1, Some(here.with_transport("http"))),
        ("transport", 3, 120, 1, 1, Some(here.with_node("b"))),
        ("component", 20, 60, 3, 2, None),
    ] {
        let (_, service) = load(&format!("{BARE}breakers.it.kind = '{kind}'"));
        assert_eq!(
            trip(&service, here).await,
            (failures, SECOND * seconds),
            "{kind}"
        );
        if let Some(spared) = spared {
            call(&service, spared, true).await.unwrap();
        }

        advance(SECOND * seconds).await;
        let breaker = service.breaker("it").unwrap();
        let permits: Vec<_> = (0..9).filter_map(|_| breaker.acquire(here).ok()).collect();
        assert_eq!(permits.len(), probes, "{kind}");
        drop(permits);
        let is_closed = || {
            breaker
                .summary()
                .iter()
                .all(|s| s.state() == BreakerState::Closed)
        };
        for _ in 0..successes {
            assert!(!is_closed(), "{kind}");
            call(&service, here, true).await.unwrap();
        }
        assert!(is_closed(), "{kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_takes_every_permit_or_none_and_is_told_the_longest_wait() {
    let (_, service) = load(&format!(
        "{BARE}
        breakers.a = {{ kind = 'node', recovery_timeout = '10s', half_open_max_calls = 1 }}
        breakers.b = {{ kind = 'stage', recovery_timeout = '100s' }}"
    ));
    assert_eq!(trip(&service, everything()).await, (5, SECOND * 100));

    advance(SECOND * 10).await;
    for _ in 0..3 {
        let refusal = call(&service, everything(), true).await.unwrap_err();
        assert_eq!(refusal.retry_after(), Some(SECOND * 90));
        assert!(refusal.to_string().contains("`b` for train"), "{refusal}");
    }
    assert_eq!(state(&service, "a"), BreakerState::Open);
    call(&service, everything().with_stage("export"), true)
        .await
        .unwrap();
    assert_eq!(state(&service, "a"), BreakerState::HalfOpen);
}

#[tokio::test(start_paused = true)]
async fn a_later_refusal_is_neither_a_success_nor_a_failure_to_an_earlier_breaker() {
    let (_, service) = load(&format!(
        "{BARE}
        breakers.a = {{ kind = 'node', slow_after = '0s' }}
        breakers.b = {{ kind = 'stage', failure_threshold = 2 }}"
    ));
    for _ in 0..9 {
        call(&service, everything(), false).await.unwrap_err();
    }
    assert_eq!(service.breaker("a").unwrap().summary()[0].failures(), 2);
}

#[tokio::test(start_paused = true)]
async fn jitter_spreads_recoveries_and_each_advertised_wait_is_exact() {
    let waits = async || {
        let policy = format!("{BARE}breakers.it = {{ kind = 'node', recovery_jitter = 0.5 }}");
        let (_, service) = load(&policy);
        let mut waits = BTreeSet::new();
        for name in (0..40).map(|n| n.to_string()) {
            let (_, wait) = trip(&service, node(&name)).await;
            advance(wait - Duration::from_nanos(1)).await;
            call(&service, node(&name), true).await.unwrap_err();
            advance(Duration::from_nanos(1)).await;
            call(&service, node(&name), true).await.unwrap();
            waits.insert(wait.as_secs());
        }
        waits
    };
    let seen = waits().await;
    assert!(
        seen.len() > 25 && seen.iter().all(|s| (300..=450).contains(s)),
        "{seen:?}"
    );
    assert_eq!(seen, waits().await, "one seed gives one result");
}

#[tokio::test(start_paused = true)]
async fn a_custom_breaker_guards_only_the_code_that_asks_it() {
    let policy = format!("{BARE}breakers.disk = {{ kind = 'custom', failure_threshold = 2 }}");
    let (_, service) = load(&policy);
    let disk = service.breaker("disk").unwrap();
    let acquire = || disk.acquire(node("a")).unwrap();
    let broken = Failure::transient("Io");

    acquire().fail(&broken);
    acquire().succeed();
    acquire().fail(&broken.clone().with_category(Category::Client));
    drop(acquire());
    acquire().fail(&broken);
    let hung = acquire();
    advance(SECOND * 5).await;
    drop(hung);

    assert_eq!(
        disk.acquire(node("a")).unwrap_err().kind(),
        ErrorKind::BreakerOpen
    );
    call(&service, node("a"), true).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_a_breakers_state_while_its_name_and_kind_stay() {
    let (policies, service) = load(&format!("{BARE}breakers.it.kind = 'node'"));
    let handle = service.breaker("it").unwrap();
    trip(&service, node("a")).await;

    let edited =
        "breakers.it = { kind = 'node', recovery_timeout = '9s' }\nbreakers.a.kind = 'stage'";
    policies.replace(set(&format!("{BARE}{edited}"))).unwrap();
    assert_eq!(trip(&service, node("a")).await, (0, SECOND * 9));
    assert_eq!(
        handle.would_admit(node("a")).unwrap_err().retry_after(),
        Some(SECOND * 9)
    );

    policies.replace(set(BARE)).unwrap();
    call(&service, node("a"), true).await.unwrap();
    handle.acquire(node("a")).unwrap().succeed();
}

#[tokio::test(start_paused = true)]
async fn an_operation_can_add_or_drop_a_breaker() {
    let (_, service) = load(&format!(
        "{BARE}breakers.all.kind = 'node'
        operations.ping.breakers.all.enabled = false
        operations.ping.breakers.own = {{ kind = 'stage', failure_threshold = 7 }}"
    ));
    assert_eq!(trip(&service, node("a")).await.0, 5);
    assert_eq!(trip(&service, node("a").with_operation("ping")).await.0, 7);
    assert_eq!(state(&service, "own"), BreakerState::Open);
}

#[tokio::test(start_paused = true)]
async fn an_operation_names_the_stage_of_calls_that_name_none() {
    let (_, service) = load(&format!(
        "{BARE}stage = 'other'
        breakers.it.kind = 'stage'
        operations.fit.stage = 'train'
        operations.tune.stage = 'train'"
    ));
    let operation = |name| Names::new().with_operation(name);
    assert_eq!(trip(&service, operation("fit")).await.0, 5);
    for (names, is_admitted) in [
        (operation("tune"), false),
        (Names::new().with_stage("train"), false),
        (operation("fit").with_stage("export"), true),
        (Names::new(), true),
    ] {
        let result = call(&service, names, true).await;
        assert_eq!(result.is_ok(), is_admitted, "{names:?}");
    }
    trip(&service, Names::new()).await;
    let other = Names::new().with_stage("other");
    call(&service, other, true).await.unwrap_err();
}
