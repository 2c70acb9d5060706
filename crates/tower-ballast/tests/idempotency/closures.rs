use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_ballast::idempotency::{
    Claim, Claimed, Ending, Filter, JsonCodec, Key, Lease, MemoryStore, Record, Scope, Store,
};
use tower_ballast::policy::PolicySet;
use tower_ballast::{
    BoxError, Context, Effect, Error, ErrorKind, FnProtocol, IdempotencyLayer, Policies, Repeat,
};

use crate::{Runs, SECOND, memory, policies, states};

/// Runs work that takes `seconds`, and gives the number of its run.
async fn once(
    policies: &Policies,
    runs: &Runs,
    repeat: Repeat,
    seconds: u32,
) -> Result<usize, Error> {
    let runs = runs.clone();
    let work = move || {
        let run = runs.add();
        async move {
            sleep(seconds * SECOND).await;
            io::Result::Ok(run)
        }
    };
    policies
        .service("pay")
        .unwrap()
        .call()
        .repeat(repeat)
        .run_once("k", work)
        .await
}

/// One process's link to a store, which can be cut.
#[derive(Clone, Debug)]
pub(crate) struct Link(MemoryStore, Arc<AtomicBool>);

impl Link {
    pub(crate) fn to(store: &MemoryStore) -> (Self, Policies) {
        let link = Self(store.clone(), Arc::default());
        (
            link.clone(),
            policies(store, "lease = '3s'\n[timeout]\nattempt = '1m'").with_store(link),
        )
    }

    pub(crate) fn set_cut(&self, cut: bool) {
        self.1.store(cut, Ordering::SeqCst);
    }

    fn store(&self) -> Result<&MemoryStore, BoxError> {
        if self.1.load(Ordering::SeqCst) {
            Err("cut off".into())
        } else {
            Ok(&self.0)
        }
    }
}

#[async_trait::async_trait]
impl Store for Link {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, BoxError> {
        // The claim arrives, and its answer is lost.
        let found = self.0.claim(claim).await;
        self.store().inspect_err(|_| self.set_cut(false)).and(found)
    }
    async fn renew(&self, claim: &Claim) -> Result<bool, BoxError> {
        self.store()?.renew(claim).await
    }
    async fn settle(&self, claim: &Claim, ending: Ending) -> Result<bool, BoxError> {
        if self.store().is_err() && claim.key.name() == "hangs" {
            std::future::pending::<()>().await;
        }
        self.store()?.settle(claim, ending).await
    }
    async fn resolve(&self, record: &Record, ending: Ending) -> Result<bool, BoxError> {
        self.store()?.resolve(record, ending).await
    }
    async fn list(&self, filter: &Filter) -> Result<Vec<Record>, BoxError> {
        self.store()?.list(filter).await
    }
    async fn purge(&self, subject: &str) -> Result<u64, BoxError> {
        self.store()?.purge(subject).await
    }
    async fn sweep(&self) -> Result<u64, BoxError> {
        self.store()?.sweep().await
    }
}

#[tokio::test(start_paused = true)]
async fn a_rerun_skips_finished_work_until_it_expires() {
    let (store, runs) = (memory(), Runs::default());
    for expected in [1, 1, 2] {
        assert_eq!(
            once(&policies(&store, "ttl = '1m'"), &runs, Repeat::Never, 0)
                .await
                .unwrap(),
            expected
        );
        sleep(40 * SECOND).await;
    }
}

#[tokio::test(start_paused = true)]
async fn claims_sweep_expired_records() {
    let store = memory();
    let service = policies(&store, "ttl = '1m'").service("pay").unwrap();
    for key in ["old", "new"] {
        sleep(61 * SECOND).await;
        service
            .call()
            .run_once(key, || async { io::Result::Ok(()) })
            .await
            .unwrap();
    }
    sleep(SECOND).await;
    assert_eq!(format!("{store:?}"), "MemoryStore { records: 1, .. }");
}

