use ballast_tests::Postgres;
use tokio::task::JoinSet;
use tower_ballast::idempotency::{Claim, Claimed, Ending, Fingerprint, Key, Store, conformance};
use tower_ballast_store::{Database, KeyStore};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn postgres_conforms() {
    let server = Postgres::start();
    conformance::check(KeyStore::new(&Database::open(&server.url()).await.unwrap())).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn replicas_that_start_together_and_share_keys_never_deadlock() {
    let server = Postgres::start();
    let replicas = vec![server.url(); 4]
        .into_iter()
        .map(|url| async move { Database::open(&url).await });
    let mut calls = JoinSet::new();
    for (database, stride) in replicas
        .collect::<JoinSet<_>>()
        .join_all()
        .await
        .into_iter()
        .zip([1, 7, 299, 13])
    {
        let store = KeyStore::new(&database.unwrap());
        for index in 0..900 {
            let name = (index * stride % 300).to_string();
            let (store, claim) = (
                store.clone(),
                Claim::new(Key::new("orders", "", name), Fingerprint::of([""])),
            );
            calls.spawn(async move {
                matches!(store.claim(&claim).await.unwrap(), Claimed::Yours)
                    && store.settle(&claim, Ending::NoResult).await.unwrap()
            });
        }
    }
    assert_eq!(
        calls
            .join_all()
            .await
            .into_iter()
            .filter(|ran| *ran)
            .count(),
        300
    );
    assert!(!server.log().contains("deadlock"), "{}", server.log());
}

#[path = "../../../crates/tower-ballast-store/tests/store/outbox/promises.rs"]
mod outbox;

macro_rules! on_postgres {
    ($($promise:ident),*) => {$(
        #[tokio::test(flavor = "multi_thread")]
        #[ignore = "needs PostgreSQL"]
        async fn $promise() {
            outbox::$promise(&Postgres::start().url()).await;
        }
    )*};
}

on_postgres!(
    rows_messages_and_the_result_commit_together,
    several_relays_keep_each_partition_in_order,
    a_dead_message_holds_its_partition_until_dealt_with,
    a_denied_message_is_dead_at_once_but_a_failed_gate_is_asked_again,
    a_damaged_message_stops_only_its_own_partition,
    a_lost_relays_message_is_sent_again_with_its_key
);
