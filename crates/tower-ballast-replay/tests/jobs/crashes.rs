//! The runner is a second copy of this program, which is sent `SIGKILL`.

use std::{os::unix::process::ExitStatusExt, path::Path, process::Stdio};

use rustix::process::{Signal, getpid, kill_process};
use tokio::process::{Child, Command};
use tower_ballast_replay::{Job, Outcome, ReplayOptions, State};

use crate::site::{Site, is_alive, lineage, open, step, until};

const ORDERS: &str = "BALLAST_TEST_VICTIM";

/// Starts the current test again, as a runner that does `command` and dies on storing `event`.
fn victim(site: &Site, command: &str, event: &str) -> Child {
    let mut victim = Command::new(std::env::current_exe().unwrap());
    victim
        .args(["--exact", std::thread::current().name().unwrap()])
        .stdout(Stdio::null())
        .kill_on_drop(true);
    victim
        .env(
            ORDERS,
            format!("{command}\n{event}\n{}", site.path("").display()),
        )
        .spawn()
        .unwrap()
}

async fn crash(site: &Site, command: &str, event: &str) {
    assert_eq!(
        victim(site, command, event).wait().await.unwrap().signal(),
        Some(9),
        "{event}"
    );
}

/// Every test here starts with this, which in a victim never returns.
async fn obey_orders() {
    let Ok(orders) = std::env::var(ORDERS) else {
        return;
    };
    let [command, event, folder] = orders.splitn(3, '\n').collect::<Vec<_>>()[..] else {
        panic!("{orders}")
    };
    let (folder, event) = (Path::new(folder), event.to_owned());
    let runner = open(folder).await.1.on_progress(move |progress| {
        if progress.to_string().starts_with(&event) {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
    });
    let report = match command {
        "run" => {
            runner
                .run(&Job::load(folder.join("test.job.toml")).unwrap())
                .await
        }
        "resume" => runner.resume("last").await,
        "replay" => runner.replay("last", ReplayOptions::new("test")).await,
        _ => runner.rollback("last").await,
    };
    panic!("not killed: {report:?}");
}

#[tokio::test]
async fn sigkill_in_each_replay_state_resumes_and_no_step_runs_twice() {
    obey_orders().await;
    let steps = step("a", "echo same >out/o", "outputs = ['o']")
        + &step("b", "cp in/a/o out/o", "after = ['a']\noutputs = ['o']");
    for (event, state) in [
        ("working on", State::Pending),
        ("SNAPSHOT", State::Snapshot),
        ("VALIDATE", State::Validate),
        ("EXECUTE", State::Execute),
        ("a: finished", State::Execute),
        ("b: attempt 1", State::Execute),
        ("VERIFY", State::Verify),
        ("COMPLETE", State::Complete),
    ] {
        let site = Site::new().await;
        site.run(&steps).await;
        crash(&site, "replay", event).await;
        assert_eq!(site.runner.status("last").await.unwrap().state(), state);
        let replay = site.runner.resume("last").await.unwrap();
        assert_eq!(
            site.moves(replay.run_id()).await,
            "SNAPSHOT VALIDATE EXECUTE VERIFY COMPLETE",
            "{event}"
        );
        assert_eq!(
            (replay.delta_ok(), site.starts("a"), site.starts("b")),
            (Some(true), 2, 2),
            "{event}"
        );
        assert_eq!(lineage(&replay).len(), 6, "{event}");
    }
}

#[tokio::test]
async fn sigkill_while_failing_escalating_or_rolling_back_resumes() {
    obey_orders().await;
    let counter = step("a", "echo $n >out/o", "outputs = ['o']");
    for event in ["FAIL", "ESCALATE"] {
        let site = Site::new().await;
        site.run(&counter).await;
        site.run(&counter).await;
        crash(&site, "replay", event).await;
        let replay = site.runner.resume("last").await.unwrap();
        assert_eq!((replay.outcome(), site.starts("a")), (Outcome::Diverged, 3));

        site.runner.rollback("last").await.unwrap();
        site.approve(&replay).await;
        crash(&site, "rollback", "ROLLBACK").await;
        assert_eq!(
            site.read("site/current/a/o"),
            "2\n",
            "the move is stored before it is acted on"
        );
        assert_eq!(
            site.runner.rollback("last").await.unwrap().outcome(),
            Outcome::RolledBack
        );
        assert_eq!(site.read("site/current/a/o"), "1\n");
    }
}

#[tokio::test]
async fn a_killed_runner_takes_its_children_with_it_and_resumes_by_effect() {
    obey_orders().await;
    for (effect, outcome, starts) in [
        ("pure", Outcome::Complete, 2),
        ("irreversible", Outcome::Unknown, 1),
    ] {
        let site = Site::new().await;
        let hang = "[ $n = 2 ] && exit; sleep 600 & echo $! >$SITE/child; touch $SITE/ready; wait";
        site.job(
            &(step("a", "true", "")
                + &step("b", hang, &format!("after = ['a']\neffect = '{effect}'"))),
        );
        let mut runner = victim(&site, "run", "never");
        until("the step runs", || site.path("ready").exists()).await;
        runner.kill().await.unwrap();
        until("its processes are gone", || {
            !is_alive(&site.read("child")) && !is_alive(&site.read("b.starts"))
        })
        .await;

        let run = site.runner.resume("last").await.unwrap();
        assert_eq!(
            (run.outcome(), site.starts("a"), site.starts("b")),
            (outcome, 1, starts)
        );
        assert_eq!(
            site.tiers(&run).await,
            if starts == 2 { "111" } else { "11" }
        );
    }
}

/// Brief steps pass one process group on, but never one in which a process is left.
#[tokio::test]
async fn what_brief_steps_leave_is_killed_and_a_later_step_still_dies_with_its_runner() {
    obey_orders().await;
    let site = Site::new().await;
    let leaves = "sleep 600 >/dev/null 2>&1 & echo $! >$SITE/orphan";
    let hangs = "echo $$ >$SITE/last; touch $SITE/ready; exec sleep 600";
    let steps = step("a", "true", "")
        + &step("b", leaves, "after = ['a']")
        + &step("c", "true", "after = ['b']")
        + &step("d", hangs, "after = ['c']");
    site.job(&steps);
    let mut runner = victim(&site, "run", "never");
    until("the last step runs", || site.path("ready").exists()).await;
    until("the orphan is gone", || !is_alive(&site.read("orphan"))).await;
    assert!(is_alive(&site.read("last")));
    runner.kill().await.unwrap();
    until("the step is gone", || !is_alive(&site.read("last"))).await;
}

#[tokio::test]
async fn an_approved_irreversible_step_runs_at_most_once_wherever_its_replay_is_killed() {
    obey_orders().await;
    for (event, outcome, starts) in [
        ("EXECUTE", Outcome::Complete, 2),
        ("pay: attempt 1", Outcome::Unknown, 1),
        ("pay: finished", Outcome::Complete, 2),
        ("VERIFY", Outcome::Complete, 2),
    ] {
        let site = Site::new().await;
        let run = site
            .run(&step("pay", "true", "effect = 'irreversible'"))
            .await;
        site.approve(&site.replay(&run).await).await;
        crash(&site, "replay", event).await;
        assert_eq!(
            (
                site.runner.resume("last").await.unwrap().outcome(),
                site.starts("pay")
            ),
            (outcome, starts),
            "{event}"
        );
    }
}

#[tokio::test]
async fn a_run_killed_while_failing_opens_one_replay_request() {
    obey_orders().await;
    let site = Site::new().await;
    site.job(&step("a", "exit 1", ""));
    crash(&site, "run", "FAIL").await;
    let run = site.runner.resume("last").await.unwrap();
    let story = crate::site::json(&site.runner.story(run.run_id()).await.unwrap());
    assert_eq!(
        (story["replays"].as_array().unwrap().len(), site.starts("a")),
        (1, 1)
    );
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_killed_runner_takes_along_processes_that_left_the_group() {
    obey_orders().await;
    let site = Site::new().await;
    let hang = "timeout 300 sh -c 'echo $$ >$SITE/stray; touch $SITE/ready; exec sleep 300'; touch $SITE/went-on";
    site.job(&step("a", hang, ""));
    let mut runner = victim(&site, "run", "never");
    until("the step runs", || site.path("ready").exists()).await;
    runner.kill().await.unwrap();
    until("its processes are gone", || {
        !is_alive(&site.read("stray")) && !is_alive(&site.read("a.starts"))
    })
    .await;
    assert!(!site.path("went-on").exists());
}

#[tokio::test]
async fn starting_the_same_job_again_does_not_repeat_an_effect_that_may_have_happened() {
    obey_orders().await;
    let site = Site::new().await;
    site.write("order", "1");
    let pay = step("pay", "true", "effect = 'irreversible'\ninputs = ['order']");
    let job = site.job(&format!("inputs.order.path = 'order'\n{pay}"));
    crash(&site, "run", "pay: attempt 1").await;
    let lost = site.runner.status("last").await.unwrap();
    for _ in ["as the crash left it", "once it is UNKNOWN"] {
        crate::site::says(
            site.runner.run(&job).await.unwrap_err(),
            &["`pay` may have happened", lost.run_id()],
        );
        site.runner.resume("last").await.unwrap();
    }
    assert_eq!(site.starts("pay"), 0);

    site.write("order", "2");
    let insisting = site.runner.clone().despite(lost.run_id());
    crate::site::says(
        insisting.run(&job).await.unwrap_err(),
        &["may have happened"],
    );
}

#[tokio::test]
async fn a_replay_on_other_terms_waits_for_an_effect_that_a_crash_left_in_doubt() {
    obey_orders().await;
    let site = Site::new().await;
    let run = site
        .run(&step("pay", "true", "effect = 'irreversible'"))
        .await;
    let first = site.replay(&run).await;
    site.approve(&first).await;
    crash(&site, "replay", "pay: attempt 1").await;
    let other = ReplayOptions::new("again").from_step("pay");
    let next = site.runner.replay(run.run_id(), other).await.unwrap();
    assert_eq!(
        (next.run_id(), next.outcome()),
        (first.run_id(), Outcome::Unknown)
    );
}

#[tokio::test]
async fn stopping_the_runner_spends_no_tier_and_forgives_no_failure() {
    obey_orders().await;
    let site = Site::new().await;
    site.write("data", "1");
    let flaky = step("a", "[ $n = 4 ] || exit 75", "inputs = ['data']");
    site.job(&format!("inputs.data.path = 'data'\n{flaky}"));
    crash(&site, "run", "a: attempt").await;
    for event in [
        "a: attempt",
        "a: exited",
        "a: attempt",
        "a: attempt 7",
        "a: attempt",
    ] {
        crash(&site, "resume", event).await;
    }
    let run = site.runner.resume("last").await.unwrap();
    assert_eq!((run.state(), site.starts("a")), (State::Complete, 4));
    assert_eq!(
        (&*site.tiers(&run).await, &*site.errors(&run).await),
        ("111111222", "")
    );
    for attempt in run.folder().join("steps/a").read_dir().unwrap() {
        assert!(!attempt.unwrap().path().join("work/in").exists());
    }
}
