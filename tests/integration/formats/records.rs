//! Keys, consent, the outbox and the ledger.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use serde_json::{Value, json};
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::governance::{Consents, Digest, Entry, Ledger};
use tower_ballast::http::Body;
use tower_ballast::idempotency::{Claim, Ending, Filter, Fingerprint, Key, Store};
use tower_ballast::{Error, ErrorKind, Policies, ServicePolicy};
use tower_ballast_store::ledger::Record;
use tower_ballast_store::outbox::{Message, Outbox, Relay};
use tower_ballast_store::{ConsentStore, Database, KeyStore, LedgerStore};

use crate::Fixture;

crate::on_both!(
    years_later_only_what_never_expires_is_left,
    a_pruned_ledger_verifies_from_its_marker,
    pruning_leaves_tables_that_the_first_release_can_still_open,
    newer_tables_are_refused_by_name,
    an_older_release_cannot_take_over_a_record_with_terms,
);

crate::on_both!(
    for ["0.1.0", "0.2.0", "0.3.0"]:
    keys_keep_their_states_and_results,
    consent_stands_as_it_was_given,
    the_outbox_delivers_in_order,
    the_ledger_verifies_and_grows,
);

crate::on_both!(
    for ["0.1.0", "0.2.0"]:
    a_withdrawal_finds_the_old_records,
    a_record_without_terms_compares_no_credential,
);

const MINUTE: Duration = Duration::from_secs(60);

async fn keys(database: &Database) -> Vec<String> {
    let mut orders = Filter::default();
    orders.service = Some("orders".into());
    let records = KeyStore::new(database).list(&orders).await.unwrap();
    let mut keys: Vec<_> = records
        .iter()
        .map(|record| format!("{}: {}", record.key.name(), record.state.as_str()))
        .collect();
    keys.sort();
    keys
}

fn orders(database: &Database) -> ServicePolicy {
    let policies = Policies::parse("orders", "idempotency.scope = 'header:x-tenant'").unwrap();
    policies
        .with_store(KeyStore::new(database))
        .service("orders")
        .unwrap()
}

/// Repeats the stored request. Its fingerprint must be computed as it was then.
async fn order_again(database: &Database) -> Response<Body> {
    order_as(database, None).await
}

async fn order_as(database: &Database, credential: Option<&str>) -> Response<Body> {
    let handler = service_fn(|_: Request<Body>| async {
        io::Result::Ok(Response::new(Body::from("ran again")))
    });
    let request = Request::post("/orders?draft=0")
        .header("x-tenant", "north")
        .header("idempotency-key", "http");
    let sign = |request: http::request::Builder, it| request.header("authorization", it);
    let request = credential
        .into_iter()
        .fold(request, sign)
        .body(Body::from("rope"));
    let server = orders(database).http_server().layer(handler);
    server.oneshot(request.unwrap()).await.unwrap()
}

async fn invoice_again(database: &Database) -> Result<Value, Error> {
    invoice(database, "json").await
}

async fn invoice(database: &Database, key: &str) -> Result<Value, Error> {
    let call = orders(database)
        .call()
        .operation("invoice")
        .scope("north")
        .input("rope");
    call.run_once(key, || async { io::Result::Ok(json!("ran again")) })
        .await
}

async fn body(response: Response<Body>) -> Vec<u8> {
    let body = axum::body::Body::new(response.into_body());
    axum::body::to_bytes(body, 1 << 20).await.unwrap().into()
}

