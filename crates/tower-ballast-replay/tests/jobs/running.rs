use std::{num::NonZeroUsize, time::Duration};

use tower_ballast_replay::{Attempt, ErrorKind, Executor, Exit, Runner, State};
use tower_ballast_store::runs::Runs;

use crate::site::{Site, env, json, says, step, until};

#[tokio::test]
async fn independent_steps_run_at_the_same_time_and_followers_see_their_outputs() {
    let site = Site::new().await;
    let meet = |me: &str, other| {
        let script = format!(
            "until [ -e $SITE/{other}.starts ]; do sleep 0.01; done; mkdir -p out/d/e; echo {me} >out/d/e/f"
        );
        step(me, &script, "outputs = ['d']\ntimeout = '2m'")
    };
    let both = step(
        "both",
        "cat in/a/d/e/f in/b/d/e/f >out/sub/o",
        "after = ['a', 'b']\noutputs = ['sub/o']",
    );
    let run = site.run(&(meet("a", "b") + &meet("b", "a") + &both)).await;
    assert_eq!(site.tiers(&run).await, "111");
    assert_eq!(site.read("site/current/both/sub/o"), "a\nb\n");
}

#[tokio::test]
async fn no_more_steps_run_at_once_than_allowed() {
    let site = Site::new().await;
    let steps = ["a", "b", "c"].map(|name| {
        step(
            name,
            "mkdir $SITE/busy && sleep 0.05 && rmdir $SITE/busy",
            "",
        )
    });
    let run = site
        .runner
        .clone()
        .parallel(NonZeroUsize::MIN)
        .run(&site.job(&steps.concat()))
        .await
        .unwrap();
    assert_eq!(run.state(), State::Complete);
}

#[tokio::test]
async fn steps_get_only_listed_variables_and_secrets_are_never_recorded() {
    let site = Site::new().await;
    let with = |zone, token| {
        site.runner
            .clone()
            .environment(env(&[("TZ", zone), ("API_TOKEN", token), ("OTHER", "x")]))
    };
    let script = "echo $TZ/$OTHER >out/o; echo $API_TOKEN >>$SITE/tokens";
    let job = site.job(&format!(
        "env = ['TZ']\nsecrets = ['API_TOKEN']\n{}",
        step("a", script, "outputs = ['o']")
    ));
    let run = with("UTC", "hunter2").run(&job).await.unwrap();
    assert_eq!(site.read("site/current/a/o"), "UTC/\n");
    assert!(
        !Runs::new(&site.database)
            .entries(run.run_id())
            .await
            .unwrap()
            .concat()
            .contains("hunter2")
    );

    let replay = with("CET", "rotated")
        .replay("last", tower_ballast_replay::ReplayOptions::new("why"))
        .await
        .unwrap();
    assert_eq!(
        (replay.delta_ok(), site.read("tokens").as_str()),
        (Some(true), "hunter2\nrotated\n")
    );
}

#[tokio::test]
async fn two_runners_cannot_own_one_run() {
    let site = Site::new().await;
    let job = site.job(&step("a", "until [ -e $SITE/go ]; do sleep 0.01; done", ""));
    let intrude = async {
        until("the step runs", || site.starts("a") == 1).await;
        let elsewhere =
            Runner::new(&site.database, site.path("another-machine")).environment(env(&[]));
        for runner in [&site.runner, &elsewhere] {
            assert_eq!(
                runner.resume("last").await.unwrap_err().kind(),
                ErrorKind::Busy
            );
        }
        site.write("go", "");
    };
    let (run, ()) = tokio::join!(site.runner.run(&job), intrude);
    assert_eq!(
        (run.unwrap().state(), site.starts("a")),
        (State::Complete, 1)
    );
}

#[tokio::test]
async fn a_runner_that_lost_its_lease_records_and_publishes_nothing_more() {
    let site = Site::new().await;
    let job = site.job(&step("a", "until [ -e $SITE/go ]; do sleep 0.01; done", ""));
    let take_over = async {
        until("the step runs", || site.starts("a") == 1).await;
        let run = site.runner.status("last").await.unwrap();
        let holder = std::fs::read_to_string(run.folder().join("lock")).unwrap();
        Runs::new(&site.database)
            .claim(run.run_id(), &holder, Duration::from_secs(60))
            .await
            .unwrap()
            .unwrap();
        site.write("go", "");
    };
    let (run, ()) = tokio::join!(site.runner.run(&job), take_over);
    says(run.unwrap_err(), &["another runner has taken it over"]);
    assert!(!site.path("site/current").exists());
    assert_eq!(
        json(&site.runner.story("last").await.unwrap())["steps"][0]["status"],
        "interrupted"
    );
}

