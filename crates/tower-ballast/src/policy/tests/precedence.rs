use std::fs;
use std::time::Duration;

use serde_json::json;

use super::{folder, load, parse, parse_in};
use crate::breaker::KeyPart;
use crate::policy::settings::RepeatSetting;
use crate::policy::{Environment, PolicySet, presets};

#[test]
fn an_empty_file_has_the_built_in_values() {
    let settings = parse("").base;
    assert_eq!(
        (settings.retry.max_attempts, settings.retry.base_delay),
        (5, Duration::from_millis(500))
    );
    assert_eq!(settings.timeout.headers, ["x-request-timeout-ms"]);
    assert_eq!(settings.breaker.key, [KeyPart::Node]);
    assert_eq!(settings.breaker.slow_after, Duration::from_secs(5));
    assert_eq!(settings.http.replay_limit, 16 << 20);
    assert!(
        settings.warmup.is_none()
            && settings.idempotency.is_none()
            && settings.governance.is_none()
    );
}

#[test]
fn each_preset_has_its_documented_values() {
    let seconds: Vec<_> = presets::NAMES
        .iter()
        .map(|name| parse(&format!("preset = '{name}'")).base)
        .map(|s| {
            [
                s.timeout.attempt,
                s.timeout.total,
                s.breaker.recovery_timeout,
            ]
            .map(|time| time.as_secs())
        })
        .collect();
    let expected = [
        [5, 120, 60],
        [3, 120, 60],
        [60, 600, 300],
        [15, 120, 300],
        [10, 120, 60],
        [90, 600, 60],
    ];
    assert_eq!(seconds, expected);
    let model = parse("preset = 'model'").base;
    assert_eq!(
        (model.repeat, model.warmup.unwrap().max),
        (RepeatSetting::Inference, Duration::from_secs(300))
    );
}

#[test]
fn a_timing_key_in_the_defaults_chooses_the_timed_breaker_under_a_preset_too() {
    use crate::policy::breakers::OnOpen;

    for (defaults, on_open) in [
        ("", OnOpen::Wait),
        ("breaker.recovery_timeout = '7s'", OnOpen::Refuse),
    ] {
        let files = [
            ("defaults.toml", defaults),
            ("api.toml", "preset = 'http-api'"),
        ];
        let set = load(&folder(&files)).unwrap();
        assert_eq!(set.get("api").unwrap().base.breaker.on_open, on_open);
    }
}

#[test]
fn each_source_wins_over_the_ones_before_it() {
    let key = "breaker.recovery_timeout";
    let winner = |service: &str, variables: &[(&str, &str)]| {
        let service = format!("{service}\n[operations.other]");
        let folder = folder(&[
            ("defaults.toml", &format!("{key} = '6ms'")),
            ("my-api.toml", &service),
        ]);
        let set =
            PolicySet::load_with(folder.path(), &variables.iter().copied().collect()).unwrap();
        let explained = json!(set.get("my-api").unwrap().explain());
        let row = &explained["operations"][0]["settings"][key];
        let source = row["source"]
            .as_str()
            .unwrap()
            .rsplit(['/', '\\'])
            .next()
            .unwrap();
        format!("{} from {source}", row["value"])
    };
    let preset = "preset = 'http-api'";
    let own = format!("{preset}\n{key} = '7ms'");
    let operation = format!("{own}\n[operations.x]\n{key} = '8ms'");
    let shared = ("BALLAST_CIRCUIT_RECOVERY_TIMEOUT", "9ms");
    let variable = ("BALLAST_MY_API__BREAKER__RECOVERY_TIMEOUT", "10ms");

    assert_eq!(winner("", &[]), "6 from defaults.toml:1");
    assert_eq!(winner(preset, &[]), "60000 from preset http-api");
    assert_eq!(winner(&own, &[]), "7 from my-api.toml:2");
    assert_eq!(winner(&operation, &[]), "8 from my-api.toml:4");
    assert_eq!(
        winner(&operation, &[shared]),
        format!("9 from environment {}", shared.0)
    );
    assert_eq!(
        winner(&operation, &[variable, shared]),
        format!("10 from environment {}", variable.0)
    );
}

