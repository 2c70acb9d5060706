//! The errors of the redis and tokio-postgres crates, from real servers.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use ballast_tests::{Postgres, Redis};
use tokio_postgres::NoTls;
use tower_ballast::{Error, Repeat, ServicePolicy};

use crate::{patient, policy};

fn with(
    service: ServicePolicy,
    classify: fn(&Error) -> Option<tower_ballast::Failure>,
) -> ServicePolicy {
    service.set_classifier(classify);
    service
}

fn verdict(error: &Error) -> (&str, u32) {
    (error.failure().code(), error.attempts())
}

async fn command(url: &str, words: &str) -> redis::RedisResult<redis::Value> {
    let client = redis::Client::open(url)?;
    let patient = redis::AsyncConnectionConfig::new()
        .set_connection_timeout(None)
        .set_response_timeout(None);
    let mut connection = client
        .get_multiplexed_async_connection_with_config(&patient)
        .await?;
    let mut command = redis::Cmd::new();
    command.arg(Vec::from_iter(words.split(' ')));
    command.query_async(&mut connection).await
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn redis_errors_are_retried_only_if_they_may_pass_and_the_call_is_safe() {
    let cache = with(policy(&[]), tower_ballast_clients::redis::classify);
    let mut server = Redis::start(&[]);
    let url = server.url();
    let run = async |words, repeat| {
        cache
            .call()
            .repeat(repeat)
            .run(|| command(&url, words))
            .await
    };

    run("SET name ann", Repeat::Safe).await.unwrap();
    let error = run("LPUSH name bob", Repeat::Safe).await.unwrap_err();
    assert_eq!(verdict(&error), ("REDIS_WRONGTYPE", 1));

    run("CONFIG SET min-replicas-to-write 1", Repeat::Safe)
        .await
        .unwrap();
    let error = run("SET name bob", Repeat::Safe).await.unwrap_err();
    assert_eq!(verdict(&error), ("REDIS_NOREPLICAS", 5));
    let error = run("INCR visits", Repeat::Never).await.unwrap_err();
    assert_eq!(verdict(&error), ("REDIS_NOREPLICAS", 1));

    server.stop();
    let error = run("GET name", Repeat::Safe).await.unwrap_err();
    assert_eq!(verdict(&error), ("ConnectionRefusedError", 5));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn a_call_outlasts_redis_loading_its_data() {
    // Loading takes three seconds, and Redis answers between keys.
    let slow =
        "--key-load-delay 10000 --loading-process-events-interval-bytes 1024 --rdbcompression no";
    let mut server = Redis::start(&Vec::from_iter(slow.split(' ')));
    let url = server.url();
    let value = "x".repeat(1024);
    let pairs = Vec::from_iter((0..300).map(|n| format!("{n} {value}")));
    command(&url, &format!("MSET {}", pairs.join(" ")))
        .await
        .unwrap();
    command(&url, "SAVE").await.unwrap();

    let (cache, seen) = (patient(), Mutex::new(BTreeSet::new()));
    server.launch();
    let call = cache.call().repeat(Repeat::Safe).classifier(move |result| {
        let failure = result
            .err()
            .and_then(tower_ballast_clients::redis::classify);
        let mut seen = seen.lock().unwrap();
        seen.extend(failure.iter().map(|it| it.code().to_owned()));
        assert!(
            result.is_err() || seen.contains("REDIS_LOADING"),
            "{seen:?}"
        );
        failure
    });
    let length = call.run(|| command(&url, "STRLEN 299")).await.unwrap();
    assert_eq!(length, redis::Value::Int(1024));
}

async fn connect(url: &str) -> Result<tokio_postgres::Client, tokio_postgres::Error> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn tokio_postgres_errors_are_named_by_their_state() {
    let database = with(
        policy(&["retry.budget.burst = 100"]),
        tower_ballast_clients::tokio_postgres::classify,
    );
    let server = Postgres::start();
    let (url, safe) = (server.url(), || database.call().repeat(Repeat::Safe));
    let run = async |sql: &str| connect(&url).await?.batch_execute(sql).await;

    let error = safe().run(|| run("SELEC 1")).await.unwrap_err();
    assert_eq!(verdict(&error), ("SQL_42601", 1));

    let closed = connect(&url).await.unwrap();
    let suicide = "SELECT pg_terminate_backend(pg_backend_pid())";
    closed.batch_execute(suicide).await.unwrap_err();
    while !closed.is_closed() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let error = safe()
        .run(|| closed.batch_execute("SELECT 1"))
        .await
        .unwrap_err();
    assert_eq!(verdict(&error), ("ConnectionResetError", 5));

    // A server that is shutting down turns new sessions away until this one has ended.
    let _last = connect(&url).await.unwrap();
    let pid = std::fs::read_to_string(server.dir().join("data/postmaster.pid")).unwrap();
    let pid = pid.lines().next().unwrap().parse().unwrap();
    let pid = rustix::process::Pid::from_raw(pid).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    while run("SELECT 1").await.is_ok() {}
    let error = safe().run(|| run("SELECT 1")).await.unwrap_err();
    assert_eq!(verdict(&error), ("SQL_57P03", 5));
    let error = database.call().run(|| run("SELECT 1")).await.unwrap_err();
    assert_eq!(verdict(&error), ("SQL_57P03", 1));
}
