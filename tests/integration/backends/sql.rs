use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use ballast_tests::{Fault, FaultProxy, Postgres, example};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{PgPool, SqlitePool, query, query_scalar};
use tokio::sync::Barrier;
use tower_ballast::stack::Call;
use tower_ballast::{Effect, Error, Repeat, Stop};
use tower_ballast_clients::transaction::sql;

use crate::{output_of, patient, policy};

fn start() -> (Postgres, FaultProxy, PgPool) {
    let postgres = Postgres::start();
    postgres.sql("CREATE TABLE counters AS SELECT id, 0 AS n FROM generate_series(1, 2) id");
    let proxy = FaultProxy::start(postgres.addr());
    let pool = PgPool::connect_lazy(&Postgres::url_at(proxy.addr())).unwrap();
    (postgres, proxy, pool)
}

fn counters(postgres: &Postgres) -> String {
    postgres.sql("SELECT string_agg(n::text, ',' ORDER BY id) FROM counters")
}

const ADD: &str = "UPDATE counters SET n = n + 1 WHERE id = $1";

async fn add_one(call: Call<()>, pool: &PgPool) -> Result<(), Error> {
    sql(call, pool, |mut db| async move {
        query(ADD).bind(1).execute(&mut *db).await.map(drop)
    })
    .await
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_deadlock_is_retried() {
    let (postgres, _proxy, pool) = start();
    let shared = Arc::new((policy(&[]), pool, Barrier::new(2), AtomicU32::new(0)));
    // Spawned, to show that a transaction that borrows can move between threads.
    let both = [(1, 2), (2, 1)].map(|(first, second)| {
        let shared = shared.clone();
        tokio::spawn(async move {
            let (policy, pool, both_locked, runs) = &*shared;
            sql(policy.call(), pool, |mut db| async move {
                query(ADD).bind(first).execute(&mut *db).await?;
                if runs.fetch_add(1, SeqCst) < 2 {
                    both_locked.wait().await;
                }
                query(ADD).bind(second).execute(&mut *db).await?;
                // `anyhow` must not hide the driver's error.
                anyhow::Ok(())
            })
            .await
        })
    });
    for transaction in both {
        transaction.await.unwrap().unwrap();
    }
    assert!(shared.3.load(SeqCst) >= 3);
    assert_eq!(counters(&postgres), "2,2");
    assert!(postgres.log().contains("deadlock detected"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_serialization_failure_is_retried_with_a_fresh_read() {
    let (postgres, _proxy, pool) = start();
    let postgres = &postgres;
    let read = sql(policy(&[]).call(), &pool, |mut db| async move {
        query("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
            .execute(&mut *db)
            .await?;
        let n: i32 = query_scalar("SELECT n FROM counters WHERE id = 1")
            .fetch_one(&mut *db)
            .await?;
        if n == 0 {
            postgres.sql("UPDATE counters SET n = 10 WHERE id = 1");
        }
        query(ADD).bind(1).execute(&mut *db).await.map(|_| n)
    });
    assert_eq!(read.await.unwrap(), 10);
    assert_eq!(counters(postgres), "11,0");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_lost_commit_is_unknown_and_is_repeated_only_when_safe() {
    let (postgres, proxy, pool) = start();
    proxy.once(b"COMMIT", Fault::LoseReply);
    let error = add_one(policy(&[]).call(), &pool).await.unwrap_err();
    assert!(error.is_outcome_unknown(), "{error:#}");
    assert_eq!((error.attempts(), counters(&postgres).as_str()), (1, "1,0"));

    proxy.once(b"COMMIT", Fault::LoseReply);
    add_one(policy(&[]).call().repeat(Repeat::Safe), &pool)
        .await
        .unwrap();
    assert_eq!(counters(&postgres), "3,0");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_timeout_is_retried_before_the_commit_and_unknown_during_it() {
    let (postgres, proxy, pool) = start();
    let hasty = policy(&["timeout.attempt = '3s'"]);
    proxy.once(b"UPDATE", Fault::Stall);
    proxy.once(b"UPDATE", Fault::LoseReply);
    proxy.once(b"COMMIT", Fault::StallReply);
    let error = add_one(hasty.call(), &pool).await.unwrap_err();
    assert!(error.is_outcome_unknown(), "{error:#}");
    assert_eq!((proxy.struck().len(), proxy.count_sent(b"COMMIT")), (3, 1));
    assert_eq!(counters(&postgres), "1,0");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_rejection_or_an_error_of_the_callers_own_rolls_back_once() {
    let (postgres, _proxy, pool) = start();
    postgres.sql("ALTER TABLE counters ADD UNIQUE (id) DEFERRABLE INITIALLY DEFERRED");
    for (statement, code) in [
        ("SELEC", "SQL_42601"),
        // This one fails at the commit.
        ("INSERT INTO counters VALUES (1, 0)", "SQL_23505"),
        ("SELECT WHERE false", "TransactionAborted"),
    ] {
        let work = sql(policy(&[]).call(), &pool, |mut db| async move {
            query(ADD).bind(1).execute(&mut *db).await?;
            anyhow::ensure!(
                query(statement).execute(&mut *db).await?.rows_affected() > 0,
                "no funds"
            );
            Ok(())
        });
        let error = work.await.unwrap_err();
        let facts = (error.failure().code(), error.effect(), error.stop());
        assert_eq!(facts, (code, Effect::NotApplied, Some(Stop::Permanent)));
        assert!(!error.failure().counts_against_backend());
    }
    assert_eq!(counters(&postgres), "0,0");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_transaction_cut_by_a_restart_is_applied_once() {
    let (postgres, _proxy, pool) = start();
    let (postgres, runs) = (&std::cell::RefCell::new(postgres), &AtomicU32::new(0));
    let work = sql(patient().call(), &pool, |mut db| async move {
        query(ADD).bind(1).execute(&mut *db).await?;
        if runs.fetch_add(1, SeqCst) == 0 {
            postgres.borrow_mut().launch();
        }
        query(ADD).bind(2).execute(&mut *db).await
    });
    work.await.unwrap();
    assert_eq!(
        (runs.load(SeqCst), counters(&postgres.borrow()).as_str()),
        (2, "1,1")
    );
}

#[tokio::test]
async fn a_busy_sqlite_database_is_retried() {
    let folder = tempfile::tempdir().unwrap();
    let options = SqliteConnectOptions::new()
        .filename(folder.path().join("db"))
        .create_if_missing(true);
    let pool = SqlitePool::connect_lazy_with(options.busy_timeout(std::time::Duration::ZERO));
    let _writer = pool.begin_with("BEGIN IMMEDIATE").await.unwrap();
    let work = sql(policy(&[]).call(), &pool, |mut db| async move {
        query("CREATE TABLE t (n)").execute(&mut *db).await
    });
    let error = work.await.unwrap_err();
    assert_eq!((error.failure().code(), error.attempts()), ("SQLITE_5", 5));
}

#[tokio::test]
async fn a_closure_that_has_made_an_unsafe_call_is_not_run_again() {
    let (pool, mail) = (
        SqlitePool::connect_lazy("sqlite::memory:").unwrap(),
        policy(&[]),
    );
    for (repeat, runs, effect) in [
        (Repeat::Never, 1, Effect::Unknown),
        (Repeat::Safe, 5, Effect::NotApplied),
    ] {
        let work = sql(policy(&[]).call(), &pool, |_| async {
            let sent = mail
                .call()
                .repeat(repeat)
                .run(async || std::io::Result::Ok(()));
            sent.await.unwrap();
            Err::<(), _>(sqlx::Error::Io(std::io::ErrorKind::ConnectionReset.into()))
        });
        let error = work.await.unwrap_err();
        assert_eq!((error.attempts(), error.effect()), (runs, effect));
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_example_moves_money_both_ways_and_loses_none() {
    let postgres = Postgres::start();
    output_of(example("sql").env("DATABASE_URL", postgres.url()));
    assert_eq!(
        postgres.sql("SELECT balance FROM ballast_accounts ORDER BY id"),
        "80\n120"
    );
}

#[tokio::test]
async fn a_connection_and_a_transaction_are_lent_to_a_spawned_closure() {
    use sqlx::{Connection, SqliteConnection};

    let task = tokio::spawn(async {
        let mut connection = SqliteConnection::connect("sqlite::memory:").await.unwrap();
        let (stock, create) = (policy(&[]), "CREATE TABLE stock AS SELECT 7 AS n");
        let created = stock.call().run_with(&mut connection, |mut db| async move {
            query(create).execute(&mut *db).await
        });
        created.await.unwrap();
        let mut transaction = connection.begin().await.unwrap();
        let read = stock
            .call()
            .run_with(&mut transaction, |mut db| async move {
                query_scalar("SELECT n FROM stock")
                    .fetch_one(&mut **db)
                    .await
            });
        let count: i64 = read.await.unwrap();
        transaction.commit().await.unwrap();
        count
    });
    assert_eq!(task.await.unwrap(), 7);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_transaction_whose_failure_was_ignored_is_no_success() {
    let (postgres, _proxy, pool) = start();
    let careless = sql(policy(&[]).call(), &pool, |mut db| async move {
        query(ADD).bind(1).execute(&mut *db).await?;
        query("SELECT 1 / 0").execute(&mut *db).await.unwrap_err();
        Ok::<_, sqlx::Error>(())
    });
    let error = careless.await.unwrap_err();
    assert_eq!(
        (error.failure().code(), error.effect()),
        ("SQL_25P02", Effect::NotApplied)
    );
    add_one(policy(&[]).call(), &pool).await.unwrap();
    assert_eq!(counters(&postgres), "1,0");
}