async fn keys_keep_their_states_and_results(fixture: Fixture) {
    let fixture = fixture.aged(MINUTE).await;
    let database = fixture.open().await;
    assert_eq!(
        keys(&database).await,
        [
            "http: done",
            "json: done",
            "no-result: no-result",
            "purged: purged",
            "running: running",
            "too-large: too-large",
            "unknown: unknown",
        ]
    );
    assert_eq!(
        invoice_again(&database).await.unwrap(),
        json!({ "invoice": 7 })
    );
    let response = order_again(&database).await;
    assert_eq!(response.status(), 201);
    assert_eq!(response.headers()["location"], "/orders/1");
    assert_eq!(response.headers()["x-name"].as_bytes(), b"caf\xe9");
    assert_eq!(body(response).await, b"made\n\xff");

    // Only the fingerprint is replaced, so that these records are of the request that is repeated.
    fixture
        .sql("UPDATE ballast_keys SET fingerprint = (SELECT fingerprint FROM ballast_keys WHERE name = 'json')")
        .await;
    for (key, refusal) in [
        ("unknown", ErrorKind::OutcomeUnknown),
        ("running", ErrorKind::KeyInFlight),
        ("purged", ErrorKind::ResultGone),
    ] {
        let error = invoice(&database, key).await.unwrap_err();
        assert_eq!(error.kind(), refusal, "{key}");
    }
}

async fn a_record_without_terms_compares_no_credential(fixture: Fixture) {
    let fixture = fixture.aged(MINUTE).await;
    let response = order_as(&fixture.open().await, Some("any")).await;
    assert_eq!(body(response).await, b"made\n\xff");
}

async fn years_later_only_what_never_expires_is_left(fixture: Fixture) {
    let fixture = fixture.aged(Duration::from_hours(20 * 365 * 24)).await;
    let database = fixture.open().await;
    assert_eq!(
        keys(&database).await,
        ["running: unknown", "unknown: unknown"]
    );
    let consent = ConsentStore::new(&database);
    assert!(consent.in_force("subject-1", "study").await.unwrap());
    assert!(!consent.in_force("subject-2", "study").await.unwrap());
}

async fn consent_stands_as_it_was_given(fixture: Fixture) {
    let fixture = fixture.aged(MINUTE).await;
    let consent = ConsentStore::new(&fixture.open().await);
    for (subject, purpose, given) in [
        ("subject-1", "study", true),
        ("subject-1", "ads", false),
        ("subject-2", "study", true),
        ("subject-2", "ads", false),
        ("subject-3", "study", false),
    ] {
        assert!(consent.knows(subject).await.unwrap());
        let in_force = consent.in_force(subject, purpose).await.unwrap();
        assert_eq!(in_force, given, "{subject}, {purpose}");
    }
}

async fn the_outbox_delivers_in_order(fixture: Fixture) {
    let fixture = fixture.aged(MINUTE).await;
    let database = fixture.open().await;
    let outbox = Outbox::new(&database);
    let entries = outbox.list(Some("receipts"), 10).await.unwrap();
    let found: Vec<_> = entries
        .iter()
        .map(|e| {
            (
                e.partition.as_str(),
                e.dead,
                e.failures,
                e.last_error.is_some(),
            )
        })
        .collect();
    assert_eq!(
        found,
        [
            ("north", true, 1, true),
            ("north", false, 0, false),
            ("south", false, 0, false)
        ]
    );

    let (sender, mut delivered) = tokio::sync::mpsc::unbounded_channel::<Arc<Message>>();
    let deliver = move |message| std::future::ready(sender.send(message));
    let stop = tokio::sync::Notify::new();
    let check = async {
        for (index, payload) in [(2, &b"due\xff"[..]), (0, b"dead"), (1, b"held")] {
            if entries[index].dead {
                assert!(outbox.resend(entries[index].id).await.unwrap());
            }
            let next = tokio::time::timeout(MINUTE, delivered.recv());
            let message = next.await.unwrap().unwrap();
            assert_eq!(
                (message.key(), message.payload()),
                (&*entries[index].key, payload)
            );
            assert_eq!(
                (message.run_id(), message.subject()),
                (Some("run-1"), Some("subject-1"))
            );
            assert_eq!(message.metadata()["form"], "short");
        }
        stop.notify_one();
    };
    let policy = Policies::parse("mail", "")
        .unwrap()
        .service("mail")
        .unwrap();
    let relay = Relay::new(&database, "receipts");
    tokio::join!(relay.run(&policy, deliver, stop.notified()), check);
    assert!(outbox.list(Some("receipts"), 10).await.unwrap().is_empty());
}

