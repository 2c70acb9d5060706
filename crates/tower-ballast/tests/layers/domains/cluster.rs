use tokio::time::advance;

use super::*;

const ONE_FAILURE: &str =
    "retry.enabled = false\nbreaker = { failure_threshold = 1, success_threshold = 1 }\n";

async fn pool(service: &ServicePolicy, size: usize) -> Vec<String> {
    let names: Vec<_> = (0..size).map(|n| format!("node-{n}")).collect();
    for name in &names {
        call(service, node(name), true).await.unwrap();
    }
    names
}

#[tokio::test(start_paused = true)]
async fn the_brakes_share_holds_exactly_in_small_pools() {
    for size in [1, 2, 3, 10] {
        for percent in [1, 30, 33, 34, 50, 51, 66, 67, 70, 99, 100] {
            let brake =
                format!("breakers.brake = {{ kind = 'cluster', open_share = '{percent}%' }}");
            let (_, service) = load(&format!("{ONE_FAILURE}{brake}"));
            let names = pool(&service, size).await;
            let check = |open: usize| {
                let status = service.breaker("brake").unwrap().summary().remove(0);
                let tripped = open * 100 >= percent * size;
                assert_eq!(
                    status.state() == BreakerState::Open,
                    tripped,
                    "{open}/{size} at {percent}%"
                );
                assert_eq!(status.failures() as usize, open);
                assert_eq!(status.threshold() as usize, (percent * size).div_ceil(100));
            };
            for (open, name) in names.iter().enumerate() {
                check(open);
                call(&service, node(name), false).await.unwrap_err();
            }
            check(size);
            advance(SECOND * 300).await;
            for (closed, name) in names.iter().enumerate() {
                call(&service, node(name), true).await.unwrap();
                check(size - closed - 1);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_signalling_brake_reports_and_refuses_no_call() {
    let (policies, service) = load(&format!("{ONE_FAILURE}breakers.brake.kind = 'cluster'"));
    let mut changes = policies.breakers().subscribe();
    let names = pool(&service, 2).await;
    trip(&service, node(&names[0])).await;

    call(&service, node(&names[1]), true).await.unwrap();
    assert_eq!(
        registry::drain(&mut changes),
        ["default node-0 open", "brake all calls open"]
    );
    advance(SECOND * 3_600).await;
    assert!(
        service
            .breaker("brake")
            .unwrap()
            .would_admit(Names::new())
            .is_err()
    );
}

#[tokio::test(start_paused = true)]
async fn a_blocking_brake_stops_every_call_and_lets_nodes_recover() {
    let policy = format!("{ONE_FAILURE}breakers.brake = {{ kind = 'cluster', mode = 'block' }}");
    let (policies, service) = load(&policy);
    let names = pool(&service, 2).await;
    call(&service, node(&names[0]), false).await.unwrap_err();
    policies.replace(set(&policy)).unwrap();
    assert_eq!(trip(&service, node(&names[1])).await, (0, SECOND * 60));

    advance(SECOND * 300).await;
    for _ in 0..9 {
        call(&service, node(&names[1]), true).await.unwrap();
    }
    assert_eq!(state(&service, "brake"), BreakerState::HalfOpen);
    call(&service, node(&names[0]), true).await.unwrap();
    assert_eq!(state(&service, "brake"), BreakerState::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_brake_waits_for_enough_nodes_and_counts_each_once() {
    let nodes = "breakers.twin = { kind = 'node', failure_threshold = 1 }";
    let brake = "breakers.brake = { kind = 'cluster', min_nodes = 2 }";
    let (policies, service) = load(&format!("{ONE_FAILURE}{nodes}\n{brake}"));
    trip(&service, node("a")).await;
    assert_eq!(state(&service, "brake"), BreakerState::Closed);
    call(&service, node("b"), true).await.unwrap();
    assert_eq!(state(&service, "brake"), BreakerState::Open);
    call(&service, node("c"), true).await.unwrap();
    assert_eq!(state(&service, "brake"), BreakerState::Closed);

    trip(&service, node("b")).await;
    assert_eq!(state(&service, "brake"), BreakerState::Open);
    policies.replace(set(&format!("{BARE}{brake}"))).unwrap();
    assert_eq!(
        state(&service, "brake"),
        BreakerState::Closed,
        "no node breaker is left"
    );
}

#[tokio::test(start_paused = true)]
async fn a_components_threshold_falls_from_twenty_to_ten_as_nodes_open() {
    for (open, threshold) in [(0, 20), (3, 17), (5, 15), (10, 10)] {
        let (_, service) = load("retry.enabled = false\nbreakers.training.kind = 'component'");
        for name in &pool(&service, 10).await[..open] {
            service.breaker("default").unwrap().force_open(node(name));
        }
        let training = service.breaker("training").unwrap();
        let failure = tower_ballast::Failure::transient("Crash");
        let failures = (0..99).map_while(|_| {
            training
                .acquire(Names::new())
                .ok()
                .map(|p| p.fail(&failure))
        });
        assert_eq!(failures.count(), threshold);
    }
}

#[test]
fn the_brake_agrees_with_the_nodes_after_threads_have_raced() {
    let policy = format!("{ONE_FAILURE}breakers.brake.kind = 'cluster'");
    let (policies, service) = load(&policy);
    let nodes = service.breaker("default").unwrap();
    let names: Vec<_> = (0..8).map(|n| n.to_string()).collect();
    std::thread::scope(|threads| {
        for thread in 0..4 {
            let (nodes, names) = (&nodes, &names);
            threads.spawn(move || {
                for step in 0..2_000 {
                    let name = node(&names[(step + thread) % names.len()]);
                    match nodes.acquire(name) {
                        Ok(permit) => permit.fail(&tower_ballast::Failure::transient("Down")),
                        Err(_) => drop(nodes.reset(name)),
                    }
                }
            });
        }
        (0..20).for_each(|_| policies.replace(set(&policy)).unwrap());
    });
    let summary = nodes.summary();
    let open = summary
        .iter()
        .filter(|s| s.state() == BreakerState::Open)
        .count();
    let brake = service.breaker("brake").unwrap().summary().remove(0);
    assert_eq!(brake.failures() as usize, open);
    assert_eq!(brake.state() == BreakerState::Open, open >= 4);
}
