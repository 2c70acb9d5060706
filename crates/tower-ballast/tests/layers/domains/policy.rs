use serde_json::{Value, json};

use super::*;

fn explained(toml: &str, variables: &[(&str, &str)]) -> Value {
    let set = PolicySet::parse_with("svc", toml, &variables.iter().copied().collect()).unwrap();
    serde_json::to_value(set.get("svc").unwrap().explain()).unwrap()
}

#[test]
fn a_bad_breaker_is_reported_with_its_line_and_cause() {
    for (toml, line, cause) in [
        ("\n[breakers.a]\nwindow = 5", 2, "needs `kind`"),
        ("[breakers.a]\nkind = 'nod'", 2, "did you mean `node`"),
        (
            "[breakers.a]\nkind = 'node'\nopen_share = 0.5",
            3,
            "no effect on a breaker of kind \"node\"",
        ),
        (
            "[breakers.a]\nkind = 'cluster'\nfailure_threshold = 2",
            3,
            "no effect",
        ),
        (
            "[breakers.a]\nkind = 'node'\nfailure_treshold = 2",
            3,
            "failure_threshold",
        ),
        (
            "[breakers.a]\nkind = 'cluster'\nopen_share = 50",
            3,
            "out of range",
        ),
        ("[breakers]\nkind = 'node'", 2, "where a table belongs"),
        ("[breakers.'a.b']\nkind = 'node'", 1, "not a valid name"),
        (
            "[breakers.default]\nkind = 'node'",
            1,
            "the name of [breaker]",
        ),
        ("breakers = 3", 1, "[breakers.NAME]"),
    ] {
        let error = PolicySet::parse_with("svc", toml, &Environment::default()).unwrap_err();
        assert!(error.to_string().contains(cause), "{toml}: {error}");
        let lines: Vec<_> = error
            .problems()
            .iter()
            .map(|problem| problem.line())
            .collect();
        assert_eq!(lines, [Some(line)], "{toml}: {error}");
    }
}

#[test]
fn explain_lists_the_keys_that_a_kind_uses() {
    let toml =
        "\u{feff}[breakers.brake]\r\nkind = 'Cluster'\r\n[breakers.x]\r\nkind = 'cross_transport'";
    let settings = &explained(toml, &[])["settings"];
    assert_eq!(
        settings["breakers.brake.mode"],
        json!({ "value": "signal", "source": "built-in" })
    );
    assert_eq!(settings["breakers.x.recovery_timeout"]["value"], 120_000);
    assert!(settings.get("breakers.brake.window").is_none() && settings.get("breakers").is_none());
}

#[test]
fn a_components_lower_threshold_follows_its_upper_one() {
    let toml = "breakers.a = { kind = 'component', failure_threshold = 5 }";
    let settings = &explained(toml, &[])["settings"];
    assert_eq!(settings["breakers.a.degraded_threshold"]["value"], 3);
}

#[test]
fn a_variable_overrides_or_adds_a_breaker() {
    let toml = "breakers.Per-Node.kind = 'node'\noperations.x.breakers.own.kind = 'stage'";
    let explained = explained(
        toml,
        &[
            ("BALLAST_SVC__BREAKERS__PER_NODE__FAILURE_THRESHOLD", "9"),
            ("BALLAST_SVC__BREAKERS__OWN__WINDOW", "8"),
            ("BALLAST_SVC__BREAKERS__NEW__KIND", "transport"),
        ],
    );
    assert_eq!(
        explained["settings"]["breakers.Per-Node.failure_threshold"]["value"],
        9
    );
    assert_eq!(
        explained["settings"]["breakers.new.failure_threshold"]["value"],
        3
    );
    assert_eq!(
        explained["operations"][0]["settings"]["breakers.own.window"]["value"],
        8
    );

    for (name, cause) in [
        ("BREAKERS__PERNODE__WINDOW", "needs `kind`"),
        ("BREAKERS__PER_NODE__WINDOWS", "unknown key"),
        ("BREAKERS__PER_NODE", "table"),
        ("BREAKERS__DEFAULT__KIND", "the name of [breaker]"),
        ("BREAKERS", "table"),
    ] {
        let variables = [(format!("BALLAST_SVC__{name}"), "5")]
            .into_iter()
            .collect();
        let error = PolicySet::parse_with("svc", toml, &variables)
            .unwrap_err()
            .to_string();
        assert!(error.contains(cause) && error.contains(name), "{error}");
    }
}