#[test]
fn a_list_replaces_the_default_list_while_a_table_merges() {
    let defaults = "[retry]\nalso_retry = ['A', 'B']\nnever_retry = ['C']\nbudget.burst = 7";
    let service =
        "[retry]\nalso_retry = ['D']\nbudget.ratio = 0.5\n[operations.x]\nretry.also_retry = []";
    let set = load(&folder(&[("defaults.toml", defaults), ("a.toml", service)])).unwrap();
    let policy = set.get("a").unwrap();
    let retry = &policy.base.retry;
    assert_eq!(
        (retry.also_retry.join(","), retry.never_retry.join(",")),
        ("D".into(), "C".into())
    );
    assert_eq!((retry.budget.burst, retry.budget.ratio), (7, 0.5));
    assert!(policy.operations[0].settings.retry.also_retry.is_empty());
}

#[test]
fn lists_of_rules_add_up_and_only_an_empty_one_lifts_them() {
    let defaults = "governance = { require = ['consent'], restricted = ['patients', 'sites -> a'] }
        retry.never_retry = ['A']";
    let service = "governance.restricted = ['maps -> a', 'maps -> b']
        [operations.adds]
        governance = { require = ['masked', 'consent'], restricted = ['maps -> b'] }
        retry.never_retry = ['B']
        [operations.lifts]
        governance = { require = [], restricted = [] }";
    let set = load(&folder(&[("defaults.toml", defaults), ("a.toml", service)])).unwrap();
    let policy = set.get("a").unwrap();
    let list = |at: usize, key| {
        let entry = policy.operations[at].values.entry(key);
        entry.unwrap().value.to_string()
    };
    assert_eq!(list(0, "governance.require"), "[masked, consent]");
    assert_eq!(
        list(0, "governance.restricted"),
        "[patients, sites -> a, maps -> b]"
    );
    assert_eq!(list(0, "retry.never_retry"), "[A, B]");
    assert_eq!(list(1, "governance.require"), "[]");
    assert_eq!(list(1, "governance.restricted"), "[]");
}

#[test]
fn a_file_that_is_cut_short_cannot_drop_its_part_of_a_list_of_rules() {
    let set = |defaults, service| {
        load(&folder(&[("defaults.toml", defaults), ("a.toml", service)])).unwrap()
    };
    let (shared, own) = ("retry.never_retry = ['A']", "retry.never_retry = ['B']");
    let whole = set(shared, own);
    for cut in [set("", own), set(shared, "")] {
        let error = cut.refuse_omitted_safeguards(&whole).unwrap_err();
        assert!(error.to_string().contains("retry.never_retry"), "{error}");
    }
    let lifted = set(shared, "retry.never_retry = []");
    assert!(lifted.refuse_omitted_safeguards(&whole).is_ok());
}

#[test]
fn variables_reach_every_kind_of_key() {
    let variables = [
        ("BALLAST_MY_API__PRESET", "model"),
        ("BALLAST_MY_API__RETRY__BUDGET__RATIO", "0.1"),
        ("BALLAST_MY_API__RETRY__ALSO_RETRY", "HTTP_425, S3_*"),
        ("BALLAST_MY_API__RETRY__NEVER_RETRY", "[\"HTTP_500\"]"),
        ("BALLAST_MY_API__RETRY__MAX_ATTEMPTS", ""),
        ("BALLAST_MY_API__WARMUP__ENABLED", "False"),
        ("BALLAST_CIRCUIT_RECOVERY_TIMEOUT", "45"),
        ("BALLAST_OTHER__TIMEOUT__ATTEMPT", "1s"),
        ("BALLAST_STORE", "state.db"),
    ];
    let settings = parse_in("", &variables).base;
    assert_eq!(settings.timeout.attempt, Duration::from_secs(90));
    assert_eq!(
        (settings.retry.budget.ratio, settings.retry.max_attempts),
        (0.1, 5)
    );
    assert_eq!(settings.retry.also_retry, ["HTTP_425", "S3_*"]);
    assert_eq!(settings.retry.never_retry, ["HTTP_500"]);
    assert_eq!(settings.breaker.recovery_timeout, Duration::from_secs(45));
    assert_eq!(settings.warmup, None);
}

#[test]
fn off_takes_back_what_a_preset_gave() {
    let settings =
        parse("preset = 'model'\ntimeout.idle = 'off'\nbreaker.failure_rate = 'off'").base;
    assert_eq!(
        (settings.timeout.idle, settings.breaker.failure_rate),
        (None, None)
    );
}

