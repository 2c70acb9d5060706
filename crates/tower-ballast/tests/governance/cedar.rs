use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::governance::{CedarRules, Declaration};
use tower_ballast::policy::PolicySet;
use tower_ballast::{Policies, ServicePolicy};

use crate::order::{keys, ok};
use crate::reliance::keyed;
use crate::rig::*;

const RULES: &str = r#"permit (principal, action, resource);

@id("sites-stay-home")
forbid (principal, action, resource)
when { context.dataset == "sites" } unless { resource == Destination::"archive" };

forbid (principal == Subject::"o\"neil", action, resource) when { context.attempt > 1 };
"#;

fn service(world: &std::sync::Arc<World>, rules: &str) -> ServicePolicy {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("api.toml"),
        "governance.rules = 'rules.cedar'",
    )
    .unwrap();
    std::fs::write(folder.path().join("rules.cedar"), rules).unwrap();
    world
        .supply(Policies::load(folder.path()).unwrap())
        .service("api")
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn rules_decide_each_attempt_however_the_file_was_saved() {
    for rules in [
        RULES.to_owned(),
        format!("\u{feff}{}", RULES.replace('\n', "\r\n")),
    ] {
        let world = World::new();
        let service = service(&world, &rules);
        let sites = |node| {
            call(&service)
                .node(node)
                .declaration(Declaration::new().dataset("sites"))
                .run(|| world.send(0))
        };

        assert_eq!(
            denial(on_behalf_of("o\"neil", call(&service).run(|| world.send(1))).await),
            "RuleDenied"
        );
        assert_eq!(world.story(), ["denied 2 RuleDenied"]);
        on_behalf_of("ann", sites("Archive")).await.unwrap();
        let error = on_behalf_of("ann", sites("mirror")).await.unwrap_err();
        assert!(error.to_string().contains("sites-stay-home"), "{error}");
        assert_eq!(
            denial(sites("archive").await),
            "RuleDenied",
            "it has no subject"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_forbid_that_cannot_be_evaluated_denies() {
    let world = World::new();
    let rules = "permit (principal, action, resource);
                 forbid (principal, action, resource) when { context.attempt + 9223372036854775807 < 0 };";
    let result = on_behalf_of("ann", call(&service(&world, rules)).run(|| world.send(0))).await;
    assert_eq!((denial(result).as_str(), world.sent()), ("RuleDenied", 0));
}

#[test]
fn bad_rules_are_refused_with_their_line() {
    for (rules, expected) in [
        (
            "permit (principal, action, resource);\npermit (principal action);",
            "line 2",
        ),
        (
            "\n\npermit (principal, action, resource) when { context.datset == \"a\" };",
            "line 3",
        ),
        (
            "permit (principal == User::\"a\", action, resource);",
            "User",
        ),
        ("forbid (principal, action, resource);", "no `permit`"),
        ("", "no `permit`"),
        (
            "permit (principal == ?principal, action, resource);",
            "template",
        ),
    ] {
        let error = CedarRules::parse(rules).unwrap_err().to_string();
        assert!(error.contains(expected), "{rules}: {error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_rule_too_deep_for_the_stack_is_refused_and_a_long_list_is_not() {
    let rule =
        |condition: String| format!("permit (principal, action, resource) when {{ {condition} }};");
    let shapes = [
        ("(", ")"),
        ("", " || false"),
        ("if false then false else ", ""),
    ];
    for (before, after) in shapes {
        let deep = |times| {
            rule(format!(
                "{}true{}",
                before.repeat(times),
                after.repeat(times)
            ))
        };
        let error = CedarRules::parse(&deep(20_000)).unwrap_err();
        assert!(error.to_string().contains("split it"), "{error}");
        CedarRules::parse(&deep(if before == "(" { 31 } else { 490 })).unwrap();
    }

    let world = World::new();
    let list = rule(format!(
        "[{}\"api\"].contains(context.service)",
        r#""a.b(\"-\\", "#.repeat(1000)
    ));
    let service = service(&world, &format!("// {}\n{list}", "(".repeat(100)));
    on_behalf_of("ann", call(&service).run(|| world.send(0)))
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn inside_a_router_the_rules_now_in_the_policy_decide_a_replay() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let permit = |name| format!("permit (principal == Subject::\"{name}\", action, resource);");
    write("api.toml", "governance.rules = 'rules.cedar'");
    write("rules.cedar", &permit("ann"));
    let policies = World::new().supply(Policies::load(folder.path()).unwrap());
    let route = policies.service("api").unwrap().http_client();
    let router = service_fn(move |request| route.layer(service_fn(ok)).oneshot(request));
    let service = keys().layer(router);
    let pay = |name| on_behalf_of(name, service.clone().oneshot(keyed(name)));
    pay("ann").await.unwrap();
    pay("ann").await.unwrap();

    write("api.toml", "governance.rules = 'newer.cedar'");
    write("newer.cedar", &permit("bob"));
    policies
        .replace(PolicySet::load(folder.path()).unwrap())
        .unwrap();
    assert_eq!(denial(pay("ann").await), "RuleDenied");
    pay("bob").await.unwrap();
    let repeat = pay("bob").await.unwrap();
    assert!(repeat.headers().contains_key("idempotent-replayed"));
}

#[tokio::test(start_paused = true)]
async fn a_result_is_replayed_after_a_restart_from_another_folder() {
    let keys = keys();
    for is_repeat in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, text| std::fs::write(folder.path().join(name), text).unwrap();
        write("moved.toml", "governance.rules = 'rules.cedar'");
        write("rules.cedar", RULES);
        let policies = World::new().supply(Policies::load(folder.path()).unwrap());
        let route = policies.service("moved").unwrap().http_client();
        let router = service_fn(move |request| route.layer(service_fn(ok)).oneshot(request));
        let response = on_behalf_of("ann", keys.layer(router).oneshot(keyed("k"))).await;
        let is_replayed = (response.unwrap().headers()).contains_key("idempotent-replayed");
        assert_eq!(is_replayed, is_repeat);
    }
}
