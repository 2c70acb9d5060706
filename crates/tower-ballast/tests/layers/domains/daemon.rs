use std::sync::Arc;

use tokio::time::{Instant, sleep, timeout};

use super::*;

const POLICY: &str = "breakers.indexer.kind = 'daemon'";

/// Supervises runs that last for the given seconds and then crash, followed by one that ends well.
/// Gives the second at which each started.
async fn starts(service: ServicePolicy, runs: Vec<u32>) -> Vec<u64> {
    let (begin, mut starts) = (Instant::now(), Vec::new());
    let start = || {
        let (number, run) = (starts.len(), runs.get(starts.len()).copied());
        starts.push(begin.elapsed().as_secs());
        async move {
            let Some(seconds) = run else { return Ok(()) };
            sleep(SECOND * seconds).await;
            assert!(number != 1, "a panic is a crash too");
            Err(io::Error::other("crashed"))
        }
    };
    service.breaker("indexer").unwrap().supervise(start).await;
    starts
}

#[tokio::test(start_paused = true)]
async fn a_crash_loop_is_held_to_one_start_for_each_recovery_time() {
    let supervisor = tokio::spawn(starts(load(POLICY).1, vec![0; 6]));
    assert_eq!(supervisor.await.unwrap(), [0, 1, 2, 3, 4, 304, 604]);
}

#[tokio::test(start_paused = true)]
async fn a_run_that_lasts_clears_the_record() {
    assert_eq!(
        starts(load(POLICY).1, vec![99; 7]).await,
        [0, 100, 200, 300, 400, 500, 600, 700]
    );
    let after_probe = starts(load(POLICY).1, vec![0, 0, 0, 0, 0, 99, 0]).await;
    assert_eq!(after_probe[5..], [304, 404, 405]);
}

#[tokio::test(start_paused = true)]
async fn a_reset_starts_a_throttled_task_within_a_second() {
    let (_, service) = load(POLICY);
    let supervisor = tokio::spawn(starts(service.clone(), vec![0; 5]));
    sleep(SECOND * 41 / 2).await;
    service.breaker("indexer").unwrap().reset(Names::new());
    assert_eq!(supervisor.await.unwrap()[5], 21);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_supervisor_stops_the_task_and_counts_no_crash() {
    let (breaker, alive) = (load(POLICY).1.breaker("indexer").unwrap(), Arc::new(()));
    let supervisor = breaker.supervise(|| {
        let alive = alive.clone();
        async move {
            let _alive = alive;
            std::future::pending::<io::Result<()>>().await
        }
    });
    timeout(SECOND * 30, supervisor).await.unwrap_err();
    sleep(SECOND).await;
    assert_eq!(
        (Arc::strong_count(&alive), breaker.summary()[0].failures()),
        (1, 0)
    );
}
