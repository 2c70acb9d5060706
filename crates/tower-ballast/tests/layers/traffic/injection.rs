//! Faults that the policy asks for.

use tower_ballast::policy::PolicySet;
use tower_ballast::{Effect, ErrorKind};

use super::rig::*;

const BARE: &str = "retry.enabled = false\nbreaker.enabled = false\n";

#[tokio::test(start_paused = true)]
async fn an_injected_status_never_reaches_the_backend_and_says_what_it_is() {
    for send in [Rig::send, Rig::serve] {
        for (code, expected) in [("", 503), ("code = 'HTTP_429'", 429)] {
            let rig = Rig::new(&format!("[inject]\nerror_rate = 1\n{code}"), |_| {
                status(200)
            });
            let (head, body) = send(&rig, request("POST", 0)).await.unwrap().into_parts();

            assert_eq!((head.status.as_u16(), rig.backend.count()), (expected, 0));
            assert_eq!(head.headers["ballast-effect"], "not-applied");
            let problem = body.bytes(1_000).await.unwrap();
            assert!(
                str::from_utf8(&problem)
                    .unwrap()
                    .contains("injected on purpose")
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_injected_error_is_retried_like_a_real_one_even_for_a_post() {
    let rig = Rig::new(
        "inject = { error_rate = 1, code = 'ConnectionResetError' }",
        |_| status(200),
    );
    let error = rig.send(request("POST", 0)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.effect()),
        (ErrorKind::Injected, Effect::NotApplied)
    );
    assert_eq!((error.attempts(), rig.backend.count()), (5, 0));
}

#[tokio::test(start_paused = true)]
async fn the_stated_share_of_attempts_fails() {
    for form in [
        Form::HttpClient,
        Form::HttpServer,
        Form::PlainService,
        Form::Closure,
    ] {
        let toml = format!("{BARE}inject.error_rate = 0.25");
        let caller = form.caller(&toml, |limit| limit, |_| status(200));
        let failed = count(&together(400, ms(0), |n| caller.call(n)).await, "HTTP_503");
        assert!((70..130).contains(&failed), "{form:?}: {failed}");
        assert_eq!(caller.backend().count(), 400 - failed);
    }
}

#[tokio::test(start_paused = true)]
async fn injected_latency_comes_before_sending_and_may_be_a_timeout() {
    let rig = Rig::new(&format!("{BARE}inject.latency = '300ms'"), |_| status(200));
    assert_eq!(
        (rig.post(0).await, rig.backend.millis()),
        ("200".into(), vec![300])
    );

    rig.reload(&format!(
        "{BARE}inject.latency = '1h'\ntimeout.attempt = '2s'"
    ));
    let (result, took) = timed(rig.send(request("POST", 0))).await;
    let error = result.unwrap_err();
    assert_eq!(
        (error.failure().code(), took),
        ("ReadTimeoutError", secs(2))
    );
    assert_eq!(
        (error.effect(), rig.backend.count()),
        (Effect::NotApplied, 1)
    );
}

#[test]
fn a_policy_that_injects_is_warned_of() {
    let warnings = |toml| PolicySet::parse("test", toml).unwrap().warnings().len();
    assert_eq!(warnings("inject.error_rate = 0.1"), 1);
    assert_eq!(warnings("operations.pay.inject.latency = '1s'"), 1);
    assert_eq!(
        warnings("inject = { error_rate = 0.1, enabled = false }"),
        0
    );
}
