//! Idempotency through the proxy, and `ballast keys`.

use std::sync::Arc;

use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::{Notify, mpsc};

use super::rig::{Proxy, QUICK, Upstream, full, raw_upstream, reply, send, summary, text};
use crate::support::{ballast, folder};

fn policy() -> String {
    format!("{QUICK}[idempotency]\nscope = 'header:x-tenant'")
}

/// The summary, and the body.
async fn pay(proxy: &Proxy, tenant: &str, key: &str) -> (String, String) {
    let request = proxy
        .request("POST", "/pay")
        .header("x-tenant", tenant)
        .header("idempotency-key", key);
    let response = send(request, full("950")).await;
    (summary(&response), text(response.into_body()).await)
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unknown_key_blocks_until_it_is_resolved() {
    let upstream = Upstream::start(async |request, number| {
        assert_eq!(text(request.into_body()).await, "950");
        reply(if number <= 4 { 500 } else { 200 }, "charged")
    })
    .await;
    let proxy = Proxy::start(&policy(), &upstream.url, &[]).await;
    let keys = |args: &[&str]| ballast(&proxy.folder, &[&["keys"], args].concat());
    for (tenant, key) in [("a", "lost"), ("b", "lost"), ("a", "paid"), ("a", "found")] {
        assert_eq!(pay(&proxy, tenant, key).await.0, "500 1 unknown");
        assert_eq!(pay(&proxy, tenant, key).await.0, "409 0 unknown");
    }
    let listed = keys(&["list", "--state", "unknown", "--json"]).json();
    assert_eq!(
        (listed.as_array().unwrap().len(), &listed[0]["service"]),
        (4, &"api".into())
    );
    assert!(keys(&["list", "--limit", "1"]).stderr.contains("--limit"));

    assert_eq!(keys(&["resolve", "lost"]).code, 2, "a verdict is needed");
    assert_eq!(
        keys(&["resolve", "lost", "--not-applied"]).code,
        2,
        "two tenants have this key"
    );
    assert_eq!(keys(&["resolve", "typo", "--not-applied"]).code, 1);
    std::fs::write(proxy.folder.path().join("body"), "by hand").unwrap();
    for verdict in [
        &["lost", "--scope", "a", "--not-applied"][..],
        &["paid", "--applied"],
        &["found", "--applied", "--status", "201", "--body", "body"],
    ] {
        let run = keys(&[&["resolve"], verdict].concat());
        assert_eq!(run.code, 0, "{}", run.stderr);
    }
    assert_eq!(
        keys(&["resolve", "paid", "--not-applied"]).code,
        1,
        "it is no longer unknown"
    );

    assert_eq!(
        pay(&proxy, "a", "lost").await,
        ("200 1 -".into(), "charged".into())
    );
    assert_eq!(
        pay(&proxy, "a", "lost").await,
        ("200 0 -".into(), "charged".into())
    );
    assert_eq!(pay(&proxy, "b", "lost").await.0, "409 0 unknown");
    assert!(pay(&proxy, "a", "paid").await.1.contains("ResultNotStored"));
    assert_eq!(
        pay(&proxy, "a", "found").await,
        ("201 0 -".into(), "by hand".into())
    );
    assert_eq!(upstream.requests(), 5);
    assert_eq!(keys(&["sweep", "--json"]).code, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_waits_for_keyed_work_whose_caller_hung_up() {
    let ((arrived, mut arrivals), go) = (mpsc::unbounded_channel(), Arc::new(Notify::new()));
    let held = go.clone();
    let upstream = Upstream::start(move |_, _| {
        arrived.send(()).unwrap();
        let held = held.clone();
        async move {
            held.notified().await;
            reply(201, "charged")
        }
    })
    .await;
    let state = folder(&[]);
    let store = state.path().join("state.db");
    let store = ["--store", store.to_str().unwrap()];

    let mut proxy = Proxy::start(&policy(), &upstream.url, &store).await;
    tokio::select! {
        reply = pay(&proxy, "a", "k") => panic!("{reply:?}"),
        _ = arrivals.recv() => {}
    }
    kill_process(Pid::from_child(&proxy.child), Signal::TERM).unwrap();
    proxy.logged("draining").await;
    go.notify_one();
    assert!(proxy.child.wait().unwrap().success());

    let proxy = Proxy::start(&policy(), &upstream.url, &store).await;
    assert_eq!(
        pay(&proxy, "a", "k").await,
        ("201 0 -".into(), "charged".into())
    );
    assert_eq!(upstream.requests(), 1);
}

#[test]
fn a_password_in_the_stores_url_is_never_printed() {
    let run = ballast(
        folder(&[]),
        &[
            "keys",
            "list",
            "--store",
            "postgres://me:12/hunter2@127.0.0.1/x",
        ],
    );
    assert!(
        run.code == 2 && !run.stderr.contains("hunter2"),
        "{}",
        run.stderr
    );
}

#[test]
fn a_scope_that_no_request_can_give_is_refused_at_the_start() {
    refuses_its_scope("idempotency.scope = 'code'");
    refuses_its_scope("idempotency.scope = 'header:Ballast-Subject'");
    refuses_its_scope("[operations.pay]\nmatch.method = 'POST'\nidempotency.scope = 'code'");
}

fn refuses_its_scope(policy: &str) {
    let folder = folder(&[("api.toml", policy)]);
    // The missing file ends a proxy that gets past the scope.
    let run = ballast(
        &folder,
        &[
            "proxy",
            "api.toml",
            "--listen",
            "127.0.0.1:0",
            "--upstream",
            "https://127.0.0.1:1",
            "--ca-file",
            "missing.pem",
        ],
    );
    assert!(
        run.code == 1 && run.stderr.contains("idempotency.scope"),
        "{}",
        run.stderr
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replayed_rejection_states_its_effect_as_the_first_did() {
    let upstream = Upstream::start(async |_, _| reply(402, "declined")).await;
    let proxy = Proxy::start(&policy(), &upstream.url, &[]).await;
    for summary in ["402 1 unknown", "402 0 unknown"] {
        assert_eq!(pay(&proxy, "a", "k").await.0, summary);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_forgotten_key_runs_again_and_each_change_by_hand_is_audited() {
    let upstream =
        Upstream::start(async |_, number| reply(if number == 1 { 500 } else { 201 }, "")).await;
    let proxy = Proxy::start(&policy(), &upstream.url, &[]).await;
    let run = |line: &str| ballast(&proxy.folder, &Vec::from_iter(line.split(' ')));
    assert_eq!(pay(&proxy, "ann@example.com", "k").await.0, "500 1 unknown");
    let listed = run("keys list --json").json();
    assert!(
        upstream
            .url
            .ends_with(listed[0]["sent_to"].as_str().unwrap())
    );
    assert_eq!(
        run("keys resolve k --applied --by bo --reason seen").code,
        0
    );
    assert_eq!(run("keys forget k --by cy --reason mistaken").code, 0);
    assert_eq!(run("keys forget k").code, 1);
    assert_eq!(pay(&proxy, "ann@example.com", "k").await.0, "201 1 -");

    let entries = run("audit export --subject ann@example.com --json").json();
    let said = |at: usize| ["event", "actor", "detail"].map(|field| entries[at][field].clone());
    assert_eq!(said(0), ["key-resolved", "bo", "key k: seen"]);
    assert_eq!(said(1), ["key-forgotten", "cy", "key k: mistaken"]);
    let bare = tower_ballast::governance::Digest::of("ann@example.com").to_string();
    assert!(!entries.to_string().contains("ann@") && entries[0]["subject"] != bare);
}

#[test]
fn the_proxy_creates_no_store_that_nobody_named() {
    let folder = folder(&[("api.toml", &policy())]);
    // The summary's missing folder ends a proxy that gets past the store.
    let line =
        "proxy api.toml --listen 127.0.0.1:0 --upstream http://127.0.0.1:1 --summary no/such";
    let start = || ballast(&folder, &Vec::from_iter(line.split(' '))).stderr;
    assert!(start().contains("--store"), "{}", start());
    assert!(!folder.path().join(".ballast").exists());
    assert_eq!(ballast(&folder, &["consent", "grant", "ann"]).code, 0);
    assert!(start().contains("no/such"), "{}", start());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unknown_key_is_listed_with_its_path_endpoint_cause_and_run() {
    let upstream = Upstream::always(500).await;
    let proxy = Proxy::start(&policy(), &upstream.url, &[]).await;
    for (key, header) in [("plain", "x-other"), ("personal", "ballast-subject")] {
        let request = proxy
            .request("POST", "/pay/7?token=secret")
            .header("x-tenant", "a");
        let request = request.header("idempotency-key", key).header(header, "ann");
        send(request.header("ballast-run-id", "nightly"), full("")).await;
    }
    let listed = ballast(&proxy.folder, &["keys", "list", "--json"]).json();
    let line = |key: &str| {
        listed
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["key"] == key)
            .unwrap()
    };
    let shown =
        ["path", "sent_to", "cause", "run_id"].map(|name| line("plain")[name].as_str().unwrap());
    let node = upstream.url.strip_prefix("http://").unwrap();
    assert_eq!(shown, ["POST /pay/7", node, "HTTP_500", "nightly"]);
    assert!(
        line("personal")["path"].is_null(),
        "a path may name the subject"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_longer_than_a_page_has_each_key_once() {
    use tower_ballast::idempotency::{Claim, Fingerprint, Key, Store};
    use tower_ballast_store::{Database, KeyStore};

    const KEYS: usize = 20_003;
    let files = crate::support::folder(&[]);
    let path = files.path().join("state.db");
    let store = KeyStore::new(&Database::open(path.to_str().unwrap()).await.unwrap());
    let mut claims = tokio::task::JoinSet::new();
    for number in 0..KEYS {
        let claim = Claim::new(
            Key::new("api", "", number.to_string()),
            Fingerprint::of([""]),
        );
        let store = store.clone();
        claims.spawn(async move { store.claim(&claim).await.unwrap() });
        if claims.len() > 500 {
            claims.join_next().await.unwrap().unwrap();
        }
    }
    claims.join_all().await;

    for (option, count) in [
        ("--all", KEYS),
        ("--limit=20001", 20_001),
        ("--state=done", 0),
    ] {
        let run = ballast(
            &files,
            &["keys", "list", "--store=state.db", "--json", option],
        );
        let listed = run.json();
        let keys = Vec::from_iter(
            listed
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["key"].as_str()),
        );
        let distinct = std::collections::HashSet::<_>::from_iter(&keys).len();
        assert_eq!((keys.len(), distinct), (count, count), "{option}");
        assert_eq!(run.stderr.contains("--all"), count == 20_001, "{option}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_more_of_a_request_goes_over_http2_once_its_lease_has_lapsed() {
    let (arrivals, mut arrived) = mpsc::unbounded_channel();
    let upstream = raw_upstream(move |stream, _| {
        let arrivals = arrivals.clone();
        async move {
            let mut connection = h2::server::handshake(stream).await.unwrap();
            while let Some(Ok(exchange)) = connection.accept().await {
                arrivals.send(exchange).unwrap();
            }
        }
    })
    .await;
    let policy = format!("{QUICK}idempotency = {{ scope = 'none', lease = '2s' }}");
    let proxy = Proxy::start(&policy, &upstream, &["--http2"]).await;
    // More than the first window, so the rest waits until the upstream reads.
    const SIZE: usize = 100_000;
    let request = proxy.request("POST", "/pay").header("idempotency-key", "k");
    let _caller = tokio::spawn(send(request, full(vec![0; SIZE])));
    let (request, _respond) = arrived.recv().await.unwrap();
    proxy.signal(Signal::STOP);
    tokio::time::sleep(std::time::Duration::from_millis(2_200)).await;
    proxy.signal(Signal::CONT);

    let (mut body, mut received) = (request.into_body(), 0);
    while let Some(Ok(data)) = body.data().await {
        received += data.len();
        let _ = body.flow_control().release_capacity(data.len());
    }
    assert!(received < SIZE);
}
