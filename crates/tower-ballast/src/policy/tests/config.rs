//! Policies that come from setters, or from a program's own configuration.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use super::{folder, load, parse};
use crate::breaker::KeyPart;
use crate::idempotency::Scope;
use crate::policy::settings::{Audit, BreakerKind, OnOpen, Requirement};
use crate::policy::{Config, Environment, Policy, PolicyError, PolicySet, Settings};
use crate::{Policies, Priority, Repeat};

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn resolve(config: Config) -> Result<Policy, PolicyError> {
    let set = PolicySet::new_with([("my-api", config)], &Environment::default())?;
    set.get("my-api").cloned()
}

fn assert_same(a: &Policy, b: &Policy) {
    assert_eq!(a.settings(), b.settings());
    let operations = |policy: &Policy| {
        let all = policy.operations.iter();
        Vec::from_iter(all.map(|it| (it.name.clone(), it.matcher.clone(), it.settings.clone())))
    };
    assert_eq!(operations(a), operations(b));
}

const EVERY_KIND: &str = r#"
preset = "model"
priority = "low"
repeat = "never"
retry = { max_attempts = 3, base_delay = "1500us", only_retry = ["HTTP_5*"], budget.ratio = 0.5 }
timeout = { idle = "off", total = "20m 1ms" }
breaker = { key = ["node", "stage"], failure_rate = 0.25 }
breakers.worker = { kind = "daemon", restart_delay = "3s" }
limit = { max_concurrency = 8, max_rate = 2.5, max_waiting = 7 }
endpoints.urls = ["http://a:1", "http://b:2"]
hedge.after = "2s"
http.replay_limit = "1KiB"
idempotency.scope = "header:x-tenant"
governance = { audit = "all", require = ["masked"], restricted = ["people -> a:1"] }

[[fallback]]
urls = ["http://c:3"]
headers = { x-plain = "text", authorization = { env = "TOKEN" } }

[[fallback]]
urls = ["http://d:4"]
forward_credentials = true

[operations.upload]
match = { method = "PUT", path = "/files/**" }
timeout.attempt = "5m"

[operations.download]
match = { method = "GET", path = "/files/**" }
"#;

#[test]
fn setters_text_and_serde_give_the_settings_that_a_file_gives() {
    let built = Config::new()
        .preset("model")
        .priority(Priority::Low)
        .repeat(Repeat::Never)
        .retry(|retry| retry.max_attempts(9).only_retry(["HTTP_5*"]))
        .retry(|retry| {
            retry
                .max_attempts(3)
                .base_delay(Duration::from_micros(1_500))
        })
        .retry(|retry| retry.budget(|budget| budget.ratio(0.5)))
        .timeout(|it| it.idle(None).total(Duration::from_millis(1_200_001)))
        .breaker(|it| it.key([KeyPart::Node, KeyPart::Stage]).failure_rate(0.25))
        .named_breaker("worker", |it| {
            it.kind(BreakerKind::Daemon).restart_delay(secs(3))
        })
        .limit(|limit| limit.max_concurrency(8).max_rate(2.5).max_waiting(7))
        .endpoints(|endpoints| endpoints.urls(["http://a:1", "http://b:2"]))
        .hedge(|hedge| hedge.after(secs(2)))
        .http(|http| http.replay_limit(1_024))
        .idempotency(|keys| keys.scope(Scope::Header("X-Tenant".into())))
        .governance(|rules| rules.audit(Audit::All).require([Requirement::Masked]))
        .governance(|rules| rules.restricted(["people -> a:1"]))
        .fallback(|group| {
            let group = group.urls(["http://c:3"]).header("x-plain", "text");
            group.header_from_env("authorization", "TOKEN")
        })
        .fallback(|group| group.urls(["http://d:4"]).forward_credentials(true))
        .operation("upload", |it| {
            it.match_method(["PUT"]).match_path(["/files/**"])
        })
        .operation("download", |it| {
            it.match_method(["GET"]).match_path(["/files/**"])
        })
        .operation("upload", |it| {
            it.timeout(|timeout| timeout.attempt(secs(300)))
        });
    let from_file = parse(EVERY_KIND);
    assert_same(&resolve(built).unwrap(), &from_file);
    assert_same(&resolve(EVERY_KIND.parse().unwrap()).unwrap(), &from_file);

    let embedded = resolve(toml::from_str(EVERY_KIND).unwrap()).unwrap();
    assert_eq!(embedded.settings().retry, from_file.settings().retry);
    assert_eq!(embedded.settings().breakers, from_file.settings().breakers);
    let upload = |policy: &Policy| {
        let (_, settings) = policy.operations().find(|(name, _)| *name == "upload")?;
        Some(settings.timeout.attempt)
    };
    assert_eq!(upload(&embedded), Some(secs(300)));
}

#[test]
fn the_default_settings_are_those_of_an_empty_file() {
    assert_eq!(&Settings::default(), parse("").settings());
}

#[test]
fn a_setter_states_its_key_even_with_the_built_in_value() {
    let config = Config::new()
        .preset("http-api")
        .timeout(|timeout| timeout.attempt(secs(10)))
        .breaker(|breaker| breaker.recovery_timeout(secs(300)));
    let policy = resolve(config).unwrap();
    assert_eq!(policy.settings().timeout.attempt, secs(10));
    assert_eq!(policy.settings().breaker.on_open, OnOpen::Refuse);
}

