use std::{fs, time::Duration};

use tower_ballast_replay::State;

use crate::site::{Site, env, json, lineage, says, step};

fn chain() -> String {
    "reuse = true\nenv = ['MODE']\ninputs.data.path = 'data'\n".to_owned()
        + &step(
            "a",
            "sort in/data >out/o",
            "inputs = ['data']\ncode = ['code']\noutputs = ['o']",
        )
        + &step(
            "b",
            "cat in/a/o in/a/o >out/o",
            "after = ['a']\noutputs = ['o']",
        )
}

async fn site() -> Site {
    let site = Site::new().await;
    site.write("data", "x\ny\n");
    site.write("code", "1");
    site
}

fn starts(site: &Site) -> [usize; 2] {
    [site.starts("a"), site.starts("b")]
}

#[tokio::test]
async fn every_record_names_the_run_that_really_made_a_reused_output() {
    let site = site().await;
    let first = site.run(&chain()).await;
    site.run(&chain()).await;
    let third = site.run(&chain()).await;
    assert_eq!(starts(&site), [1, 1]);
    let told = &json(&site.runner.story(third.run_id()).await.unwrap())["steps"][1];
    let statement: serde_json::Value = site
        .read("site/current/.provenance.intoto.json")
        .parse()
        .unwrap();
    assert_eq!(told["status"], "reused");
    for named in [
        &told["reused_from"],
        &lineage(&third)[1]["run"]["facets"]["ballast_step"]["reusedFrom"],
        &statement["predicate"]["buildDefinition"]["internalParameters"]["reusedFrom"]["b"],
    ] {
        assert_eq!(named, first.run_id());
    }
    assert_eq!(site.errors(&third).await, "");

    assert_eq!(json(&site.replay(&third).await)["steps_matched"], 2);
    let fresh = site.runner.clone().fresh(true);
    fresh.run(&site.job(&chain())).await.unwrap();
    assert_eq!(starts(&site), [3, 3]);
}

#[tokio::test]
async fn a_step_runs_again_if_anything_about_it_changes_and_later_ones_only_if_its_output_does() {
    let site = site().await;
    site.run(&chain()).await;
    site.write("data", "y\nx\n");
    site.run(&chain()).await;
    assert_eq!(starts(&site), [2, 1], "an input");
    site.write("code", "2");
    site.run(&chain()).await;
    assert_eq!(starts(&site), [3, 1], "code");
    site.run(&chain().replace("sort", "sort -r")).await;
    assert_eq!(starts(&site), [4, 2], "the command, and so the output");
    site.run(
        &chain()
            .replacen("['o']", "['o', './o']", 1)
            .replacen("['o']", "[]", 1),
    )
    .await;
    assert_eq!(starts(&site), [4, 3], "the declared outputs");
    let other = site.runner.clone().environment(env(&[("MODE", "fast")]));
    other.run(&site.job(&chain())).await.unwrap();
    assert_eq!(starts(&site), [5, 4], "a recorded variable");
}

#[tokio::test]
async fn only_a_pure_command_that_succeeded_is_reused_and_only_if_the_job_asks() {
    for (top, script, settings) in [
        ("", "true", ""),
        ("reuse = true", "false", ""),
        ("reuse = true", "true", "effect = 'capture'"),
        ("reuse = true", "true", "effect = 'repeatable'"),
        ("reuse = true", "true", "effect = 'irreversible'"),
    ] {
        let (site, job) = (
            Site::new().await,
            format!("{top}\n{}", step("a", script, settings)),
        );
        site.run(&job).await;
        site.run(&job).await;
        assert_eq!(site.starts("a"), 2, "{job}");
    }
}

#[tokio::test]
async fn a_damaged_snapshot_or_note_means_running_again() {
    let site = site().await;
    site.run(&chain()).await;
    fs::write(site.snapshot("x\ny\nx\ny\n"), "X\nY\nX\nY\n").unwrap();
    site.run(&chain()).await;
    assert_eq!(
        (starts(&site), &*site.read("site/current/b/o")),
        ([1, 2], "x\ny\nx\ny\n")
    );

    for note in site.path("state.jobs/cache/1/steps").read_dir().unwrap() {
        fs::write(note.unwrap().path(), "{").unwrap();
    }
    assert_eq!(
        (site.run(&chain()).await.state(), starts(&site)),
        (State::Complete, [2, 3])
    );
}

