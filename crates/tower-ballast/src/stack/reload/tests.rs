use std::path::Path;
use std::{fs, io};

use super::Reloader;
use crate::policy::{Environment, PolicySet};
use crate::{Error, ErrorKind, EventKind, Policies, Repeat, Stop};

fn attempts(count: u32) -> String {
    format!("breaker.enabled = false\nretry.max_attempts = {count}")
}

fn watching(path: &Path) -> Reloader {
    let policies = Policies::from(PolicySet::load_with(path, &Environment::default()).unwrap());
    policies.service("api").unwrap();
    Reloader::new(policies, Box::new(|_| Ok(()))).unwrap()
}

impl Reloader {
    /// Looks until nothing more can happen, and gives what was reported.
    fn settle(&mut self) -> Vec<EventKind> {
        let mut events = self.policies.subscribe();
        (0..4).for_each(|_| self.look());
        std::iter::from_fn(|| Some(events.try_recv()?.kind().clone())).collect()
    }

    async fn failing_call(&self) -> Error {
        let call = self
            .policies
            .service("api")
            .unwrap()
            .call::<()>()
            .repeat(Repeat::Safe);
        call.run(|| async { Err(io::Error::from(io::ErrorKind::ConnectionReset)) })
            .await
            .unwrap_err()
    }
}

#[tokio::test(start_paused = true)]
async fn an_editors_rename_and_a_new_defaults_file_take_effect() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    for watched in [folder.path(), &path("api.toml")] {
        fs::write(path("api.toml"), attempts(2)).unwrap();
        let mut reloader = watching(watched);
        assert_eq!(reloader.settle(), []);

        fs::rename(path("api.toml"), path("api.toml~")).unwrap();
        reloader.look();
        fs::write(path(".api.toml.new"), "breaker.enabled = false").unwrap();
        fs::rename(path(".api.toml.new"), path("api.toml")).unwrap();
        assert_eq!(reloader.settle(), [EventKind::PolicyReloaded]);
        assert_eq!(reloader.failing_call().await.attempts(), 5);

        fs::write(path("defaults.toml"), attempts(4)).unwrap();
        assert_eq!(reloader.settle(), [EventKind::PolicyReloaded]);
        assert_eq!(reloader.failing_call().await.attempts(), 4);
        fs::remove_file(path("defaults.toml")).unwrap();
    }
}