#[tokio::test]
async fn a_failed_publish_is_resumed_without_running_steps_again() {
    let site = Site::new().await;
    site.write("site", "a file in the way");
    says(
        site.runner
            .run(&site.job(&step("a", "true", "")))
            .await
            .unwrap_err(),
        &["cannot publish", "resuming"],
    );
    std::fs::remove_file(site.path("site")).unwrap();
    assert_eq!(
        (
            site.runner.resume("last").await.unwrap().state(),
            site.starts("a")
        ),
        (State::Complete, 1)
    );
}

#[tokio::test]
async fn another_executor_runs_the_commands_and_a_lost_node_is_tier_two() {
    struct Cluster;

    #[async_trait::async_trait]
    impl Executor for Cluster {
        async fn execute(&self, command: &[String], attempt: &Attempt) -> Exit {
            if attempt.folder().ends_with("1/work") {
                return Exit::Lost("the node was preempted".into());
            }
            std::fs::write(attempt.output("o"), command.join(" ")).unwrap();
            Exit::Code(0)
        }
    }

    let site = Site::new().await;
    let job = site.job("steps.a = { run = ['remote', 'work'], outputs = ['o'] }");
    let run = site
        .runner
        .clone()
        .executor(Cluster)
        .run(&job)
        .await
        .unwrap();
    assert_eq!(
        (
            site.tiers(&run).await.as_str(),
            site.read("site/current/a/o").as_str()
        ),
        ("12", "remote work")
    );
}

#[tokio::test]
async fn the_runners_futures_are_small_and_can_be_spawned() {
    fn size(future: impl Future + Send) -> usize {
        size_of_val(&future)
    }
    let site = Site::new().await;
    let (runner, job) = (
        &site.runner,
        site.job("steps.a = { run = ['true'], effect = 'pure' }"),
    );
    let options = tower_ballast_replay::ReplayOptions::new("why");
    let sizes = [
        size(runner.run(&job)),
        size(runner.replay("last", options)),
        size(runner.rollback("last")),
        size(runner.check("last")),
        size(runner.story("last")),
    ];
    assert!(sizes.iter().all(|size| *size < 24 << 10), "{sizes:?}");
}

