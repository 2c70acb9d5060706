use super::glob;
use crate::policy::{Environment, PolicySet};

fn parse(toml: &str) -> PolicySet {
    PolicySet::parse_with("api", toml, &Environment::default()).unwrap()
}

/// The name of the operation that takes a GET of `path`; empty for none.
fn taker(set: &PolicySet, path: &str) -> String {
    let policy = set.get("api").unwrap();
    let at = policy.operation_matching("GET", path).operation;
    at.map_or_else(String::new, |at| policy.operations[at].name.to_string())
}

fn all(parts: &[&str], length: usize) -> Vec<String> {
    let longer = |shorter: Vec<String>, _| {
        let longer = shorter
            .iter()
            .flat_map(|start| parts.iter().map(move |part| format!("{start}{part}")));
        longer.chain(["/".to_owned()]).collect()
    };
    (0..length).fold(vec!["/".to_owned()], longer)
}

#[test]
fn path_globs_agree_with_their_definition_on_every_short_input() {
    fn by_definition(glob: &str, path: &str, after_slash: bool) -> bool {
        let cuts = || (0..=path.len()).map(|at| path.split_at(at));
        if let Some(rest) = glob.strip_prefix("**/").filter(|_| after_slash) {
            cuts().any(|(a, b)| (a.is_empty() || a.ends_with('/')) && by_definition(rest, b, true))
        } else if let Some(rest) = glob.strip_prefix("**") {
            cuts().any(|(_, b)| by_definition(rest, b, false))
        } else if let Some(rest) = glob.strip_prefix('*') {
            cuts().any(|(a, b)| !a.contains('/') && by_definition(rest, b, false))
        } else if glob.is_empty() || path.is_empty() {
            glob == path
        } else {
            glob[..1] == path[..1] && by_definition(&glob[1..], &path[1..], glob.starts_with('/'))
        }
    }
    let paths = all(&["a", "b", "/"], 5);
    for glob in all(&["a", "/", "*", "**"], 5)
        .iter()
        .filter(|glob| !glob.contains("***"))
    {
        for path in &paths {
            let matched = glob::fits(glob, path);
            assert_eq!(
                matched,
                by_definition(glob, path, false),
                "{glob} on {path}"
            );
        }
    }
}

#[test]
fn every_spelling_of_a_guarded_path_meets_its_operation() {
    let set = parse(
        "[operations.people]
         match.path = ['/people/*', '/caf%C3%A9', '/%7Eann', '/list/', '/v1/*:erase']
         governance.require = ['consent']",
    );
    for path in [
        "/people/ann",
        "//people/ann",
        "/people//ann",
        "/./people/ann",
        "/x/../people/ann",
        "/../people/ann",
        "/x/%2e%2E/people/ann",
        "/x//../people/ann",
        "/x/..;/people/ann",
        "/%70eople/ann",
        "/people%2Fann",
        "/people/a%2Fb",
        "/people\\ann",
        "/people%5cann",
        "/people;v=1/ann",
        "/PEOPLE/ann",
        "/people/ann/",
        "/people/ann/.",
        "/people/..",
        "/caf%c3%a9",
        "/café",
        "/~ann",
        "/list",
        "/v1/7%3Aerase",
    ] {
        assert_eq!(taker(&set, path), "people", "{path}");
    }
    for path in [
        "/",
        "*",
        "/people",
        "/peoples/ann",
        "/people/ann/files",
        "/maps//a/../b",
        "/%",
        "/%2570eople/ann",
    ] {
        assert_eq!(taker(&set, path), "", "{path}");
    }
}

#[test]
fn an_operation_that_relaxes_takes_only_paths_that_every_server_reads_as_its_own() {
    for relaxed in [
        "governance.enabled = false",
        "governance.erasure = true",
        "repeat = 'safe'",
    ] {
        let set = parse(&format!(
            "governance.require = ['consent']
             [operations.open]
             match.path = ['/open/**', '/*.css', '/a%3Ab']
             {relaxed}"
        ));
        for path in [
            "/open/",
            "/open//a",
            "/open/a/../B",
            "/open/a%2Fb%20c",
            "/open/a;v=1",
            "/a.css",
            "/a%3Ab",
        ] {
            assert_eq!(taker(&set, path), "open", "{relaxed}: {path}");
        }
        for path in [
            "/open/../people",
            "/open/%2e%2e/people",
            "/open/..%2Fpeople",
            "/people/../open/a",
            "/OPEN/a",
            "/people;.css",
        ] {
            assert_eq!(taker(&set, path), "", "{relaxed}: {path}");
        }
    }
}

#[test]
fn between_equally_careful_operations_the_path_as_written_decides() {
    let set = parse("operations.upper.match.path = '/A/**'\noperations.lower.match.path = '/a/**'");
    let takers = ["/A/x", "/a/x", "/a/../A/x", "//A/x"].map(|path| taker(&set, path));
    assert_eq!(takers, ["upper", "lower", "lower", "upper"]);
}

#[test]
fn an_operation_is_called_hidden_exactly_when_no_path_reaches_it() {
    let paths = all(&["a", "b", "/"], 6);
    let mut globs = all(&["a", "/", "*", "**"], 3);
    globs.retain(|glob| !glob.contains("***"));
    let fitting = |glob| {
        paths
            .iter()
            .map(|path| glob::fits(glob, path))
            .collect::<Vec<_>>()
    };
    let globs: Vec<_> = globs.iter().map(|glob| (glob, fitting(glob))).collect();
    for (first, taken) in &globs {
        for (second, wanted) in &globs {
            let hidden = wanted
                .iter()
                .zip(taken)
                .all(|(wanted, taken)| !wanted || *taken);
            let slashes = first.matches('/').count();
            let found = glob::every_example(second, slashes, |path| glob::fits(first, path));
            assert_eq!(found, hidden, "{second} after {first}");
        }
    }
}

#[test]
fn a_rule_that_cannot_match_is_a_warning() {
    let warnings = |last: &str| {
        let set = parse(&format!(
            "operations.a.match = {{ method = 'GET', path = '/users/*/*' }}
             operations.b.match = {{ method = 'PUT', path = '/users/**' }}
             operations.c.match = {last}"
        ));
        set.warnings()
            .iter()
            .map(ToString::to_string)
            .collect::<String>()
    };
    let both = warnings("{ method = ['GET', 'PUT'], path = '/users/*/files' }");
    assert!(both.contains("`a` and `b` take them all"), "{both}");
    assert!(warnings("{ path = '/files/<id>' }").contains("holds `<` itself"));
    assert_eq!(warnings("{ path = '/users/*/files' }"), "");
    assert_eq!(warnings("{ method = 'GET', path = '/users/**' }"), "");
}