#[tokio::test(start_paused = true)]
async fn a_lost_owners_safe_work_is_taken_over_and_other_work_is_unknown() {
    for repeat in [Repeat::Safe, Repeat::Never] {
        let (store, runs) = (memory(), Runs::default());
        let ((link, lost), other) = (Link::to(&store), policies(&store, ""));
        timeout(SECOND / 2, once(&lost, &runs, repeat, 8))
            .await
            .unwrap_err();
        link.set_cut(true);
        assert_eq!(
            once(&other, &runs, repeat, 0).await.unwrap_err().kind(),
            ErrorKind::KeyInFlight
        );
        sleep(4 * SECOND).await;
        match once(&other, &runs, repeat, 0).await {
            Ok(run) => assert_eq!((repeat, run), (Repeat::Safe, 2)),
            Err(error) => assert!(
                repeat == Repeat::Never && error.is_outcome_unknown(),
                "{error}"
            ),
        }

        // The old owner comes back. Its result counts only if nobody has taken its place.
        sleep(4 * SECOND).await;
        link.set_cut(false);
        lost.shutdown().await;
        assert_eq!(
            once(&other, &runs, repeat, 0).await.unwrap(),
            if repeat == Repeat::Safe { 2 } else { 1 }
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_finds_itself_fenced_stops_its_work() {
    let (store, runs, started) = (memory(), Runs::default(), Instant::now());
    let (link, policies) = Link::to(&store);
    let operator = async {
        sleep(SECOND / 2).await;
        link.set_cut(true);
        sleep(4 * SECOND).await;
        let record = store.list(&Filter::default()).await.unwrap().remove(0);
        assert!(store.resolve(&record, Ending::Released).await.unwrap());
        link.set_cut(false);
    };
    let (result, ()) = tokio::join!(once(&policies, &runs, Repeat::Never, 50), operator);
    assert!(result.unwrap_err().is_outcome_unknown());
    assert!(started.elapsed() < 10 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_claim_whose_answer_is_lost_runs_nothing_and_leaves_the_key_free() {
    let (store, runs) = (memory(), Runs::default());
    let (link, policies) = Link::to(&store);
    link.set_cut(true);
    let error = once(&policies, &runs, Repeat::Never, 0).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.effect(), runs.count()),
        (ErrorKind::StoreUnavailable, Effect::NotApplied, 0)
    );
    assert_eq!(once(&policies, &runs, Repeat::Never, 0).await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_result_outlasts_an_outage_of_the_store() {
    let (store, runs) = (memory(), Runs::default());
    let (link, policies) = Link::to(&store);
    let outage = async {
        sleep(SECOND / 2).await;
        link.set_cut(true);
    };
    assert_eq!(
        tokio::join!(once(&policies, &runs, Repeat::Never, 1), outage)
            .0
            .unwrap(),
        1
    );
    assert_eq!(states(&store).await, "unknown");
    link.set_cut(false);
    sleep(6 * SECOND).await;
    assert_eq!(states(&store).await, "done");
}

#[tokio::test(start_paused = true)]
async fn a_store_that_hangs_keeps_a_result_from_its_caller_for_one_lease_at_most() {
    let store = memory();
    let (link, policies) = Link::to(&store);
    let (started, cut) = (Instant::now(), link.clone());
    let work = move || {
        cut.set_cut(true);
        std::future::ready(io::Result::Ok(7))
    };
    let call = policies.service("pay").unwrap().call();
    assert_eq!(call.run_once("hangs", work).await.unwrap(), 7);
    assert!(started.elapsed() < 4 * SECOND);
    link.set_cut(false);
    sleep(40 * SECOND).await;
    assert_eq!(states(&store).await, "done");
}

#[tokio::test(start_paused = true)]
async fn unknown_work_waits_for_the_reconcile_hook_or_the_policy() {
    let verdicts = [
        (None, None),
        (Some(Ending::Unknown), None),
        (Some(Ending::json(&7)), Some(7)),
        (Some(Ending::Released), Some(2)),
    ];
    for (verdict, expected) in verdicts {
        let (store, runs) = (memory(), Runs::default());
        let hook = move |_| std::future::ready(verdict.clone().ok_or("the bank is down".into()));
        let policies = policies(&store, "").with_reconcile(hook);
        assert!(
            once(&policies, &runs, Repeat::Never, 60)
                .await
                .unwrap_err()
                .is_outcome_unknown()
        );
        assert_eq!(
            once(&policies, &runs, Repeat::Never, 0).await.ok(),
            expected
        );
    }
    let (rerun, runs) = (policies(&memory(), "on_unknown = 'rerun'"), Runs::default());
    once(&rerun, &runs, Repeat::Never, 60).await.unwrap_err();
    assert_eq!(once(&rerun, &runs, Repeat::Never, 0).await.unwrap(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_panic_reaches_the_caller_and_leaves_the_key_unknown() {
    let store = memory();
    let call = policies(&store, "").service("pay").unwrap().call::<()>();
    let work = || async {
        if true {
            panic!("in the work")
        } else {
            io::Result::Ok(())
        }
    };
    assert!(
        tokio::spawn(call.run_once("k", work))
            .await
            .unwrap_err()
            .is_panic()
    );
    assert_eq!(states(&store).await, "unknown");
}

#[tokio::test(start_paused = true)]
async fn the_work_keeps_the_run_and_subject_and_gets_a_fresh_deadline() {
    let store = memory();
    let service = policies(&store, "").service("pay").unwrap();
    let call = |subject: &str, input: &str| {
        let work = || async {
            let context = Context::current();
            let left = (context.deadline().unwrap() - Instant::now()).as_secs();
            io::Result::Ok(format!(
                "{} {} {left}",
                context.run_id().unwrap(),
                context.subject().unwrap()
            ))
        };
        let context = Context::current()
            .with_run_id("nightly")
            .with_subject(subject)
            .with_timeout(SECOND);
        context.scope(service.call().input(input).run_once("k", work))
    };
    assert_eq!(call("ada", "x").await.unwrap(), "nightly ada 10");
    for (subject, input) in [("bob", "x"), ("ada", "y")] {
        assert_eq!(
            call(subject, input).await.unwrap_err().kind(),
            ErrorKind::KeyReused
        );
    }
    assert_eq!(store.purge("ada").await.unwrap(), 1);
    assert_eq!(
        call("ada", "x").await.unwrap_err().failure().code(),
        "ResultPurged"
    );
}

#[tokio::test(start_paused = true)]
async fn work_that_is_being_drained_may_make_keyed_calls_with_derived_keys() {
    let store = memory();
    let policies = policies(&store, "");
    let (outer, inner) = (
        policies.service("pay").unwrap(),
        policies.service("pay").unwrap(),
    );
    let work = move || {
        let call = inner.call();
        async move {
            sleep(5 * SECOND).await;
            call.run_once(Claim::current().unwrap().key.derive("step"), || async {
                io::Result::Ok(())
            })
            .await
        }
    };
    timeout(SECOND, outer.call().run_once("k", work))
        .await
        .unwrap_err();
    policies.shutdown().await;
    assert_eq!(states(&store).await, "done done");
}

#[test]
fn a_derived_key_never_changes() {
    // SHA-256 of the five parts, each after its length as eight big-endian bytes.
    assert_eq!(
        Key::new("pay", "m1", "k").derive("charge"),
        "518f719a741db3bc162aa53180fd28916490bf194e06b4bd4f650a9956068603"
    );
}

#[tokio::test(start_paused = true)]
async fn nothing_runs_unguarded_for_want_of_a_store_a_section_or_a_codec() {
    let text = "[operations.pay]\nidempotency = { scope = 'none', required = true }";
    let error = Policies::parse("pay", text)
        .unwrap()
        .service("pay")
        .unwrap_err();
    assert!(error.to_string().contains("with_store"), "{error}");

    let (plain, runs) = (Policies::parse("pay", "").unwrap(), Runs::default());
    assert_eq!(
        once(&plain, &runs, Repeat::Never, 0)
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Setup
    );
    plain
        .replace(PolicySet::parse("pay", text).unwrap())
        .unwrap_err();

    let stack = policies(&memory(), "required = true")
        .service("pay")
        .unwrap()
        .stack(FnProtocol::new());
    let counted = runs.clone();
    let service = stack.layer(service_fn(move |()| {
        std::future::ready(io::Result::Ok(counted.add()))
    }));
    assert_eq!(
        service.oneshot(()).await.unwrap_err().kind(),
        ErrorKind::Setup
    );
    assert_eq!(runs.count(), 0);
}

#[tokio::test(start_paused = true)]
async fn by_hand_over_a_concurrency_limit_no_permit_is_lost() {
    type Order = (Option<String>, u32);
    let codec = JsonCodec::new(|order: &Order| order.0.as_deref());
    let runs = Runs::default();
    let mut service = ServiceBuilder::new()
        .layer(IdempotencyLayer::new(
            "pay",
            Scope::None,
            memory(),
            FnProtocol::new(),
            codec,
        ))
        .concurrency_limit(1)
        .service_fn(move |_: Order| std::future::ready(io::Result::Ok(runs.add())));
    let calls = [
        (Some("a"), 1, Some(1)),
        (Some("a"), 1, Some(1)),
        (Some("a"), 2, None),
        (Some(""), 1, None),
        (None, 1, Some(2)),
        (None, 1, Some(3)),
    ];
    for (key, amount, expected) in calls {
        let result = service
            .ready()
            .await
            .unwrap()
            .call((key.map(str::to_owned), amount))
            .await;
        assert_eq!(result.ok(), expected);
        timeout(SECOND, service.clone().ready())
            .await
            .unwrap()
            .unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_holds_for_a_call_that_is_still_claiming_its_key() {
    let policy = |attempt| format!("idempotency.scope = 'none'\ntimeout.attempt = '{attempt}'");
    let policies = Policies::parse("pay", &policy("1m")).unwrap();
    let (policies, runs) = (policies.with_store(memory()), Runs::default());
    let mut call = std::pin::pin!(once(&policies, &runs, Repeat::Never, 10));
    assert!(futures_util::FutureExt::now_or_never(&mut call).is_none());
    assert_eq!(runs.count(), 0);

    let (stricter, started) = (PolicySet::parse("pay", &policy("1s")), Instant::now());
    policies.replace(stricter.unwrap()).unwrap();
    assert_eq!(call.await.unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!(started.elapsed(), SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_repeat_gets_the_same_value_bit_for_bit() {
    #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
    enum Reading {
        Taken { value: Option<f64>, narrow: f32 },
        Checked(Option<Option<u8>>, Option<()>, String),
    }
    let service = policies(&memory(), "").service("pay").unwrap();
    let odd = [
        -0.0,
        f64::MIN_POSITIVE,
        f64::INFINITY,
        f64::NEG_INFINITY,
        f64::NAN,
    ];
    let floats = (1..200)
        .map(|cents| f64::from(cents) / 100.0 * 1.19)
        .chain(odd);
    let readings = floats
        .map(|value| Reading::Taken {
            value: Some(value),
            narrow: value as f32,
        })
        .chain([Reading::Checked(Some(None), Some(()), "null".into())])
        .chain([Reading::Checked(None, None, "null".into())]);
    for (key, reading) in readings.enumerate() {
        // `Debug` prints enough digits to tell any two floats apart.
        let expected = format!("{reading:?}");
        for reading in [reading, Reading::Checked(None, None, "ran again".into())] {
            let work = move || std::future::ready(io::Result::Ok(reading.clone()));
            let got = service.call().run_once(key.to_string(), work).await;
            assert_eq!(format!("{:?}", got.unwrap()), expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_has_lapsed_stays_so() {
    for (cut_for, holds) in [(SECOND * 3 / 2, true), (SECOND * 7 / 2, false)] {
        let (link, policies) = Link::to(&memory());
        let work = move || {
            let link = link.clone();
            async move {
                link.set_cut(true);
                sleep(cut_for).await;
                link.set_cut(false);
                sleep(10 * SECOND).await;
                io::Result::Ok(Lease::current().unwrap().holds())
            }
        };
        let call = policies.service("pay").unwrap().call();
        assert_eq!(call.run_once("k", work).await.unwrap(), holds);
    }
}
