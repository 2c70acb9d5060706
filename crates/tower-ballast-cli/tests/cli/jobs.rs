use std::{fs, path::Path};

use crate::support::{Run, command, finish, folder, repository};

fn ballast(folder: impl AsRef<Path>, line: &str) -> Run {
    finish(
        command(folder.as_ref())
            .env_remove("OPENLINEAGE_URL")
            .args(line.split(' ')),
    )
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from)
        .unwrap()
        .map(Result::unwrap)
        .filter(|entry| entry.file_name() != "published")
    {
        match entry.path().is_dir() {
            true => copy(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

fn job(settings: &str) -> tempfile::TempDir {
    folder(&[(
        "j.job.toml",
        &format!("name = 'j'\npublish.to = 'site'\n[steps.a]\n{settings}"),
    )])
}

#[test]
fn the_example_runs_and_replays_after_its_data_was_edited() {
    let here = folder(&[]);
    copy(&repository().join("examples/jobs"), here.path());
    assert_eq!(ballast(&here, "check --strict hazards.job.toml").code, 0);
    let run = ballast(&here, "run hazards.job.toml --json");
    assert_eq!(
        (run.code, run.json()["state"].as_str()),
        (0, Some("COMPLETE"))
    );
    assert!(run.stderr.contains("clean: finished"), "{}", run.stderr);
    let alerts = fs::read_to_string(
        here.path()
            .join("published/hazards/current/alerts/alerts.txt"),
    );
    assert_eq!(alerts.unwrap(), "mill-bridge: 87 mm\nsouth-ford: 64 mm\n");

    fs::write(here.path().join("data/stations.csv"), "edited,999\n").unwrap();
    let replay = ballast(&here, "replay last --reason audit --json");
    let report = replay.json();
    assert_eq!(
        (
            replay.code,
            report["state"].as_str(),
            report["delta_ok"].as_bool()
        ),
        (0, Some("COMPLETE"), Some(true))
    );
    assert_eq!(report["original_run_id"], run.json()["run_id"]);
    assert_eq!(ballast(&here, "check --run last").code, 0);
    assert_eq!(
        ballast(&here, "runs --json").json()[0]["run_id"],
        report["run_id"]
    );
}

#[test]
fn a_step_that_writes_the_time_makes_replay_exit_3_and_leaves_the_published_outputs() {
    // It waits for the next second, so that no two runs can write the same one.
    let here = job(r#"run = ['sh', '-c', 'sleep 1; date >out/now']
outputs = ['now']"#);
    assert_eq!(ballast(&here, "run j.job.toml").code, 0);
    let published = || fs::read_to_string(here.path().join("site/current/a/now")).unwrap();
    let before = published();

    let replay = ballast(&here, "replay last --reason audit");
    assert_eq!((replay.code, published()), (3, before.clone()));
    assert!(
        replay.stdout.contains(&format!("-{before}+")),
        "{}",
        replay.stdout
    );
    assert_eq!(ballast(&here, "check --run last").code, 1);
    assert_eq!(
        ballast(&here, "story last --html story.html --json").json()["first_diverged_step"],
        "a"
    );
    assert!(
        fs::read_to_string(here.path().join("story.html"))
            .unwrap()
            .contains("<svg")
    );

    assert_eq!(
        ballast(&here, "approve last --by reviewer --reason clock").code,
        0
    );
    assert_eq!(ballast(&here, "replay last").code, 0);
}

#[test]
fn waiting_for_approval_exits_4_and_an_unknown_outcome_5() {
    let here = job("run = ['true']\neffect = 'repeatable'");
    for (line, code) in [
        ("run j.job.toml", 0),
        ("run j.job.toml", 0),
        ("rollback last", 4),
        ("approve last --by reviewer --reason wrong", 0),
        ("rollback last", 0),
        ("replay last --reason audit", 4),
        ("approve last --by reviewer --reason fine", 0),
        ("approve last --by reviewer --reason twice", 1),
        ("replay last --reason audit", 0),
    ] {
        let run = ballast(&here, line);
        assert_eq!(run.code, code, "{line}: {}{}", run.stdout, run.stderr);
    }

    let here = job("run = ['false']\neffect = 'irreversible'");
    assert_eq!(ballast(&here, "run j.job.toml").code, 5);
    assert_eq!(ballast(&here, "run j.job.toml --resume last").code, 5);
    assert_eq!(
        ballast(
            &here,
            "resolve last --as applied --by operator --reason seen"
        )
        .code,
        0
    );
    assert_eq!(ballast(&here, "run --resume last").code, 0);
}

#[test]
fn a_bad_job_exits_1_before_a_store_is_made_and_a_wrong_call_exits_2() {
    let here = job("run = ['true']\nafter = ['a']");
    for line in ["check j.job.toml", "run j.job.toml"] {
        let run = ballast(&here, line);
        assert!(
            run.code == 1 && (run.stdout + &run.stderr).contains("j.job.toml:5: error"),
            "{line}"
        );
    }
    assert!(!here.path().join(".ballast").exists());

    let here = job("run = ['true']\neffect = 'pure'");
    assert_eq!(ballast(&here, "run j.job.toml").code, 0);
    for line in [
        "run",
        "run absent.job.toml",
        "replay last",
        "replay last --reason x --from b",
        "story nothing",
        "check --run nothing",
    ] {
        assert_eq!(ballast(&here, line).code, 2, "{line}");
    }
}

#[test]
fn resuming_refuses_a_run_of_another_job_than_the_one_named() {
    let here = job("run = ['true']\neffect = 'pure'");
    assert_eq!(ballast(&here, "run j.job.toml").code, 0);
    fs::write(
        here.path().join("k.job.toml"),
        "name = 'k'\nsteps.a = { run = ['true'], effect = 'pure' }",
    )
    .unwrap();
    let run = ballast(&here, "run k.job.toml --resume last");
    assert!(
        run.code == 2 && run.stderr.contains("`j`, not `k`"),
        "{}",
        run.stderr
    );
}

#[test]
fn the_daily_example_is_backfilled_reused_and_cleaned_up() {
    let here = folder(&[]);
    copy(&repository().join("examples/jobs"), here.path());
    assert_eq!(ballast(&here, "check --strict daily.job.toml").code, 0);
    for wrong in [
        "run daily.job.toml",
        "run daily.job.toml --param day=2024-02-28 --param dya=1",
        "run daily.job.toml --param day=2024-02-28 --param day=2024-02-29",
        "run daily.job.toml --param day=..",
        "run --resume last --param day=2024-02-28",
        "backfill daily.job.toml --each limit=1..2 --param day=2024-02-28",
    ] {
        assert_eq!(ballast(&here, wrong).code, 2, "{wrong}");
    }
    let run = "run daily.job.toml --param day=2024-02-28 --stream --json";
    let first = ballast(&here, run);
    assert!(first.stderr.contains("alerts | "), "{}", first.stderr);

    let backfill = ballast(
        &here,
        "backfill daily.job.toml --each day=2024-02-28..2024-03-01 --jobs 2 --json",
    );
    let partitions = &backfill.json()["partitions"];
    assert_eq!(
        (backfill.code, &partitions[0]["run_id"]),
        (1, &first.json()["run_id"])
    );
    assert_eq!(
        (&partitions[0]["skipped"], &partitions[1]["state"]),
        (&true.into(), &"COMPLETE".into())
    );
    assert!(
        partitions[2]["error"]
            .to_string()
            .contains("2024-03-01.csv is missing")
    );

    assert!(ballast(&here, run).stderr.contains("alerts: reused"));
    assert!(
        ballast(&here, &format!("{run} --fresh"))
            .stderr
            .contains("alerts: finished")
    );
    let cleaned = ballast(&here, "gc --keep 1 --json").json();
    assert_eq!(
        cleaned["removed_runs"],
        serde_json::json!([first.json()["run_id"]])
    );
}

#[test]
fn gc_names_a_target_that_it_cannot_read_and_fails() {
    let here = job("run = ['true']\neffect = 'pure'");
    assert_eq!(ballast(&here, "run j.job.toml").code, 0);
    assert_eq!(ballast(&here, "gc --keep 0").code, 0);
    fs::rename(here.path().join("site"), here.path().join("off")).unwrap();
    let gc = ballast(&here, "gc --keep 0");
    assert_eq!(gc.code, 1);
    assert!(
        gc.stdout.contains("site, which cannot be read"),
        "{}",
        gc.stdout
    );
}

#[test]
fn a_store_is_moved_as_the_manual_says_and_its_runs_still_replay() {
    let (here, disk) = (
        job("run = ['touch', 'out/o']\noutputs = ['o']"),
        folder(&[]),
    );
    assert_eq!(ballast(&here, "run j.job.toml").code, 0);
    let manual = fs::read_to_string(repository().join("docs/reference/stores.md")).unwrap();
    let steps = &manual[manual.find("mkdir -p /var/tmp").unwrap()..];
    let steps =
        steps[..steps.find("```").unwrap()].replace("/var/tmp", disk.path().to_str().unwrap());
    let script = format!("{steps}\"$0\" replay last --reason moved && \"$0\" check --run last");
    let mut shell = std::process::Command::new("sh");
    let moved =
        finish(
            shell
                .current_dir(&here)
                .args(["-ec", &script, env!("CARGO_BIN_EXE_ballast")]),
        );
    assert_eq!(moved.code, 0, "{}{}", moved.stdout, moved.stderr);
    assert!(!here.path().join(".ballast/state.db").exists());
}

#[test]
fn a_retry_from_another_folder_does_not_repeat_an_irreversible_step_in_another_store() {
    let here = job("run = ['false']\neffect = 'irreversible'\n[params.day]\ndefault = '1'");
    let other = here.path().join("other");
    fs::create_dir(&other).unwrap();
    assert_eq!(ballast(&here, "run j.job.toml").code, 5);
    let is_refused = |line| {
        let run = ballast(&other, line);
        assert_eq!(run.code, 2, "{line}: {}", run.stderr);
        assert!(run.stderr.contains("--store \""), "{}", run.stderr);
    };
    is_refused("run ../j.job.toml");
    is_refused("backfill ../j.job.toml --each day=1");
    assert!(!other.join(".ballast").exists());

    // A store that another job made there is no better.
    let harmless = "name = 'k'\nsteps.a = { run = ['true'], effect = 'pure' }";
    fs::write(here.path().join("k.job.toml"), harmless).unwrap();
    assert_eq!(ballast(&other, "run ../k.job.toml").code, 0);
    is_refused("run ../j.job.toml");
    let named = ballast(&other, "run ../j.job.toml --store ../.ballast/state.db");
    assert!(named.stderr.contains("--resume"), "{}", named.stderr);

    // One that has the job's runs needs no naming.
    assert_eq!(
        ballast(&other, "run ../j.job.toml --store .ballast/state.db").code,
        5
    );
    assert_eq!(ballast(&other, "run ../j.job.toml").code, 1);
}
