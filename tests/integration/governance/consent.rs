use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use tower_ballast::governance::{Consents, Declaration};
use tower_ballast::{Context, ErrorKind, EventKind, Failure, Policies, Repeat};
use tower_ballast_store::{ConsentStore, Database, KeyStore, LedgerStore};

use crate::{Place, on_both};

on_both!(
    consent_is_by_subject_and_purpose_and_expires,
    look_ups_that_share_a_statement_each_get_their_own_answer,
    withdrawal_purges_stored_results_and_leaves_their_keys_blocked,
    withdrawal_purges_the_result_of_work_that_called_out_for_the_subject,
    consent_withdrawn_during_a_backoff_sleep_stops_the_next_attempt,
);

pub(crate) fn policies(database: &Database) -> Policies {
    let toml =
        "idempotency.scope = 'none'\ngovernance = { require = ['consent'], timeout = '60s' }";
    Policies::parse("api", toml)
        .unwrap()
        .with_store(KeyStore::new(database))
        .with_ledger(LedgerStore::new(database))
        .with_consents(ConsentStore::new(database))
}

async fn consent_is_by_subject_and_purpose_and_expires(place: Place) {
    let consents = ConsentStore::new(&place.open().await);
    let ann = async || {
        [
            consents.in_force("ann", "maps").await.unwrap(),
            consents.in_force("ann", "ads").await.unwrap(),
        ]
    };
    assert_eq!(ann().await, [false, false]);
    consents
        .grant("ann", Some("maps"), Some(Duration::from_secs(3600)))
        .await
        .unwrap();
    assert_eq!(ann().await, [true, false]);
    assert!(!consents.in_force("ann' OR '1'='1", "maps").await.unwrap());

    consents
        .grant("ann", Some("maps"), Some(Duration::from_millis(1)))
        .await
        .unwrap();
    tokio::time::sleep(Duration::from_millis(20)).await;
    assert_eq!(ann().await, [false, false], "it has expired");

    consents.grant("ann", None, None).await.unwrap();
    assert_eq!(ann().await, [true, true]);
    consents.revoke("ann", Some("ads")).await.unwrap();
    consents.grant("ann", None, None).await.unwrap();
    assert_eq!(
        ann().await,
        [true, false],
        "a general grant does not undo a withdrawal by name"
    );

    consents.grant("ann", Some("ads"), None).await.unwrap();
    assert_eq!(ann().await, [true, true]);
    consents.revoke("ann", None).await.unwrap();
    assert_eq!(ann().await, [false, false]);
}

async fn look_ups_that_share_a_statement_each_get_their_own_answer(place: Place) {
    let consents = ConsentStore::new(&place.open().await);
    consents.grant("ann", None, None).await.unwrap();
    consents.revoke("ann", Some("ads")).await.unwrap();
    consents.grant("bob", Some("ads"), None).await.unwrap();
    let known = [
        ("ann", "maps", true),
        ("ann", "ads", false),
        ("bob", "ads", true),
        ("bob", "maps", false),
        ("cat", "maps", false),
    ];
    let check = async |(subject, purpose, is_given): (&str, &str, bool)| {
        let found = consents.in_force(subject, purpose).await.unwrap();
        assert_eq!(found, is_given, "{subject}, {purpose}");
    };
    futures_util::future::join_all(known.into_iter().cycle().take(600).map(check)).await;
}

async fn withdrawal_purges_the_result_of_work_that_called_out_for_the_subject(place: Place) {
    let database = place.open().await;
    let (consents, subject) = (ConsentStore::new(&database), r#"bob "b" 100%"#);
    let service = policies(&database).service("api").unwrap();
    for each in ["ann", subject] {
        consents.grant(each, None, None).await.unwrap();
    }
    let inner = service.clone();
    let work = move || {
        let service = inner.clone();
        let fetch = async move { service.call().run(|| async { io::Result::Ok(7) }).await };
        Context::current().with_subject(subject).scope(fetch)
    };
    let once = || {
        let call = async { service.call().run_once("k", work.clone()).await };
        Context::current().with_subject("ann").scope(call)
    };
    assert_eq!(once().await.unwrap(), 7);
    assert_eq!(consents.revoke("bob", None).await.unwrap(), 0);
    assert_eq!(once().await.unwrap(), 7);
    assert_eq!(consents.revoke(subject, None).await.unwrap(), 1);
    assert_eq!(once().await.unwrap_err().kind(), ErrorKind::ResultGone);
}

async fn withdrawal_purges_stored_results_and_leaves_their_keys_blocked(place: Place) {
    let database = place.open().await;
    let (consents, service) = (
        ConsentStore::new(&database),
        policies(&database).service("api").unwrap(),
    );
    let runs = Arc::new(AtomicU32::new(0));
    let once = |subject: &'static str, key: &'static str, declaration| {
        let runs = runs.clone();
        let work = move || std::future::ready(io::Result::Ok(runs.fetch_add(1, SeqCst)));
        Context::current()
            .with_subject(subject)
            .scope(service.call().declaration(declaration).run_once(key, work))
    };
    for subject in ["ann", "bob"] {
        consents.grant(subject, None, None).await.unwrap();
        once(subject, subject, Declaration::new()).await.unwrap();
    }

    assert_eq!(consents.revoke("ann", None).await.unwrap(), 1);
    assert_eq!(
        once("ann", "ann", Declaration::new())
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Denied
    );
    assert_eq!(once("bob", "bob", Declaration::new()).await.unwrap(), 1);
    assert_eq!(
        once("ann", "forget", Declaration::new().erasure())
            .await
            .unwrap(),
        2
    );

    consents.grant("ann", None, None).await.unwrap();
    assert_ne!(
        once("ann", "ann", Declaration::new())
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Denied
    );
    assert_eq!(runs.load(SeqCst), 3, "the purged work did not run again");
}

async fn consent_withdrawn_during_a_backoff_sleep_stops_the_next_attempt(place: Place) {
    let (database, consents) = (place.open().await, ConsentStore::new(&place.open().await));
    consents.grant("ann", None, None).await.unwrap();
    let policies = policies(&database);
    let (mut events, sent) = (policies.subscribe(), AtomicU32::new(0));
    let call = policies
        .service("api")
        .unwrap()
        .call::<()>()
        .repeat(Repeat::Safe);
    let call = call
        .classifier(|_| Some(Failure::transient("Busy")))
        .run(|| async {
            sent.fetch_add(1, SeqCst);
            Err(io::Error::other("busy"))
        });
    let mut call = Box::pin(Context::current().with_subject("ann").scope(call));

    // The call is not polled during the withdrawal, so its sleep lasts that long on any machine.
    tokio::select! {
        biased;
        () = async { while !matches!(events.recv().await.unwrap().kind(), EventKind::Retrying { .. }) {} } => {}
        _ = &mut call => panic!("the call should be asleep"),
    }
    consents.revoke("ann", None).await.unwrap();
    assert_eq!(call.await.unwrap_err().kind(), ErrorKind::Denied);
    assert_eq!(sent.load(SeqCst), 1);

    let records = LedgerStore::new(&database).page(0).await.unwrap();
    let story: Vec<_> = records
        .iter()
        .map(|record| (&*record.entry.event, record.entry.attempt))
        .collect();
    assert_eq!(
        story,
        [
            ("consent-granted", None),
            ("consent-revoked", None),
            ("denied", Some(2))
        ]
    );
}
