use std::fs;

use serde_json::{Value, json};

use crate::support::{ballast, command, finish, folder, repository};

#[test]
fn the_shipped_policies_pass_without_a_warning() {
    for policies in [
        "config",
        "examples/cluster/cluster.toml",
        "examples/etl/config",
        "examples/payments/config",
        "examples/tutorial/config",
    ] {
        let run = ballast(repository(), &["check", "--strict", policies]);
        assert_eq!(run.code, 0, "{}", run.stdout);
    }
}

#[test]
fn the_committed_schema_is_current() {
    let committed = fs::read_to_string(repository().join("config/policy.schema.json")).unwrap();
    assert!(
        committed.replace("\r\n", "\n") == ballast(repository(), &["schema"]).stdout,
        "run: cargo run -q -p tower-ballast-cli -- schema > config/policy.schema.json"
    );
}

#[test]
fn the_schema_takes_the_shipped_policies_and_refuses_mistakes() {
    let schema = jsonschema::validator_for(&ballast(repository(), &["schema"]).json()).unwrap();
    let files = ballast(repository(), &["check", "--json", "config"]).json()["files"].clone();
    let files = files.as_array().unwrap().iter().filter_map(Value::as_str);
    let policies: Vec<_> = files
        .filter(|file| file.ends_with(".toml") && file.matches('.').count() == 1)
        .collect();
    assert!(policies.len() > 6);
    for file in policies {
        let policy: Value =
            toml::from_str(&fs::read_to_string(repository().join(file)).unwrap()).unwrap();
        schema
            .validate(&policy)
            .unwrap_or_else(|error| panic!("{file}: {error}"));
    }
    for mistake in [
        "max_attempts = 3",
        "timeout.attempt = '5'",
        "operations.x.retry.max_attempts = 0",
    ] {
        assert!(
            !schema.is_valid(&toml::from_str(mistake).unwrap()),
            "{mistake}"
        );
    }
}

#[test]
fn the_manual_names_every_key() {
    let manual = fs::read_to_string(repository().join("docs/reference/policies.md")).unwrap();
    let folder = folder(&[(
        "a.toml",
        "[warmup]\n[hedge]\n[inject]\n[endpoints]\ndns = 'http://a'\n[governance]\n[idempotency]\nscope = 'none'",
    )]);
    let explained = ballast(&folder, &["explain", "--json", "a.toml"]).json();
    for key in explained["settings"]
        .as_object()
        .unwrap()
        .keys()
        .filter(|key| !key.ends_with(".enabled"))
    {
        assert!(
            manual.contains(&format!("`{key}`")),
            "docs/reference/policies.md lacks `{key}`"
        );
    }
}

#[test]
fn a_finding_exits_1_and_a_wrong_call_2() {
    let folder = folder(&[
        ("bad.toml", "[retry]\nmax_atempts = 3"),
        ("odd.toml", "retry.base_delay = '1m'"),
    ]);
    for (args, code) in [
        (&["check", "bad.toml"][..], 1),
        (&["check", "odd.toml"], 0),
        (&["check", "--strict", "odd.toml"], 1),
        (&["explain", "bad.toml"], 1),
        (&["check"], 2),
        (&["check", "missing.toml"], 2),
        (&["explain", "."], 2),
    ] {
        assert_eq!(ballast(&folder, args).code, code, "{args:?}");
    }
    let report = ballast(&folder, &["check", "--json", "bad.toml"]).json();
    let problem = &report["problems"][0];
    assert_eq!(
        json!([report["ok"], problem["file"], problem["line"]]),
        json!([false, "bad.toml", 2])
    );
    assert!(
        ballast(&folder, &["explain", "bad.toml"])
            .stderr
            .contains("did you mean `max_attempts`?")
    );
}

#[test]
fn checking_nothing_is_not_a_pass() {
    let folder = folder(&[("policy.schema.json", "{\"type\": 1}"), ("notes.md", "x")]);
    assert_eq!(ballast(&folder, &["check", "."]).code, 1);
    assert_eq!(ballast(&folder, &["check", "notes.md"]).code, 1);
    fs::write(folder.path().join("a.toml"), "").unwrap();
    let report = ballast(
        &folder,
        &[
            "check",
            "--json",
            "a.toml",
            "notes.md",
            "policy.schema.json",
        ],
    )
    .json();
    assert_eq!(
        report,
        json!({"ok": true, "files": ["a.toml"], "problems": []})
    );
}

#[test]
fn explain_gives_each_value_and_its_source() {
    let folder = folder(&[
        ("defaults.toml", "retry.max_attempts = 3"),
        ("my-api.toml", "preset = 'http-api'"),
    ]);
    let variable = "BALLAST_MY_API__TIMEOUT__TOTAL";
    let run = finish(
        command(folder.path())
            .args(["explain", "--json", "my-api.toml"])
            .env(variable, "1.5 m"),
    );
    let settings = &run.json()["settings"];
    assert_eq!(
        settings["retry.max_attempts"],
        json!({"value": 3, "source": "defaults.toml:1"})
    );
    assert_eq!(
        settings["retry.base_delay"],
        json!({"value": 500, "source": "built-in"})
    );
    assert_eq!(
        settings["timeout.attempt"],
        json!({"value": 5000, "source": "preset http-api"})
    );
    assert_eq!(
        settings["timeout.total"],
        json!({"value": 90000, "source": format!("environment {variable}")})
    );
}

#[test]
fn an_upstream_with_a_password_is_refused_and_never_printed() {
    let here = folder(&[(
        "api.toml",
        "proxy.upstream = 'http://me:hunter2@127.0.0.1:1'",
    )]);
    for verb in ["explain", "check"] {
        let run = ballast(&here, &[verb, "api.toml"]);
        let said = run.stdout + &run.stderr;
        assert_ne!(run.code, 0, "{said}");
        assert!(
            said.contains("no user, password") && !said.contains("hunter2"),
            "{said}"
        );
    }
}

#[test]
fn a_tls_file_that_is_missing_or_unusable_is_a_warning() {
    for (key, why) in [
        ("ca_file = 'absent.pem'", "cannot read"),
        ("client_cert = 'absent.pem'", "cannot read"),
        ("tls_cert = 'empty.pem'", "empty.pem"),
    ] {
        let policy = format!("[proxy]\n{key}");
        let here = folder(&[("api.toml", &policy), ("empty.pem", "")]);
        let run = ballast(&here, &["check", "api.toml"]);
        assert!(run.code == 0 && run.stdout.contains(why), "{}", run.stdout);
        assert_eq!(ballast(&here, &["check", "--strict", "api.toml"]).code, 1);
    }
}