#[cfg(unix)]
#[tokio::test(start_paused = true)]
async fn a_kubernetes_symlink_swap_takes_effect() {
    use std::os::unix::fs::symlink;

    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let publish = |version: u32| {
        let name = format!("..version-{version}");
        fs::create_dir(path(&name)).unwrap();
        fs::write(path(&name).join("api.toml"), attempts(version)).unwrap();
        symlink(&name, path("..data_tmp")).unwrap();
        fs::rename(path("..data_tmp"), path("..data")).unwrap();
    };
    publish(1);
    symlink("..data/api.toml", path("api.toml")).unwrap();
    let mut reloaders = [watching(folder.path()), watching(&path("api.toml"))];
    for version in [2, 3] {
        publish(version);
        fs::remove_dir_all(path(&format!("..version-{}", version - 1))).unwrap();
        for reloader in &mut reloaders {
            assert_eq!(reloader.settle(), [EventKind::PolicyReloaded]);
            assert_eq!(reloader.failing_call().await.attempts(), version);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_an_open_breaker_open_and_a_spent_budget_spent() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("api.toml");
    let policy = "adaptive = false\nretry.budget = { ratio = 0, per_second = 0, burst = 2 }\n";
    fs::write(&file, policy).unwrap();
    let mut reloader = watching(&file);
    assert_eq!(reloader.failing_call().await.attempts(), 3);

    fs::write(&file, format!("{policy}retry.max_attempts = 9")).unwrap();
    assert_eq!(reloader.settle(), [EventKind::PolicyReloaded]);
    for _ in 0..2 {
        let error = reloader.failing_call().await;
        assert_eq!((error.attempts(), error.stop()), (1, Some(Stop::Budget)));
    }
    assert_eq!(reloader.failing_call().await.kind(), ErrorKind::BreakerOpen);

    fs::write(
        &file,
        format!("{policy}breaker = {{ failure_threshold = 50, window = 7 }}"),
    )
    .unwrap();
    assert_eq!(reloader.settle(), [EventKind::PolicyReloaded]);
    assert_eq!(reloader.failing_call().await.kind(), ErrorKind::BreakerOpen);
}

#[tokio::test(start_paused = true)]
async fn a_bad_empty_or_missing_file_keeps_the_old_policy_and_is_reported_once() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("api.toml");
    fs::write(&file, attempts(2)).unwrap();
    fs::write(folder.path().join("other.toml"), "").unwrap();
    let mut reloader = watching(folder.path());
    for (text, cause) in [
        (Some("\nretry.max_atempts = 3"), "api.toml:2: error"),
        (Some(""), "has become empty"),
        (None, "no policy for the service `api`"),
    ] {
        text.map_or_else(|| fs::remove_file(&file), |text| fs::write(&file, text))
            .unwrap();
        let events = reloader.settle();
        assert!(
            matches!(&events[..], [EventKind::PolicyRejected { reason }] if reason.contains(cause)),
            "{events:?}"
        );
        assert_eq!(reloader.failing_call().await.attempts(), 2);
    }
    fs::write(&file, attempts(3)).unwrap();
    assert_eq!(reloader.settle(), [EventKind::PolicyReloaded]);
    assert_eq!(reloader.failing_call().await.attempts(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_file_that_is_still_being_written_is_not_loaded() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("api.toml");
    fs::write(&file, attempts(2)).unwrap();
    let mut reloader = watching(&file);
    for count in [3, 4] {
        fs::write(&file, attempts(count)).unwrap();
        reloader.look();
        assert_eq!(reloader.failing_call().await.attempts(), 2);
    }
}

#[test]
fn an_edit_between_loading_and_watching_is_not_missed() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("api.toml");
    fs::write(&file, attempts(2)).unwrap();
    let policies = Policies::load(&file).unwrap();
    fs::write(&file, attempts(3)).unwrap();
    assert_eq!(
        Reloader::new(policies, Box::new(|_| Ok(())))
            .unwrap()
            .settle(),
        [EventKind::PolicyReloaded]
    );
}

#[test]
fn policies_from_text_cannot_be_watched() {
    assert!(Policies::parse("api", "").unwrap().watch().is_err());
}

#[test]
fn a_reload_adds_no_metrics_for_a_nameless_service() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let policies = Policies::parse("api", "").unwrap();
    metrics::with_local_recorder(&recorder, || policies.emit(EventKind::PolicyReloaded));
    assert_eq!(recorder.handle().render().trim(), "");
}

const GUARDED: &str = "\
retry.max_attempts = 2
repeat = 'never'
[idempotency]
scope = 'none'
required = true
[governance]
audit = 'all'
restricted = ['sites']
[operations.people]
governance.require = ['consent']
match.path = '/people/*'
[operations.health]
governance.enabled = false
match.method = 'GET'
match.path = '/health'
";

/// Watches `text`, with no service in use, so that it needs no store.
fn watching_text(text: &str) -> (tempfile::TempDir, Reloader) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("api.toml");
    fs::write(&file, text).unwrap();
    let policies = Policies::from(PolicySet::load_with(file, &Environment::default()).unwrap());
    (
        folder,
        Reloader::new(policies, Box::new(|_| Ok(()))).unwrap(),
    )
}

fn rejected(events: &[EventKind], cause: &str) -> bool {
    matches!(events, [EventKind::PolicyRejected { reason }] if reason.contains(cause))
}