fn withdrawals(records: &[Record]) -> Vec<&Entry> {
    let entries = records.iter().map(|record| &record.entry);
    Vec::from_iter(entries.filter(|entry| entry.event == "consent-revoked"))
}

async fn the_ledger_verifies_and_grows(fixture: Fixture) {
    let heads = fixture
        .sql("SELECT seq || ':' || hash FROM ballast_ledger ORDER BY seq DESC")
        .await;
    let ledger = LedgerStore::new(&fixture.open().await);
    let head = ledger.verify(None).await.unwrap().unwrap();
    assert_eq!(head.to_string(), heads[0]);

    let records = ledger.page(0).await.unwrap();
    let events: Vec<_> = records.iter().map(|record| &*record.entry.event).collect();
    let in_every_release = "attempt succeeded attempt succeeded consent-granted consent-revoked \
         consent-granted consent-granted consent-revoked publish publish publish approve rollback \
         resolve-applied approve escalate escalate escalate";
    assert!(events.join(" ").contains(in_every_release), "{events:?}");
    let withdrawn = withdrawals(&records)[0];
    let digests = ledger.digests_of("subject-1").await.unwrap();
    assert!(digests.contains(&withdrawn.subject.unwrap()));
    assert_eq!(withdrawn.purpose.as_deref(), Some("ads"));

    ledger.append(Entry::new("upgraded")).await.unwrap();
    let longer = ledger.verify(Some(&head)).await.unwrap().unwrap();
    assert_eq!(longer.entries(), head.entries() + 1);
}

async fn a_pruned_ledger_verifies_from_its_marker(fixture: Fixture) {
    let heads = fixture
        .sql("SELECT seq || ':' || hash FROM ballast_ledger ORDER BY seq DESC")
        .await;
    let rows = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../fixtures/0.2.0/pruned-ledger.sql"
    );
    fixture.sql(&std::fs::read_to_string(rows).unwrap()).await;

    let ledger = LedgerStore::new(&fixture.open().await);
    let pruned = ledger.pruned().await.unwrap().unwrap();
    assert_eq!(pruned.entries() as usize, heads.len());
    let head = ledger.verify(Some(&pruned)).await.unwrap().unwrap();
    let records = ledger.page(0).await.unwrap();
    let events: Vec<_> = records.iter().map(|record| &*record.entry.event).collect();
    assert_eq!(events, ["consent-granted", "ledger-pruned"]);

    ledger.append(Entry::new("upgraded")).await.unwrap();
    let longer = ledger.verify(Some(&head)).await.unwrap().unwrap();
    assert_eq!(longer.entries(), head.entries() + 1);
}

/// It refuses any other version of its tables, and shares them during a rolling upgrade.
async fn pruning_leaves_tables_that_the_first_release_can_still_open(fixture: Fixture) {
    let fixture = fixture.aged(MINUTE).await;
    let versions = "SELECT component || version FROM ballast_schema";
    let released = fixture.sql(versions).await;
    let database = fixture.open().await;
    let ledger = LedgerStore::new(&database);
    // The ledger's times cannot be moved, so on an early clock its entries are not yet old.
    ledger.prune(Duration::ZERO, None).await.unwrap().unwrap();
    ledger.verify(None).await.unwrap().unwrap();
    assert!(
        Outbox::new(&database)
            .prune_undelivered(None, Duration::ZERO)
            .await
            .unwrap()
            > 0
    );
    let now = fixture.sql(versions).await;
    assert!(
        released.iter().all(|version| now.contains(version)),
        "{now:?}"
    );
}