#[tokio::test]
async fn a_newer_journal_is_refused() {
    let site = Site::new().await;
    Runs::new(&site.database)
        .create("future", "job", None, "EXECUTE", r#"{"format": 4}"#)
        .await
        .unwrap();
    says(
        site.runner.status("future").await.unwrap_err(),
        &["format 4", "upgrade"],
    );
}

#[tokio::test]
async fn an_output_that_could_never_be_published_fails_its_step() {
    let site = Site::new().await;
    let writes = |name| {
        step(
            "a",
            &format!("mkdir out/d; touch out/d/{name}"),
            "outputs = ['d']",
        )
    };
    says(
        site.run(&writes("take#1")).await,
        &["ESCALATE", "d/take#1", "rename it"],
    );
    assert_eq!(
        site.run(&writes("take#1.wav")).await.state(),
        State::Complete
    );
}

#[tokio::test]
async fn a_steps_lines_come_while_it_runs_and_its_time_is_told() {
    let site = Site::new().await;
    let lines = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let (heard, go) = (lines.clone(), site.path("go"));
    let runner = site.runner.clone().on_output(move |attempt, line| {
        heard
            .lock()
            .unwrap()
            .push(format!("{} {line:.8}", attempt.step()));
        std::fs::write(&go, "").unwrap();
    });
    let script = r"echo warned >&2; until [ -e $SITE/go ]; do sleep 0.01; done; sleep 0.1; printf '\033[2J\r\n%070000d' 0";
    let run = runner.run(&site.job(&step("a", script, ""))).await.unwrap();
    assert_eq!(
        *lines.lock().unwrap(),
        ["a warned", r"a \u{1b}[2", "a 00000000", "a 00000000"]
    );
    let story = crate::site::json(&site.runner.story(run.run_id()).await.unwrap());
    let [step, whole] =
        [&story["steps"][0], &story].map(|told| told["duration_ms"].as_u64().unwrap());
    assert!((100..=whole).contains(&step), "{story}");
}

#[tokio::test]
async fn a_failure_holds_back_only_the_steps_that_depend_on_it() {
    let site = Site::new().await;
    let steps = step("a_train", "exit 1", "")
        + &step("b_evaluate", "true", "after = ['a_train']")
        + &step("c_pay", "exit 1", "effect = 'irreversible'")
        + &step("d_export", "true", "")
        + &step("e_upload", "true", "after = ['d_export']");
    let one_by_one = site.runner.clone().parallel(NonZeroUsize::MIN);
    let run = one_by_one.run(&site.job(&steps)).await.unwrap();
    assert_eq!(
        ["b_evaluate", "d_export", "e_upload"].map(|name| site.starts(name)),
        [0, 1, 1]
    );
    assert_eq!(json(&run)["failed_steps"], json(&["a_train", "c_pay"]));
    assert!(!site.path("site/current").exists());
}

#[tokio::test]
async fn a_step_is_told_its_run_its_attempt_and_its_deadline() {
    let site = Site::new().await;
    let script = "[ $n = 2 ] || exit 75; echo $BALLAST_RUN_ID $BALLAST_STEP $BALLAST_ATTEMPT >out/o; \
                  echo $((${BALLAST_DEADLINE%.*} - $(date +%s))) >out/left";
    let steps = step("a", script, "outputs = ['o', 'left']\ntimeout = '1h'")
        + "[steps.b]\ncall = 'b'\neffect = 'pure'";
    let runner = site.runner.clone().function("b", |_| async {
        let deadline = tower_ballast::Context::current().deadline();
        Ok(deadline.map(drop).ok_or("no deadline")?)
    });
    let run = runner.run(&site.job(&steps)).await.unwrap();
    let id = run.run_id();
    assert_eq!(site.read("site/current/a/o"), format!("{id} a {id}.a.2\n"));
    let left: u32 = site.read("site/current/a/left").trim().parse().unwrap();
    assert!((3400..=3600).contains(&left), "{left}");
}

#[tokio::test]
async fn a_stopped_step_cleans_up_before_its_next_attempt_starts() {
    let site = Site::new().await;
    let script = "[ $n = 2 ] && exec cp $SITE/cleaned out/o; \
                  trap 'sleep 0.3; echo once >>$SITE/cleaned; exit 1' TERM; touch $SITE/ready; sleep 600 & wait";
    let job = site.job(&step("a", script, "outputs = ['o']"));
    tokio::select! {
        _ = site.runner.run(&job) => panic!("the step never ends"),
        () = until("the step runs", || site.path("ready").exists()) => {}
    }
    site.runner.resume("last").await.unwrap();
    assert_eq!(site.read("site/current/a/o"), "once\n");
}

#[tokio::test]
async fn a_client_in_a_step_gives_up_at_the_steps_deadline() {
    const NAME: &str = "running::a_client_in_a_step_gives_up_at_the_steps_deadline";
    if std::env::var_os("BALLAST_STEP").is_some() {
        let policy = "timeout = { attempt = '5h', total = '5h' }";
        let policies = tower_ballast::policy::PolicySet::parse("client", policy).unwrap();
        let client = tower_ballast::Policies::from(policies);
        let client = client.service("client").unwrap();
        tokio::time::pause();
        let start = tokio::time::Instant::now();
        let call = client.call::<()>();
        let never = std::future::pending::<Result<(), std::io::Error>>;
        call.run(never).await.unwrap_err();
        return std::fs::write("out/waited", start.elapsed().as_secs().to_string()).unwrap();
    }
    let site = Site::new().await;
    let this = std::env::current_exe().unwrap();
    let script = format!("'{}' --exact {NAME}", this.display());
    site.run(&step("a", &script, "outputs = ['waited']\ntimeout = '1h'"))
        .await;
    let waited: u32 = site.read("site/current/a/waited").parse().unwrap();
    assert!((3400..=3600).contains(&waited), "{waited}");
}

#[tokio::test]
async fn steps_whose_events_share_commits_are_each_recorded_once() {
    let site = Site::new().await;
    let steps = (0..40).map(|n| {
        step(
            &format!("s{n}"),
            &format!("echo {n} >out/o"),
            "outputs = ['o']",
        )
    });
    let many = site.runner.clone().parallel(NonZeroUsize::MAX);
    let run = many
        .run(&site.job(&String::from_iter(steps)))
        .await
        .unwrap();
    assert_eq!(site.tiers(&run).await, "1".repeat(40));
    assert_eq!(site.errors(&run).await, "");
    for n in 0..40 {
        assert_eq!(site.read(&format!("site/current/s{n}/o")), format!("{n}\n"));
    }
}
