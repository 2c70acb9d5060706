//! A policy in TOML or JSON. After a line of `%%` come `NAME=VALUE` lines for the environment.

use std::io;

use tower_ballast::idempotency::MemoryStore;
use tower_ballast::policy::{Environment, PolicyError, PolicySet, Severity};
use tower_ballast::{Policies, Repeat};

pub(crate) fn check(input: &[u8]) -> bool {
    let (file, variables) = match input.windows(4).position(|mark| mark == b"\n%%\n") {
        Some(end) => (&input[..end], String::from_utf8_lossy(&input[end..])),
        None => (input, "".into()),
    };
    let environment = variables.lines().filter_map(|line| line.split_once('='));
    match load(file, &environment.collect()) {
        Ok(set) => {
            let explanation = set.get("s").unwrap().explain();
            assert!(explanation.to_string().starts_with("service s"));
            serde_json::to_string(&explanation).unwrap();
            crate::on_paused_time(call_a_backend_that_is_down(set));
            true
        }
        Err(error) => {
            let lines = file.split(|byte| b"\r\n".contains(byte)).count();
            let problems = error.problems();
            assert!(problems.iter().any(|p| p.severity() == Severity::Error));
            for problem in problems {
                assert!(!problem.message().is_empty());
                assert!(
                    problem.line().is_none_or(|n| (1..=lines).contains(&n)),
                    "{problem}"
                );
            }
            assert_safe_to_print(&error.to_string());
            false
        }
    }
}

/// A file's text must not reach a terminal or a log as a control sequence.
pub(crate) fn assert_safe_to_print(message: &str) {
    let is_unsafe = |c: char| c.is_control() && c != '\n';
    assert!(!message.contains(is_unsafe), "{message:?}");
}

fn load(file: &[u8], environment: &Environment) -> Result<PolicySet, PolicyError> {
    let name = match str::from_utf8(file) {
        Ok(text) if !text.starts_with('{') => {
            let set = PolicySet::parse_with("s", text, environment)?;
            let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
            let parsed = toml::de::DeTable::parse(&text.replace('\r', "\n")).map(drop);
            parsed.expect("what is accepted is TOML");
            return Ok(set);
        }
        Ok(_) => "s.json",
        Err(_) => "s.toml",
    };
    // Only a file can be JSON, or in another encoding.
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), file).unwrap();
    PolicySet::load_with(folder.path().join(name), environment)
}

async fn call_a_backend_that_is_down(set: PolicySet) {
    let policies = Policies::from(set).with_store(MemoryStore::new(10, 1 << 20));
    // Governance needs a ledger, which is not given.
    let Ok(service) = policies.with_seed(0).service("s") else {
        return;
    };
    let mut refusals = 0..8;
    // The last failure is permanent, which ends the call whatever the policy allows.
    let down = || {
        let kind = refusals.next().map_or(io::ErrorKind::InvalidInput, |_| {
            io::ErrorKind::ConnectionRefused
        });
        std::future::ready(Err::<(), _>(io::Error::from(kind)))
    };
    let error = service.call().repeat(Repeat::Safe).run(down).await;
    assert!(error.unwrap_err().attempts() <= 9);
}
