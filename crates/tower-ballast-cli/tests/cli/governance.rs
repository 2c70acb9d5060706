//! `ballast consent`, `ballast audit`, and governance in `check` and the proxy.

use std::process::Stdio;
use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};
use tower_ballast::governance::Digest;

use crate::proxy::rig::{Proxy, QUICK, Upstream, full, reply, send, summary, text};
use crate::support::{ballast, command, folder};

fn events(entries: &Value) -> Vec<&str> {
    entries
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| entry["event"].as_str().unwrap())
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn consent_revoked_by_another_process_stops_the_proxys_retry_and_the_ledger_shows_it() {
    let home = Arc::new(OnceLock::<std::path::PathBuf>::new());
    let revoke_in = home.clone();
    let upstream = Upstream::start(move |request, _| {
        assert!(!request.headers().contains_key("ballast-subject"));
        assert_eq!(
            ballast(revoke_in.get().unwrap(), &["consent", "revoke", "ann"]).code,
            0
        );
        async { reply(503, "") }
    })
    .await;
    let proxy = Proxy::start(
        &format!("{QUICK}governance = {{ require = ['consent'], timeout = '60s' }}"),
        &upstream.url,
        &[],
    )
    .await;
    home.set(proxy.folder.path().to_owned()).unwrap();
    let ask = || {
        send(
            proxy
                .request("GET", "/")
                .header("ballast-subject", "ann")
                .header("ballast-run-id", "r1"),
            full(""),
        )
    };

    assert_eq!(summary(&proxy.call("GET", "/").await), "403 0 not-applied");
    assert_eq!(ballast(&proxy.folder, &["consent", "grant", "ann"]).code, 0);
    assert_eq!(summary(&ask().await), "403 1 unknown");
    assert_eq!(upstream.requests(), 1);

    let export = |filter: &[&str]| {
        ballast(
            &proxy.folder,
            &[&["audit", "export", "--json"], filter].concat(),
        )
        .json()
    };
    assert_eq!(
        events(&export(&["--subject", "ann"])),
        ["consent-granted", "consent-revoked", "denied"]
    );
    let denial = &export(&["--run", "r1"])[0];
    assert_eq!(
        (&denial["code"], &denial["attempt"]),
        (&json!("NoConsent"), &json!(2))
    );
    assert_eq!(export(&["--after", "4"]), json!([]));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_proxy_forwards_only_the_masked_body_and_strips_the_declaration() {
    let upstream = Upstream::start(|request, _| async {
        assert!(
            !request
                .headers()
                .keys()
                .any(|name| name.as_str().starts_with("ballast-"))
        );
        reply(200, text(request.into_body()).await)
    })
    .await;
    let policy = format!(
        "{QUICK}governance = {{ audit = 'none', require = ['masked'], restricted = ['sealed'] }}"
    );
    let proxy = Proxy::start(&policy, &upstream.url, &[]).await;
    let put = |digest: &str, dataset, body| {
        send(
            proxy
                .request("PUT", "/")
                .header("ballast-masked", digest)
                .header("ballast-dataset", dataset),
            full(body),
        )
    };
    let digest = Digest::of("x***").to_string();

    assert_eq!(
        text(
            put(&digest.to_uppercase(), "open", "x***")
                .await
                .into_body()
        )
        .await,
        "x***"
    );
    assert_eq!(put(&digest, "open", "xray").await.status(), 403);
    assert_eq!(put(&digest, "sealed", "x***").await.status(), 403);
    assert_eq!(put(&digest, "open, sealed", "x***").await.status(), 400);
    assert_eq!(put("abc", "open", "x***").await.status(), 400);
    assert_eq!(upstream.requests(), 1);
}

#[test]
fn many_processes_append_to_one_chain_and_an_earlier_head_shows_a_cut_tail() {
    let folder = folder(&[]);
    let grant = |n| {
        command(folder.path())
            .args(["consent", "grant", &format!("s{n}")])
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    for mut child in (0..8).map(grant).collect::<Vec<_>>() {
        assert!(child.wait().unwrap().success());
    }
    let verified = ballast(&folder, &["audit", "verify", "--json"]).json();
    assert_eq!(
        (&verified["ok"], &verified["entries"]),
        (&json!(true), &json!(8))
    );

    // Restoring a backup is the everyday way to lose a tail.
    let store = folder.path().join(".ballast");
    let files = store.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let backup: Vec<_> = files
        .map(|path| (std::fs::read(&path).unwrap(), path))
        .collect();
    ballast(&folder, &["consent", "revoke", "s0"]);
    let head = ballast(&folder, &["audit", "verify", "--json"]).json()["head"].take();
    let verify = || {
        ballast(
            &folder,
            &["audit", "verify", "--head", head.as_str().unwrap()],
        )
    };
    assert_eq!(verify().code, 0);
    store
        .read_dir()
        .unwrap()
        .for_each(|entry| std::fs::remove_file(entry.unwrap().path()).unwrap());
    backup
        .iter()
        .for_each(|(bytes, path)| std::fs::write(path, bytes).unwrap());

    let cut = verify();
    assert!(
        cut.code == 1 && cut.stdout.contains("entry 9 and all that followed"),
        "{}",
        cut.stdout
    );
}

#[test]
fn an_exported_entry_hashes_to_its_own_hash() {
    let folder = folder(&[]);
    ballast(
        &folder,
        &[
            "consent",
            "grant",
            "ann",
            "--purpose",
            "é\"<x>",
            "--expires-in",
            "90d",
        ],
    );
    let mut entry = ballast(&folder, &["audit", "export", "--json"]).json()[0].take();
    let hash = entry.as_object_mut().unwrap().remove("hash").unwrap();
    entry.sort_all_objects();
    assert_eq!(hash, Digest::of(entry.to_string()).to_string());
}

#[test]
fn wrong_calls_exit_with_2_and_create_no_store() {
    let folder = folder(&[]);
    for call in ["consent revoke ann", "audit export", "audit verify"] {
        assert_eq!(
            ballast(&folder, &call.split(' ').collect::<Vec<_>>()).code,
            2,
            "{call}"
        );
    }
    assert!(!folder.path().join(".ballast").exists());
    for call in [
        &["consent", "grant", ""][..],
        &["consent", "revoke", "ann\r"],
        &["audit", "verify", "--head", "abc"],
    ] {
        assert_eq!(ballast(&folder, call).code, 2, "{call:?}");
    }
    assert!(
        ballast(&folder, &["consent", "revoke", "Ann"])
            .stderr
            .contains("no consent on record")
    );
}

#[test]
fn check_reports_a_bad_rules_file() {
    let rules = "permit (principal, action, resource);\nforbid (principal, action, resource) when { context.porpose == \"ads\" };";
    let folder = folder(&[
        ("api.toml", "governance.rules = 'rules.cedar'"),
        ("rules.cedar", rules),
    ]);
    let run = ballast(&folder, &["check", "api.toml"]);
    assert!(
        run.code == 1 && run.stdout.contains("rules.cedar:2: error"),
        "{}",
        run.stdout
    );

    std::fs::write(
        folder.path().join("rules.cedar"),
        rules.replace("porpose", "purpose"),
    )
    .unwrap();
    assert_eq!(ballast(&folder, &["check", "api.toml"]).code, 0);
}

#[test]
fn a_pruned_ledger_verifies_and_each_command_leaves_one_file() {
    let folder = folder(&[]);
    let audit = |args: &[&str]| ballast(&folder, &[&["audit", "--json"], args].concat());
    let grant = |subject| {
        assert_eq!(ballast(&folder, &["consent", "grant", subject]).code, 0);
        audit(&["verify"]).json()["head"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let (first, second) = (grant("ann"), grant("bob"));
    let pruned = audit(&["prune", "--older-than", "0s", "--head", &first]).json();
    assert_eq!(
        [
            &pruned["pruned"],
            &pruned["pruned_through"],
            &pruned["entries"]
        ],
        [2, 2, 3]
    );
    assert_eq!(events(&audit(&["export"]).json()), ["ledger-pruned"]);
    assert_eq!(audit(&["verify", "--head", &second]).code, 0);
    let stale = audit(&["verify", "--head", &first]);
    assert_eq!(
        (stale.code, &stale.json()["damage"]["fault"]),
        (1, &json!("pruned"))
    );
    assert_eq!(
        folder.path().join(".ballast").read_dir().unwrap().count(),
        1
    );
}
