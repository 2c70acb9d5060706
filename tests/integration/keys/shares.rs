//! A limit that several processes share through one database.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Instant;

use futures_util::future::join_all;
use tower_ballast::{Policies, ServicePolicy};
use tower_ballast_store::{Database, KeyStore};

use crate::rig::Place;

const RATE: u32 = 60;

/// It has a pool of its own, as another process would.
async fn process(place: &Place) -> ServicePolicy {
    let database = Database::open(&place.location()).await.unwrap();
    let policy = format!("limit = {{ max_rate = {RATE}, shared = true }}\ntimeout.total = '10m'");
    let policies = Policies::parse("api", &policy).unwrap();
    policies
        .with_store(KeyStore::new(&database))
        .service("api")
        .unwrap()
}

/// Has every process make calls until each has made `calls`, and gives the fleet's rate.
async fn rate_of(fleet: &[ServicePolicy], calls: u32) -> f64 {
    let (began, made) = (
        Instant::now(),
        Vec::from_iter(fleet.iter().map(|_| AtomicU32::new(0))),
    );
    let keep_calling = async |(process, own): (&ServicePolicy, &AtomicU32)| {
        while made.iter().any(|count| count.load(SeqCst) < calls) {
            let count = || async { std::io::Result::Ok(own.fetch_add(1, SeqCst)) };
            process.call().run(count).await.unwrap();
        }
    };
    join_all(fleet.iter().zip(&made).map(keep_calling)).await;
    let all: u32 = made.iter().map(|count| count.load(SeqCst)).sum();
    f64::from(all) / began.elapsed().as_secs_f64()
}

/// A slow machine only lowers the rate. Unshared, the three would reach three times the limit.
async fn three_processes_keep_one_rate(mut place: Place) {
    let fleet = [
        process(&place).await,
        process(&place).await,
        process(&place).await,
    ];
    let rate = rate_of(&fleet, 80).await;
    assert!(rate <= 1.5 * f64::from(RATE), "{rate}");
    if let Place::Postgres(server) = &mut place {
        let held = "SELECT count(*) > 0, sum(held_rate) <= 1000000003 FROM ballast_shares";
        assert_eq!(server.sql(held), "t|t");
        server.stop();
        let rate = rate_of(&fleet, 80).await;
        assert!(rate <= 1.5 * f64::from(RATE), "{rate} with the store down");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn processes_share_a_rate_through_sqlite() {
    three_processes_keep_one_rate(Place::sqlite()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn processes_share_a_rate_through_postgres_and_keep_their_shares_without_it() {
    three_processes_keep_one_rate(Place::postgres()).await;
}