#[tokio::test]
async fn damage_that_leaves_no_trace_in_a_files_times_is_still_never_published() {
    let site = site().await;
    site.run(&chain()).await;
    let snapshot = site.snapshot("x\ny\nx\ny\n");
    let modified = snapshot.metadata().unwrap().modified().unwrap();
    fs::write(&snapshot, "X\nY\nX\nY\n").unwrap();
    fs::File::open(&snapshot)
        .unwrap()
        .set_modified(modified)
        .unwrap();
    says(
        site.runner.run(&site.job(&chain())).await.unwrap_err(),
        &["b/o", "is corrupt"],
    );
    site.run(&chain()).await;
    assert_eq!(
        (starts(&site), &*site.read("site/current/b/o")),
        ([1, 2], "x\ny\nx\ny\n")
    );
}

#[tokio::test]
async fn an_edit_is_noticed_although_it_keeps_the_size_and_the_modification_time() {
    let site = site().await;
    let noted = || {
        let notes = site.path("state.jobs/cache/1/files").read_dir();
        notes
            .into_iter()
            .flatten()
            .flatten()
            .any(|note| fs::read_to_string(note.path()).unwrap().contains("/data\""))
    };
    while {
        site.run(&chain()).await;
        !noted()
    } {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let modified = site.path("data").metadata().unwrap().modified().unwrap();
    site.write("data", "p\nq\n");
    fs::File::open(site.path("data"))
        .unwrap()
        .set_modified(modified)
        .unwrap();
    site.run(&chain()).await;
    assert_eq!(site.read("site/current/a/o"), "p\nq\n");
}

#[tokio::test]
async fn an_output_with_a_second_name_cannot_change_its_snapshot() {
    let site = Site::new().await;
    let script = "echo first >out/o; ln out/o $SITE/kept; echo twice >out/p; ln -s p out/q";
    let run = site
        .run(&step("a", script, "outputs = ['o', 'p', 'q']"))
        .await;
    site.write("kept", "later\n");
    assert_eq!(
        fs::read_to_string(site.snapshot("first\n")).unwrap(),
        "first\n"
    );
    assert_eq!(
        (&*site.read("site/current/a/q"), &*site.errors(&run).await),
        ("twice\n", "")
    );
}

#[tokio::test]
async fn another_value_of_a_secret_is_another_account() {
    let site = Site::new().await;
    let export = step("a", "echo ${TOKEN%-*} >out/o", "outputs = ['o']");
    let job = site.job(&format!("reuse = true\nsecrets = ['TOKEN']\n{export}"));
    for (token, rows) in [
        ("acme-1", "acme\n"),
        ("zenith-2", "zenith\n"),
        ("acme-1", "acme\n"),
    ] {
        let runner = site.runner.clone().environment(env(&[("TOKEN", token)]));
        runner.run(&job).await.unwrap();
        assert_eq!(site.read("site/current/a/o"), rows);
    }
    assert_eq!(site.starts("a"), 2);
}

#[tokio::test]
async fn what_tools_leave_beside_code_and_new_file_times_run_nothing_again() {
    let site = site().await;
    site.write("src/lib.py", "X = 1");
    let job = chain().replace("['code']", "['src']");
    site.run(&job).await;
    site.write("src/__pycache__/lib.cpython-313.pyc", "compiled");
    site.write("src/lib.py", "X = 1");
    site.write("data", "x\ny\n");
    site.run(&job).await;
    assert_eq!(starts(&site), [1, 1]);
}

#[tokio::test]
async fn an_output_that_was_rolled_back_or_diverged_is_not_reused_whichever_run_made_it() {
    let job = "reuse = true\n".to_owned() + &step("a", "cat $SITE/tool >out/o", "outputs = ['o']");
    for is_rolled_back in [true, false] {
        let site = Site::new().await;
        site.write("tool", "bad");
        site.run(&job).await;
        let reusing = site.run(&job).await;
        assert_eq!(site.starts("a"), 1);
        site.write("tool", "good");
        match is_rolled_back {
            true => assert_eq!(site.roll_back(&reusing).await.state(), State::Rollback),
            false => assert_eq!(site.replay(&reusing).await.delta_ok(), Some(false)),
        }
        site.run(&job).await;
        assert_eq!(site.read("site/current/a/o"), "good");
    }
}

#[tokio::test]
async fn what_a_step_is_told_of_itself_is_never_taken_from_another() {
    let site = Site::new().await;
    let telling = |name, what| {
        format!(
            "steps.{name} = {{ run = ['sh', '-c', 'printf $BALLAST_{what} >out/o'], outputs = ['o'] }}\n"
        )
    };
    let steps = [
        telling("north", "STEP"),
        telling("south", "STEP"),
        telling("id", "RUN_ID"),
    ];
    for _ in 0..2 {
        let run = site.run(&format!("reuse = true\n{}", steps.concat())).await;
        let made = ["north", "south", "id"].map(|it| site.read(&format!("site/current/{it}/o")));
        assert_eq!(made, ["north", "south", run.run_id()]);
    }
}
