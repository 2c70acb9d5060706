use std::io::{self, ErrorKind::ConnectionRefused};

use anyhow::Context as _;
use tokio::time::{Instant, sleep};
use tower::{Layer, Service};
use tower_ballast::stack::Call;
use tower_ballast::{Effect, ErrorKind, Failure, Repeat, TimeoutLayer};

use crate::scripted::*;

async fn attempts_when_refused(call: Call<()>) -> u32 {
    let mut runs = 0;
    let attempt = || {
        runs += 1;
        async { Err(io::Error::from(ConnectionRefused)) }
    };
    assert_eq!(call.run(attempt).await.unwrap_err().attempts(), runs);
    runs
}

#[tokio::test(start_paused = true)]
async fn a_closure_runs_once_unless_the_user_says_more() {
    let call = |toml| policy(toml).call();
    let not_applied =
        |_: Result<&(), &_>| Some(Failure::transient("X").with_effect(Effect::NotApplied));

    assert_eq!(attempts_when_refused(call("")).await, 1);
    assert_eq!(
        attempts_when_refused(call("").repeat(Repeat::Safe)).await,
        5
    );
    assert_eq!(
        attempts_when_refused(call("").classifier(not_applied)).await,
        5
    );
    assert_eq!(attempts_when_refused(call("repeat = 'safe'")).await, 5);
    assert_eq!(
        attempts_when_refused(call("retry.upstream_honors_key = true")).await,
        1
    );
    assert_eq!(
        attempts_when_refused(call("retry.upstream_honors_key = true").key("k")).await,
        5
    );
}

#[tokio::test(start_paused = true)]
async fn never_wins_whether_the_code_or_the_policy_says_it() {
    for (toml, code) in [
        ("repeat = 'safe'", Repeat::Never),
        ("repeat = 'never'", Repeat::Safe),
    ] {
        assert_eq!(
            attempts_when_refused(policy(toml).call().repeat(code)).await,
            1
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_classifier_cannot_call_a_timeout_harmless() {
    let harmless = Failure::transient("X").with_effect(Effect::NotApplied);
    let call = policy("")
        .call()
        .classifier(move |_| Some(harmless.clone()));
    let error = call
        .run(std::future::pending::<io::Result<()>>)
        .await
        .unwrap_err();
    assert_eq!((error.attempts(), error.is_outcome_unknown()), (1, true));
}

#[tokio::test(start_paused = true)]
async fn a_nested_refusal_is_unknown_to_the_closure_around_it() {
    let mut expired = TimeoutLayer::new(ms(0)).layer(obedient().0);
    let error = policy("")
        .call()
        .run(|| expired.call(status(200)))
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.effect()),
        (ErrorKind::Service, Effect::Unknown)
    );
    assert!(error.is_outcome_unknown());
    assert_eq!(
        error
            .downcast_ref::<tower_ballast::Error>()
            .unwrap()
            .effect(),
        Effect::NotApplied
    );
}

#[tokio::test(start_paused = true)]
async fn the_root_cause_of_an_anyhow_error_is_classified() {
    let root = || Err::<(), _>(io::Error::from(ConnectionRefused));
    for with_context in [false, true] {
        let attempt = || async {
            if with_context {
                root().context("loading")
            } else {
                Ok(root()?)
            }
        };
        let error = policy("")
            .call()
            .repeat(Repeat::Safe)
            .run(attempt)
            .await
            .unwrap_err();
        assert_eq!(error.attempts(), 5);
        assert!(error.downcast_ref::<io::Error>().is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_named_operation_has_its_own_settings() {
    let service = policy("timeout.attempt = '1s'\n[operations.load]\ntimeout.attempt = '7s'");
    for (operation, limit) in [("load", 7), ("other", 1)] {
        let start = Instant::now();
        let hang = || async {
            sleep(FOREVER).await;
            io::Result::Ok(())
        };
        service
            .call()
            .operation(operation)
            .run(hang)
            .await
            .unwrap_err();
        assert_eq!(start.elapsed(), secs(limit));
    }
}

/// Hangs on its first query, and breaks on its second.
#[derive(Default)]
struct Connection(Vec<String>);

struct Transaction<'c>(&'c mut Connection);

impl Transaction<'_> {
    async fn query(&mut self, sql: &str) -> Result<usize, tower_ballast::BoxError> {
        self.0.0.push(sql.to_owned());
        match self.0.0.len() {
            1 => std::future::pending().await,
            2 => Err(io::Error::from(ConnectionRefused).into()),
            count => Ok(count),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_is_borrowed_mutably_serves_each_attempt_in_a_spawned_task() {
    async fn query(call: Call<usize>, transaction: &mut Transaction<'_>, sql: &str) -> usize {
        let attempts = call.run_with(transaction, |mut it| async move { it.query(sql).await });
        attempts.await.unwrap()
    }
    let call = policy("").call().repeat(Repeat::Safe).cancel_safe();
    let task = tokio::spawn(async move {
        let (mut connection, sql) = (Connection::default(), String::from("SELECT 1"));
        let count = query(call, &mut Transaction(&mut connection), &sql).await;
        (count, connection.0)
    });
    assert_eq!(task.await.unwrap(), (3, vec!["SELECT 1".to_owned(); 3]));
}

#[tokio::test(start_paused = true)]
async fn a_client_is_lent_again_after_an_error_but_not_after_a_timeout() {
    // A connection that has had its first query does not hang.
    for (earlier, result, queries) in [(0, None, 1), (1, Some(3), 3)] {
        let mut connection = Connection(vec![String::new(); earlier]);
        let (call, mut client) = (
            policy("").call().repeat(Repeat::Safe),
            Transaction(&mut connection),
        );
        let count = call.run_with(&mut client, |mut it| async move { it.query("").await });
        assert_eq!((count.await.ok(), connection.0.len()), (result, queries));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rejection_is_an_answer_and_never_opens_the_breaker() {
    for (failure, sent, is_unknown) in [
        (Failure::rejected("NotFound"), 20, false),
        (Failure::permanent("NotFound"), 5, true),
    ] {
        let (service, mut errors) = (policy("breaker.on_open = 'refuse'"), Vec::new());
        for _ in 0..20 {
            let failure = failure.clone();
            let call = service.call().classifier(move |_| Some(failure.clone()));
            let missing = || async { Err::<(), _>(io::Error::from(io::ErrorKind::NotFound)) };
            errors.push(call.run(missing).await.unwrap_err());
        }
        let attempts: u32 = errors.iter().map(|error| error.attempts()).sum();
        assert_eq!(
            (attempts, errors[0].is_outcome_unknown()),
            (sent, is_unknown)
        );
    }
}