#[test]
fn wherever_a_writer_stalls_no_safeguard_is_lost() {
    let (folder, mut reloader) = watching_text(GUARDED);
    // Without all of the last operation, which relaxes, the policy is only stricter.
    let stricter =
        GUARDED.find("\n[operations.health]").unwrap()..GUARDED.find("\nmatch.method").unwrap() + 2;
    for cut in (0..GUARDED.len() - 1).filter(|cut| !stricter.contains(cut)) {
        fs::write(folder.path().join("api.toml"), &GUARDED[..cut]).unwrap();
        assert!(rejected(&reloader.settle(), ""), "{}", &GUARDED[..cut]);
    }
}

#[test]
fn a_safeguard_goes_only_when_the_file_says_so() {
    for (old, new) in [
        ("'never'", "'auto'"),
        ("['consent']", "[]"),
        ("required = true", "enabled = false"),
        ("audit = 'all'", "enabled = false"),
        ("operations.people", "operations.persons"),
        ("retry.max_attempts = 2", ""),
    ] {
        let (folder, mut reloader) = watching_text(GUARDED);
        fs::write(folder.path().join("api.toml"), GUARDED.replace(old, new)).unwrap();
        assert_eq!(reloader.settle(), [EventKind::PolicyReloaded], "{old}");
    }

    let (folder, mut reloader) = watching_text(GUARDED);
    // What the defaults say was there all along, and is no decision.
    fs::write(folder.path().join("defaults.toml"), "repeat = 'safe'").unwrap();
    fs::write(
        folder.path().join("api.toml"),
        GUARDED.replace("repeat = 'never'", ""),
    )
    .unwrap();
    assert!(rejected(&reloader.settle(), "repeat"));
}

#[tokio::test]
async fn asking_for_a_reload_does_not_pass_a_file_that_is_cut_short() {
    let (folder, reloader) = watching_text(GUARDED);
    let mut events = reloader.policies.subscribe();
    let watch = reloader.policies.watch().unwrap();
    fs::write(folder.path().join("api.toml"), "retry.max_attempts = 2").unwrap();
    watch.reload();
    let event = events.recv().await.unwrap();
    assert!(rejected(&[event.kind().clone()], "half-written"));
}

#[test]
fn a_file_that_is_cut_before_it_forbids_a_retry_is_rejected() {
    for (key, value) in [
        ("retry.never_retry", "['HTTP_429']"),
        ("retry.only_retry", "['HTTP_503']"),
        ("retry.enabled", "false"),
        ("retry.max_attempts", "1"),
    ] {
        let head = "timeout.attempt = '1s'\n";
        let (folder, mut reloader) = watching_text(&format!("{head}{key} = {value}"));
        fs::write(folder.path().join("api.toml"), head).unwrap();
        assert!(rejected(&reloader.settle(), key), "{key}");
    }
}

#[test]
fn a_rules_file_that_is_cut_before_a_forbid_is_rejected() {
    let (folder, mut reloader) = watching_text("governance.rules = 'rules.cedar'");
    let rules = folder.path().join("rules.cedar");
    let permit = "permit (principal, action, resource);\n";
    fs::write(
        &rules,
        format!("{permit}forbid (principal, action, resource);"),
    )
    .unwrap();
    assert_eq!(reloader.settle(), [EventKind::PolicyReloaded]);
    fs::write(&rules, permit).unwrap();
    assert!(rejected(&reloader.settle(), "lost a `forbid`"));
    fs::write(
        &rules,
        format!("{permit}// forbid (principal, action, resource);"),
    )
    .unwrap();
    assert_eq!(reloader.settle(), [EventKind::PolicyReloaded]);
}

#[tokio::test]
async fn a_reload_that_is_asked_for_still_meets_the_programs_own_check() {
    let (_folder, reloader) = watching_text("");
    let mut events = reloader.policies.subscribe();
    let watch = reloader
        .policies
        .watch_with(|_| Err("not here".into()))
        .unwrap();
    watch.reload();
    assert!(rejected(
        &[events.recv().await.unwrap().kind().clone()],
        "not here"
    ));
}
