//! With the database stopped, full or damaged, nothing runs; when it returns, the same process goes on.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ballast_tests::Postgres;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use sqlx::{Connection, SqliteConnection};
use tower_ballast::{ErrorKind, Policies};
use tower_ballast_store::{Database, KeyStore};

use crate::rig::{App, Place, World};

/// A running example that has made payment 1, and sent its receipt.
async fn running(place: &Place) -> (World, App) {
    let world = World::start().await;
    let mut news = world.news.subscribe();
    let app = App::start(place, &world, "10m");
    assert_eq!(app.settle(1).await.status, 201);
    for _ in 0..2 {
        news.recv().await.unwrap();
    }
    (world, app)
}

async fn refuses(world: &World, app: &App) {
    for _ in 0..2 {
        let reply = app.pay(2).await.unwrap();
        assert!(
            reply.status == 503 && reply.body.contains("StoreUnavailable"),
            "{reply:?}"
        );
    }
    assert_eq!(world.charges(), [1]);
}

async fn resumes(world: &World, app: &App) {
    assert_eq!(app.settle(2).await.status, 201);
    assert!(app.settle(1).await.replayed);
    assert_eq!(world.charges(), [1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn nothing_runs_while_postgres_is_stopped() {
    let mut place = Place::postgres();
    let (world, app) = running(&place).await;
    let Place::Postgres(server) = &mut place else {
        unreachable!()
    };
    server.stop();
    refuses(&world, &app).await;
    server.restart();
    resumes(&world, &app).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn nothing_runs_while_postgres_is_read_only_full_or_damaged() {
    let server = Postgres::start();
    let database = Database::open(&server.url()).await.unwrap();
    let policies = Policies::parse("pay", "idempotency.scope = 'none'\ntimeout.enabled = false")
        .unwrap()
        .with_store(KeyStore::new(&database));
    let runs = Arc::new(AtomicUsize::new(0));
    let call = |key: &'static str| {
        let runs = runs.clone();
        let work = move || std::future::ready(io::Result::Ok(runs.fetch_add(1, Ordering::SeqCst)));
        policies.service("pay").unwrap().call().run_once(key, work)
    };
    let refused = async |key: &'static str, cause: &str| {
        let before = runs.load(Ordering::SeqCst);
        let error = call(key).await.unwrap_err();
        assert_eq!(
            (error.kind(), runs.load(Ordering::SeqCst)),
            (ErrorKind::StoreUnavailable, before)
        );
        assert!(format!("{error:#}").contains(cause), "{error:#}");
    };
    assert_eq!(call("first").await.unwrap(), 0);

    // A database's settings reach only new connections.
    let set_read_only = |on: bool| {
        server.sql(&format!(
            "BEGIN READ WRITE; ALTER DATABASE postgres SET default_transaction_read_only = {on}; COMMIT;
             SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
             WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        ))
    };
    set_read_only(true);
    refused("read-only", "read-only").await;
    set_read_only(false);
    assert_eq!(call("read-only").await.unwrap(), 1);

    // The disk is not really filled: a trigger raises the error that a full one gives.
    server.sql(
        "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
         CREATE TRIGGER no_room BEFORE INSERT ON ballast_keys EXECUTE FUNCTION no_room()",
    );
    refused("full", "the database is full").await;
    server.sql("DROP TRIGGER no_room ON ballast_keys");
    assert_eq!(call("full").await.unwrap(), 2);

    // A rebuilt index is in a new file, none of whose pages is in the server's cache.
    server.sql("REINDEX INDEX ballast_keys_pkey");
    let file = server.sql(
        "SELECT current_setting('data_directory') || '/' || pg_relation_filepath('ballast_keys_pkey')",
    );
    let backup = std::fs::read(&file).unwrap();
    std::fs::write(&file, vec![0x55; backup.len()]).unwrap();
    for key in ["first", "damaged"] {
        refused(key, "the database is damaged").await;
    }
    std::fs::write(&file, backup).unwrap();
    assert_eq!(call("damaged").await.unwrap(), 3);
    assert_eq!(call("first").await.unwrap(), 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "builds the payments example"]
async fn nothing_runs_while_sqlite_cannot_write() {
    let place = Place::sqlite();
    let (world, app) = running(&place).await;
    let limit = |bytes| {
        prlimit(
            Some(Pid::from_child(&app.child)),
            Resource::Fsize,
            Rlimit {
                current: bytes,
                maximum: None,
            },
        )
    };
    limit(Some(0)).unwrap();
    refuses(&world, &app).await;
    limit(None).unwrap();
    resumes(&world, &app).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "builds the payments example"]
async fn nothing_runs_while_the_sqlite_file_is_damaged() {
    let place = Place::sqlite();
    let (world, app) = running(&place).await;
    let (path, database) = (
        place.location(),
        Database::open(&place.location()).await.unwrap(),
    );
    while !tower_ballast_store::outbox::Outbox::new(&database)
        .list(None, 1)
        .await
        .unwrap()
        .is_empty()
    {}
    database.close().await;
    // Everything moves out of the log and into the file that is about to be overwritten.
    let mut sqlite = SqliteConnection::connect(&path).await.unwrap();
    while sqlx::query_scalar::<_, i64>("PRAGMA wal_checkpoint(TRUNCATE)")
        .fetch_one(&mut sqlite)
        .await
        .unwrap()
        != 0
    {}
    sqlite.close().await.unwrap();

    let backup = std::fs::read(&path).unwrap();
    std::fs::write(&path, vec![0x55; backup.len()]).unwrap();
    refuses(&world, &app).await;
    std::fs::write(&path, backup).unwrap();
    resumes(&world, &app).await;
}

#[tokio::test]
async fn nothing_runs_once_sqlite_is_full() {
    let place = Place::sqlite();
    let database = Database::open(&place.location()).await.unwrap();
    let policies = Policies::parse("pay", "idempotency.scope = 'none'")
        .unwrap()
        .with_store(KeyStore::new(&database));
    let runs = Arc::new(AtomicUsize::new(0));
    let call = |key: usize| {
        let runs = runs.clone();
        let work = move || std::future::ready(io::Result::Ok(runs.fetch_add(1, Ordering::SeqCst)));
        policies
            .service("pay")
            .unwrap()
            .call()
            .run_once(format!("{key:255}"), work)
    };
    // No more pages than it has now. The limit is the connection's, and goes when that is replaced.
    let mut transaction = database.transaction().await.unwrap();
    sqlx::query("PRAGMA max_page_count = 1")
        .execute(transaction.sqlite().unwrap())
        .await
        .unwrap();
    transaction.commit().await.unwrap();

    for key in 0..100 {
        let Err(error) = call(key).await else {
            continue;
        };
        assert_eq!(
            (error.kind(), runs.load(Ordering::SeqCst)),
            (ErrorKind::StoreUnavailable, key)
        );
        assert!(
            format!("{error:#}").contains("the database is full"),
            "{error:#}"
        );
        return assert_eq!(call(key).await.unwrap(), key);
    }
    panic!("the database never filled");
}
