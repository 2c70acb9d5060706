use std::time::Duration;

use ballast_tests::{PgBouncer, Postgres};
use sqlx::{Connection, Executor, PgConnection};
use tokio::task::JoinSet;
use tower_ballast::idempotency::{Claim, Claimed, Ending, Fingerprint, Key, Store, conformance};
use tower_ballast_store::{ConsentStore, Database, ErrorKind, KeyStore};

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

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn pgbouncer_conforms() {
    let server = Postgres::start();
    let bouncer = PgBouncer::start(&server);
    conformance::check(KeyStore::new(
        &Database::open(&bouncer.url()).await.unwrap(),
    ))
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn statements_are_prepared_only_on_a_direct_connection() {
    let server = Postgres::start();
    let bouncer = PgBouncer::start(&server);
    for (url, prepares) in [(server.url(), true), (bouncer.url(), false)] {
        let database = Database::open(&url).await.unwrap();
        let mut transaction = database.transaction().await.unwrap();
        let any = sqlx::query_scalar::<_, bool>("SELECT count(*) > 0 FROM pg_prepared_statements");
        assert_eq!(
            any.fetch_one(transaction.postgres().unwrap())
                .await
                .unwrap(),
            prepares
        );
    }
}

fn claim(name: &str) -> Claim {
    Claim::new(Key::new("orders", "", name), Fingerprint::of([""]))
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_claim_outlasts_a_crash_of_a_server_that_commits_asynchronously() {
    let mut server = Postgres::start();
    Database::open(&server.url()).await.unwrap().close().await;
    server.sql("ALTER SYSTEM SET synchronous_commit = off");
    server.sql("ALTER SYSTEM SET wal_writer_delay = '10s'");
    server.restart();
    let store = KeyStore::new(&Database::open(&server.url()).await.unwrap());
    for name in ["a", "b", "c"] {
        assert!(matches!(
            store.claim(&claim(name)).await.unwrap(),
            Claimed::Yours
        ));
    }
    server.restart();
    assert_eq!(server.sql("SELECT count(*) FROM ballast_keys"), "3");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn locked_tables_fail_calls_and_leave_no_session_waiting() {
    let server = Postgres::start();
    let bouncer = PgBouncer::start(&server);
    let mut databases = Vec::new();
    for url in [server.url(), bouncer.url()] {
        databases.push(Database::open(&url).await.unwrap());
    }
    let mut holder = PgConnection::connect(&server.url()).await.unwrap();
    holder
        .execute("BEGIN; LOCK ballast_keys, ballast_consent")
        .await
        .unwrap();

    let calls = databases.iter().map(async |database| {
        let (keys, consents, claim) = (
            KeyStore::new(database),
            ConsentStore::new(database),
            claim("a"),
        );
        let (write, read) = tokio::join!(keys.claim(&claim), consents.knows("ann"));
        assert!(write.unwrap_err().to_string().contains("lock timeout"));
        assert_eq!(read.unwrap_err().kind(), ErrorKind::Unavailable);
    });
    let calls = futures_util::future::join_all(calls);
    tokio::time::timeout(Duration::from_secs(120), calls)
        .await
        .unwrap();
    assert_eq!(
        server.sql("SELECT count(*) FROM pg_locks WHERE NOT granted"),
        "0"
    );

    holder.execute("COMMIT").await.unwrap();
    let claimed = KeyStore::new(&databases[1]).claim(&claim("a")).await;
    assert!(matches!(claimed.unwrap(), Claimed::Yours));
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
    )*
        #[tokio::test(flavor = "multi_thread")]
        #[ignore = "needs PostgreSQL and PgBouncer"]
        async fn the_outbox_keeps_its_promises_behind_pgbouncer() {
            let server = Postgres::start();
            let bouncer = PgBouncer::start(&server);
            $(
                outbox::$promise(&bouncer.url()).await;
                server.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public");
            )*
        }
    };
}

on_postgres!(
    rows_messages_and_the_result_commit_together,
    several_relays_keep_each_partition_in_order,
    a_dead_message_holds_its_partition_until_dealt_with,
    a_denied_message_is_dead_at_once_but_a_failed_gate_is_asked_again,
    a_damaged_message_stops_only_its_own_partition,
    a_lost_relays_message_is_sent_again_with_its_key,
    a_withdrawal_stops_and_purges_the_subjects_messages,
    pruning_deletes_old_messages_and_their_partitions_move_on
);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_transaction_with_a_failed_statement_does_not_commit() {
    let server = Postgres::start();
    let database = Database::open(&server.url()).await.unwrap();
    let mut transaction = database.transaction().await.unwrap();
    transaction
        .postgres()
        .unwrap()
        .execute("SELECT 1 / 0")
        .await
        .unwrap_err();
    transaction.commit().await.unwrap_err();
}