#[test]
fn bad_values_from_setters_come_all_at_once_with_their_service_and_key() {
    let orders = Config::new()
        .retry(|retry| retry.max_attempts(0).max_delay(Duration::MAX))
        .limit(|limit| limit.max_rate(f64::NAN));
    let stock = Config::new().timeout(|timeout| timeout.attempt(secs(600)));
    let services = [
        ("orders", orders),
        ("stock", stock),
        ("Stock", Config::new()),
    ];
    let error = PolicySet::new_with(services, &Environment::default()).unwrap_err();
    for expected in [
        "orders: error: retry.max_attempts: \"0\" is out of range",
        "orders: error: retry.max_delay: ",
        "orders: error: limit.max_rate: ",
        "stock: error: timeout.attempt: timeout.attempt (10m, the program) is longer than",
        "two policies for `Stock`",
    ] {
        assert!(error.to_string().contains(expected), "{expected}: {error}");
    }
}

#[derive(Debug, Deserialize)]
struct App {
    policies: PolicySet,
}

#[test]
fn an_embedded_set_inherits_its_defaults_as_a_folder_does() {
    let app: App = toml::from_str(
        "[policies.defaults]\nretry.max_attempts = 2\ntimeout.total = '1h'\n\
         [policies.orders]\ntimeout.attempt = '30m'\n[policies.stock]",
    )
    .unwrap();
    let files = folder(&[
        (
            "defaults.toml",
            "retry.max_attempts = 2\ntimeout.total = '1h'",
        ),
        ("orders.toml", "timeout.attempt = '30m'"),
        ("stock.toml", ""),
    ]);
    let files = load(&files).unwrap();
    assert_eq!(
        Vec::from_iter(app.policies.iter().map(Policy::name)),
        ["orders", "stock"]
    );
    for policy in app.policies.iter() {
        assert_same(policy, files.get(policy.name()).unwrap());
    }
}

#[test]
fn deserializing_reports_every_problem() {
    let bad = json!({ "retry": { "max_attemps": 3, "base_delay": 5 } });
    let alone = Config::deserialize(&bad).unwrap_err().to_string();
    let slow = json!({ "timeout": { "attempt": "1h" } });
    let set = json!({ "policies": { "orders": bad, "stock": slow, "mail": 7 } });
    let in_set = App::deserialize(set).unwrap_err().to_string();
    for error in [&alone, &in_set] {
        assert!(error.contains("did you mean `max_attempts`?"), "{error}");
        assert!(
            error.contains("retry.base_delay: 5 needs a unit"),
            "{error}"
        );
    }
    assert!(in_set.contains("stock: error: timeout.attempt"), "{in_set}");
    assert!(
        in_set.contains("mail: error: a policy is a table, not 7"),
        "{in_set}"
    );

    let error = "\nretry.max_attempts = 0".parse::<Config>().unwrap_err();
    assert_eq!(error.problems()[0].line(), Some(2));
}

#[test]
fn embedded_operations_need_an_order_only_if_they_may_overlap() {
    let in_table = |a, b| {
        let operations = json!({ "narrow": { "match": a }, "all": { "match": b } });
        Config::deserialize(json!({ "operations": operations }))
    };
    let path = |path| json!({ "path": path });
    for (a, b) in [
        (path("/users/7"), path("/users/*")),
        (path("/Users/*/files"), path("/users/**")),
        (path("/users/"), path("/users")),
        (path("/users"), json!({ "method": "GET" })),
    ] {
        let error = in_table(a, b).unwrap_err().to_string();
        assert!(error.contains("a table has no order"), "{error}");
    }
    for (a, b) in [
        (path("/users/*"), path("/orders/*")),
        (path("/users"), path("/users/*/files")),
        (json!({ "method": "PUT" }), json!({ "method": "GET" })),
    ] {
        in_table(a, b).unwrap();
    }

    let listed = json!({ "operations": [
        { "name": "narrow", "match": path("/users/7") },
        { "name": "all", "match": path("/users/*") },
    ] });
    let policy = resolve(Config::deserialize(listed).unwrap()).unwrap();
    assert_eq!(
        Vec::from_iter(policy.operations().map(|(name, _)| name)),
        ["narrow", "all"]
    );
    let nameless = Config::deserialize(json!({ "operations": [{}] })).unwrap_err();
    assert!(
        nameless.to_string().contains("needs a `name`"),
        "{nameless}"
    );
}

#[test]
fn the_environment_overrides_a_setter() {
    let config = Config::new().retry(|retry| retry.max_attempts(3));
    let environment = Environment::default().with_override("api", "retry.max_attempts", "4");
    let set = PolicySet::new_with([("api", config)], &environment).unwrap();
    assert_eq!(set.get("api").unwrap().settings().retry.max_attempts, 4);
}

#[test]
fn a_service_reads_back_the_policy_that_is_in_force() {
    let set = |attempts: u32| {
        let config = Config::new().retry(|retry| retry.max_attempts(attempts));
        PolicySet::new_with([("api", config)], &Environment::default()).unwrap()
    };
    let policies = Policies::from(set(2));
    let api = policies.service("api").unwrap();
    let before = api.policy();
    policies.replace(set(7)).unwrap();
    assert_eq!(before.settings().retry.max_attempts, 2);
    assert_eq!(api.policy().settings().retry.max_attempts, 7);
}

#[test]
fn a_fallbacks_header_is_not_shown() {
    let config = Config::new().fallback(|it| it.urls(["http://a:1"]).header("x-key", "hunter2"));
    let shown = format!("{config:?} {:?}", resolve(config.clone()).unwrap());
    assert!(
        shown.contains("x-key") && !shown.contains("hunter2"),
        "{shown}"
    );
}