#[test]
fn only_a_services_own_file_or_variable_asks_for_a_breaker() {
    let files = [
        ("defaults.toml", "[breaker]\nwindow = 100"),
        ("a.toml", "preset = 'http-api'"),
    ];
    assert!(
        !load(&folder(&files))
            .unwrap()
            .get("a")
            .unwrap()
            .asks_for_breaker
    );
    assert!(!parse_in("", &[("BALLAST_CIRCUIT_HALF_OPEN_CALLS", "1")]).asks_for_breaker);
    assert!(!parse("breaker.enabled = false").asks_for_breaker);
    assert!(parse("[breaker]").asks_for_breaker);
    assert!(parse_in("", &[("BALLAST_MY_API__BREAKER__WINDOW", "9")]).asks_for_breaker);
    let policy = parse("[operations.x.breaker]");
    assert!(!policy.asks_for_breaker && policy.operations[0].asks_for_breaker);
}

#[test]
fn rules_add_up_and_are_found_beside_the_file_that_names_them() {
    let folder = folder(&[
        ("defaults.toml", "governance.rules = 'r.cedar'"),
        (
            "a.toml",
            "governance.rules = 'own, too.cedar'\noperations.free.governance.rules = []",
        ),
    ]);
    let policy = load(&folder).unwrap().get("a").unwrap().clone();
    let rules = policy
        .all_settings()
        .map(|it| it.governance.clone().unwrap().rules);
    let both = ["r.cedar", "own, too.cedar"].map(|name| folder.path().join(name));
    assert_eq!(Vec::from_iter(rules), [both.to_vec(), Vec::new()]);
}

#[test]
fn a_proxys_files_are_found_beside_the_file_that_names_them() {
    let folder = folder(&[(
        "a.toml",
        "[proxy]\nca_file = 'ca.pem'\ntls_cert = '/etc/tls.pem'",
    )]);
    let policies = load(&folder).unwrap();
    let proxy = policies.get("a").unwrap().settings().proxy.clone().unwrap();
    assert_eq!(proxy.ca_file, Some(folder.path().join("ca.pem")));
    assert_eq!(proxy.tls_cert, Some("/etc/tls.pem".into()));
}

#[test]
fn a_file_alone_means_what_it_means_in_its_folder() {
    let folder = folder(&[
        ("defaults.toml", "retry.max_attempts = 2"),
        ("a.toml", ""),
        ("b.toml", ""),
    ]);
    let alone =
        PolicySet::load_with(folder.path().join("a.toml"), &Environment::default()).unwrap();
    assert_eq!(
        alone.iter().collect::<Vec<_>>(),
        [load(&folder).unwrap().get("a").unwrap()]
    );
}

#[test]
fn other_files_in_the_folder_are_not_policies() {
    let others = [
        "x.job.toml",
        "policy.schema.json",
        "rules.cedar",
        ".#a.toml",
        "a.toml~",
        "a.toml.swp",
    ];
    let folder = folder(&others.map(|name| (name, "not a policy")));
    assert!(
        load(&folder)
            .unwrap_err()
            .to_string()
            .contains("holds no policy")
    );
    fs::write(folder.path().join("a.toml"), "").unwrap();
    assert_eq!(load(&folder).unwrap().iter().count(), 1);
}

#[test]
fn the_first_operation_in_the_file_that_matches_wins() {
    let policy = parse(
        "[operations.named]
         [operations.z]
         match = { method = ['put', 'POST'], path = '/a/*' }
         [operations.a]
         match.path = ['/a/**', '/b']",
    );
    let name = |method, path| {
        policy
            .operation_matching(method, path)
            .operation
            .map(|at| &*policy.operations[at].name)
    };
    assert_eq!(name("PUT", "/a/1"), Some("z"));
    assert_eq!(name("GET", "/a/1"), Some("a"));
    assert_eq!(name("PUT", "/a/1/2"), Some("a"));
    assert_eq!(name("PUT", "/b/1"), None);
}

#[test]
fn the_worst_case_adds_attempts_and_sleeps_up_to_the_total() {
    let worst = |toml| json!(parse(toml).explain())["worst_case"].clone();
    assert_eq!(
        worst("preset = 'http-api'")["time_ms"],
        5 * 5_000 + 500 + 1_000 + 2_000 + 4_000
    );
    assert_eq!(worst("retry.max_attempts = 1000")["time_ms"], 120_000);
    assert_eq!(worst("")["sustained_load"], 1.2);
    assert_eq!(worst("retry.enabled = false")["sustained_load"], 1.0);
    assert_eq!(worst("timeout.enabled = false")["time_ms"], json!(null));
}
