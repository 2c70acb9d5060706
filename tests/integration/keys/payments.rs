//! The payments example, as several processes and across restarts.

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use tokio::task::JoinSet;

use crate::rig::{App, Place, World, on_both};

on_both!(
    a_thousand_duplicates_over_three_processes_run_once,
    a_key_stays_bound_to_its_request_after_a_restart,
    sigterm_mid_request_does_not_charge_twice
);

async fn a_thousand_duplicates_over_three_processes_run_once(place: Place) {
    let files = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: files.maximum,
            ..files
        },
    )
    .unwrap();
    let world = World::start().await;
    let apps = [(); 3].map(|()| App::start(&place, &world, "10m"));
    let duplicates = |cents| {
        (0..1000)
            .map(|index| apps[index % 3].pay(cents))
            .collect::<JoinSet<_>>()
    };

    // The bank holds its answer, so all 999 others meet the winner while it is running.
    let gate = world.gate.write().await;
    let mut calls = duplicates(1);
    for _ in 0..999 {
        let reply = calls.join_next().await.unwrap().unwrap().unwrap();
        assert!(
            reply.status == 409 && reply.body.contains("idempotency_key_in_use"),
            "{reply:?}"
        );
    }
    drop(gate);
    assert_eq!(
        calls.join_next().await.unwrap().unwrap().unwrap().status,
        201
    );

    // Now they race the winner's commit as well as its claim.
    let replies: Vec<_> = duplicates(2)
        .join_all()
        .await
        .into_iter()
        .map(Option::unwrap)
        .collect();
    let first: Vec<_> = replies
        .iter()
        .filter(|reply| reply.status == 201 && !reply.replayed)
        .collect();
    assert_eq!(first.len(), 1);
    assert!(
        replies
            .iter()
            .all(|reply| reply.status == 409 || reply.body == first[0].body)
    );
    assert_eq!(world.charges(), [1, 2]);
}

async fn a_key_stays_bound_to_its_request_after_a_restart(place: Place) {
    let world = World::start().await;
    let first = App::start(&place, &world, "10m").settle(1).await;
    let app = App::start(&place, &world, "10m");
    for (target, cents) in [("/payments", 2), ("/payments?express", 1)] {
        assert_eq!(app.send("1", target, cents).await.unwrap().status, 422);
    }
    let again = app.send("\"1\"", "/payments", 1).await.unwrap();
    assert_eq!(
        (again.status, again.replayed, again.body),
        (201, true, first.body)
    );
    assert_eq!(world.charges(), [1]);
}

async fn sigterm_mid_request_does_not_charge_twice(place: Place) {
    let world = World::start().await;
    let mut app = App::start(&place, &world, "10m");
    let (gate, mut news) = (world.gate.write().await, world.news.subscribe());
    // The caller hangs up, so the server's own graceful shutdown has nothing to wait for.
    tokio::select! {
        reply = app.pay(1) => panic!("{reply:?}"),
        _ = news.recv() => {}
    }
    kill_process(Pid::from_child(&app.child), Signal::TERM).unwrap();
    assert_eq!(app.next_line(), "draining");
    drop(gate);
    assert!(
        tokio::task::block_in_place(|| app.child.wait())
            .unwrap()
            .success()
    );

    let again = App::start(&place, &world, "10m").pay(1).await.unwrap();
    assert_eq!((again.status, again.replayed), (201, true));
    assert_eq!(world.charges(), [1]);
}
