//! SIGKILL at seeded points. `BALLAST_CRASH_POINTS` and `BALLAST_CRASH_SEED` choose them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::{sync::mpsc, task::JoinSet, time::sleep};
use tower_ballast::idempotency::{Filter, State, Store};
use tower_ballast_store::{Database, KeyStore, LedgerStore, outbox::Outbox};

use crate::rig::{App, Place, Sent, World, on_both, partition};

on_both!(a_crash_at_any_point_repeats_nothing_and_loses_nothing);

const AT_ONCE: u64 = 4;
const LEASE: &str = "1s";

/// The event that a kill follows, by a seeded delay of up to 8 ms.
#[derive(Clone, Copy, Debug)]
enum Point {
    /// The requests have left: reading, claiming and the ledger.
    Claim,
    /// The bank has a charge and has not answered.
    Work,
    /// The bank has answered: the rows, the message and the result are being committed.
    Commit,
    /// A caller has its answer.
    Acknowledged,
    /// The mail service has a receipt, and the relay is about to record that.
    Relay,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// Starts the example, asks for these payments, and kills it. Gives those that were acknowledged.
async fn crash(
    place: &Place,
    world: &World,
    payments: &[u64],
    point: Point,
    delay: Duration,
) -> Vec<(u64, String)> {
    let app = App::start(place, world, LEASE);
    let _gate = if matches!(point, Point::Work) {
        Some(world.gate.write().await)
    } else {
        None
    };
    let (mut news, (answered, mut answers)) = (world.news.subscribe(), mpsc::unbounded_channel());
    let mut calls = JoinSet::new();
    for &cents in payments {
        let (call, answered) = (app.pay(cents), answered.clone());
        calls.spawn(async move {
            let reply = call.await.filter(|reply| reply.status == 201)?;
            let _ = answered.send(());
            Some((cents, reply.body))
        });
    }
    let reached = async {
        match point {
            Point::Claim => {}
            Point::Work | Point::Commit => while news.recv().await.unwrap() != Sent::Charge {},
            Point::Acknowledged => answers.recv().await.unwrap(),
            Point::Relay => while news.recv().await.unwrap() != Sent::Receipt {},
        }
    };
    tokio::time::timeout(Duration::from_secs(120), reached)
        .await
        .unwrap_or_else(|_| panic!("{point:?} was not reached"));
    // Finer than tokio's timer.
    std::thread::sleep(delay);
    drop(app);
    calls.join_all().await.into_iter().flatten().collect()
}

async fn a_crash_at_any_point_repeats_nothing_and_loses_nothing(place: Place) {
    let (points, seed) = (
        setting("BALLAST_CRASH_POINTS", 25),
        setting("BALLAST_CRASH_SEED", 1),
    );
    let (world, mut random) = (World::start().await, StdRng::seed_from_u64(seed));
    let mut acknowledged = BTreeMap::new();
    let kinds = [
        Point::Claim,
        Point::Work,
        Point::Commit,
        Point::Acknowledged,
        Point::Relay,
    ];
    for (round, point) in (0..points).zip(kinds.into_iter().cycle()) {
        // New payments, and a retry of each that the last crash may have cut short.
        let payments = Vec::from_iter(round.saturating_sub(1) * AT_ONCE..(round + 1) * AT_ONCE);
        let delay = Duration::from_micros(random.random_range(0..8000));
        for (cents, body) in crash(&place, &world, &payments, point, delay).await {
            assert_eq!(*acknowledged.entry(cents).or_insert(body.clone()), body);
        }
    }

    let app = App::start(&place, &world, LEASE);
    let (mut done, mut unknown) = (BTreeSet::new(), BTreeSet::new());
    for cents in 0..points * AT_ONCE {
        let reply = app.settle(cents).await;
        if let Some(body) = acknowledged.get(&cents) {
            assert!(
                reply.replayed && reply.body == *body,
                "an acknowledged result was lost: {reply:?}"
            );
        }
        assert!(
            reply.status == 201 || reply.body.contains("OutcomeUnknown"),
            "{reply:?}"
        );
        if reply.status == 201 {
            &mut done
        } else {
            &mut unknown
        }
        .insert(cents);
    }
    let database = Database::open(&place.location()).await.unwrap();
    for waited in 0.. {
        let left = Outbox::new(&database).list(None, 10).await.unwrap();
        if left.is_empty() {
            break;
        }
        assert!(waited < 1200, "the outbox never emptied: {left:?}");
        sleep(Duration::from_millis(100)).await;
    }
    drop(app);

    let charges = world.charges();
    let charged = BTreeSet::from_iter(charges.iter().copied());
    assert_eq!(charges.len(), charged.len(), "a card was charged twice");
    assert!(done.is_subset(&charged));
    assert_eq!(keys_in(&database, State::Done).await, done);
    assert_eq!(keys_in(&database, State::Unknown).await, unknown);
    assert_eq!(
        rows(&database).await,
        done,
        "rows and results commit together"
    );
    let repeated = check_receipts(&world, &done);
    let entries = check_ledger(&database, charges.len()).await;

    let charged_unknown = unknown.intersection(&charged).count();
    assert!(
        charged_unknown > 0 && !acknowledged.is_empty(),
        "the kills missed the work"
    );
    println!(
        "{points} kills, seed {seed}: {} payments, {} done ({} acknowledged before a kill), {} unknown \
         ({charged_unknown} of them charged), {} charges, {repeated} repeated receipts, {entries} ledger entries",
        points * AT_ONCE,
        done.len(),
        acknowledged.len(),
        unknown.len(),
        charges.len(),
    );
}

async fn keys_in(database: &Database, state: State) -> BTreeSet<u64> {
    let mut filter = Filter::default();
    (filter.state, filter.limit) = (Some(state), u32::MAX);
    let records = KeyStore::new(database).list(&filter).await.unwrap();
    records
        .iter()
        .map(|record| record.key.name().parse().unwrap())
        .collect()
}

async fn rows(database: &Database) -> BTreeSet<u64> {
    let (mut transaction, query) = (
        database.transaction().await.unwrap(),
        "SELECT cents FROM payments",
    );
    let cents: Vec<i64> = match transaction.sqlite() {
        Ok(sqlite) => sqlx::query_scalar(query).fetch_all(sqlite).await,
        Err(_) => {
            sqlx::query_scalar(query)
                .fetch_all(transaction.postgres().unwrap())
                .await
        }
    }
    .unwrap();
    cents.into_iter().map(i64::unsigned_abs).collect()
}

/// Gives the number of repeated deliveries.
fn check_receipts(world: &World, done: &BTreeSet<u64>) -> usize {
    let receipts = world.received(Sent::Receipt);
    let (mut keys, mut latest) = (BTreeMap::new(), BTreeMap::new());
    for (cents, key) in &receipts {
        let previous = latest.insert(partition(*cents), *cents);
        if let Some(first) = keys.insert(*cents, key) {
            assert_eq!(first, key, "a message keeps its key");
            assert_eq!(
                previous,
                Some(*cents),
                "a partition moved on past a message that was not finished"
            );
        }
    }
    assert!(
        keys.keys().eq(done),
        "exactly the committed payments have receipts"
    );
    receipts.len() - keys.len()
}

/// Gives the number of entries.
async fn check_ledger(database: &Database, charges: usize) -> i64 {
    let ledger = LedgerStore::new(database);
    let head = ledger
        .verify(None)
        .await
        .unwrap()
        .expect("the ledger verifies");
    let (mut after, mut attempts) = (0, 0);
    while let page @ [.., last] = &ledger.page(after).await.unwrap()[..] {
        attempts += page
            .iter()
            .filter(|record| record.entry.event == "attempt")
            .count();
        after = last.seq;
    }
    assert!(
        attempts >= charges,
        "{charges} charges were sent, and the ledger has {attempts}"
    );
    head.entries()
}