async fn a_withdrawal_finds_the_old_records(fixture: Fixture) {
    let fixture = fixture.aged(MINUTE).await;
    fixture
        .sql("UPDATE ballast_keys SET subject = 'subject-1' WHERE name = 'json'")
        .await;
    let database = fixture.open().await;
    let ledger = LedgerStore::new(&database);
    let purged = ConsentStore::new(&database)
        .withdraw("subject-1", None)
        .await
        .unwrap();
    assert_eq!(purged.messages, 3);
    assert_eq!(
        invoice_again(&database).await.unwrap_err().kind(),
        ErrorKind::ResultGone
    );

    let (records, digests) = (
        ledger.page(0).await.unwrap(),
        ledger.digests_of("subject-1").await.unwrap(),
    );
    let entries = withdrawals(&records);
    let found = [entries[2], entries[0]].map(|entry| entry.subject.unwrap());
    assert_eq!(
        digests, found,
        "the new entry's digest is keyed, and the old one's is bare"
    );
    assert_ne!(found[0], Digest::of("subject-1"));
    ledger.verify(None).await.unwrap().unwrap();
}

/// It would send the key without its scope. `tests/upgrade.py` tries this with its real proxy.
async fn an_older_release_cannot_take_over_a_record_with_terms(fixture: Fixture) {
    let store = KeyStore::new(&fixture.open().await);
    for (name, ending) in [
        ("new unknown", Ending::Unknown),
        ("new released", Ending::Released),
    ] {
        let mut claim = Claim::new(Key::new("new", "north", name), Fingerprint::of([""]));
        (claim.rerun, claim.terms) = (true, Some("terms".into()));
        store.claim(&claim).await.unwrap();
        store.settle(&claim, ending).await.unwrap();
    }
    let take_over = "UPDATE ballast_keys SET token = 7, state = 'running', claimed_at = claimed_at + 1, expires_at = NULL
                     WHERE service = 'new' RETURNING name";
    assert_eq!(fixture.sql(take_over).await, ["new released"]);
    let mut reused = Filter::default();
    reused.name = Some("new released".into());
    assert_eq!(store.list(&reused).await.unwrap()[0].terms, None);
}

async fn newer_tables_are_refused_by_name(fixture: Fixture) {
    let groups = fixture
        .sql("SELECT component FROM ballast_schema ORDER BY 1")
        .await;
    assert_eq!(groups, ["consent", "keys", "ledger", "outbox", "runs"]);
    for group in groups {
        let only_this = format!("CASE component WHEN '{group}' THEN 999 ELSE 1 END");
        fixture
            .sql(&format!("UPDATE ballast_schema SET version = {only_this}"))
            .await;
        let error = Database::open(&fixture.location()).await.unwrap_err();
        assert_eq!(error.kind(), tower_ballast_store::ErrorKind::NewerFormat);
        let wanted = format!("`{group}` tables are at version 999");
        assert!(error.to_string().contains(&wanted), "{error}");
    }
}

#[tokio::test]
async fn a_newer_result_is_refused_and_its_work_does_not_run_again() {
    let fixture = Fixture::sqlite().aged(MINUTE).await;
    // Each result's key is named after its format.
    let newer = "CAST(name || '/999' || char(10) || '{}' AS BLOB)";
    fixture
        .sql(&format!(
            "UPDATE ballast_keys SET result = {newer} WHERE state = 'done'"
        ))
        .await;
    let database = fixture.open().await;

    let error = invoice_again(&database).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ResultGone);
    assert!(
        format!("{error:#}").contains("a newer release"),
        "{error:#}"
    );
    let refusal: Value = serde_json::from_slice(&body(order_again(&database).await).await).unwrap();
    assert_eq!(refusal["code"], error.failure().code());
}

/// Upstreams have stored these keys, so they are a format too.
#[test]
fn a_derived_key_never_changes() {
    assert_eq!(
        Key::new("orders", "north", "http").derive("charge"),
        "7552bc58472fdb324e3eec4a36c73dc1a4027360baea8285f3ebd6cab03c961e"
    );
}
