use tower_ballast::Policies;
use tower_ballast::policy::PolicySet;

use crate::rig::*;

#[test]
fn a_section_whose_backend_was_not_supplied_fails_when_the_stack_is_built() {
    for (toml, remedy) in [
        ("[governance]", "with_ledger"),
        ("[operations.upload.governance]", "with_ledger"),
        (
            "governance = { audit = 'none', require = ['consent'] }",
            "with_consents",
        ),
        (
            "governance = { audit = 'none', require = ['gate'] }",
            "with_gate",
        ),
        (
            "governance = { audit = 'none', rules = 'missing.cedar' }",
            "cannot be read",
        ),
    ] {
        let error = Policies::parse("api", toml)
            .unwrap()
            .service("api")
            .unwrap_err();
        assert!(error.to_string().contains(remedy), "{toml}: {error}");
    }
    for toml in ["governance.enabled = false", "governance.audit = 'none'"] {
        Policies::parse("api", toml)
            .unwrap()
            .service("api")
            .unwrap();
    }
}

#[test]
fn a_mistyped_restriction_is_refused() {
    for route in [
        "sites = vault",
        "sites => vault",
        "sites: vault",
        "sites -> a, b",
        "sites -> https://a",
        "sites -> *.a",
        "-> a",
    ] {
        let error =
            Policies::parse("api", &format!("governance.restricted = ['{route}']")).unwrap_err();
        assert!(
            error.to_string().contains("DATASET -> HOST"),
            "{route}: {error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_turns_governance_on_and_a_bad_one_leaves_it_on() {
    let world = World::new();
    let policies = world.policies("");
    let service = policies.service("api").unwrap();
    let reload = |toml| policies.replace(PolicySet::parse("api", toml).unwrap());
    call(&service).run(|| world.send(0)).await.unwrap();

    reload("governance.require = ['consent']").unwrap();
    reload("governance.rules = 'missing.cedar'").unwrap_err();
    assert_eq!(
        denial(call(&service).run(|| world.send(0)).await),
        "SubjectMissing"
    );
}
