//! What is secret is neither recorded nor shown.

use std::{
    os::unix::fs::PermissionsExt,
    sync::{Arc, Mutex},
};

use tower_ballast_replay::{Job, ReplayOptions, Runner, State};
use tower_ballast_store::runs::Runs;

use crate::site::{Site, env, json, says, sha256, step, until};

const TOKEN: &str = "tok/en\"HUSH\"";

fn with(site: &Site, variables: &[(&str, &str)]) -> Runner {
    site.runner.clone().environment(env(variables))
}

async fn journal(site: &Site) -> String {
    let run = site.runner.status("last").await.unwrap();
    let entries = Runs::new(&site.database).entries(run.run_id()).await;
    entries.unwrap().concat()
}

async fn logs(runner: &Runner) -> String {
    let mut text = Vec::new();
    let logs = runner.logs("last", "a", None).await.unwrap();
    logs.write_to(&mut text).unwrap();
    String::from_utf8(text).unwrap() + &json(&logs).to_string()
}

#[tokio::test]
async fn an_unset_or_empty_secret_stops_the_run_before_any_step() {
    let site = Site::new().await;
    let job = site.job(&format!("secrets = ['TOKEN']\n{}", step("a", "true", "")));
    for variables in [&[][..], &[("TOKEN", "")]] {
        says(
            with(&site, variables).run(&job).await.unwrap_err(),
            &["TOKEN is not set"],
        );
    }
    assert_eq!(site.starts("a"), 0);
}

#[tokio::test]
async fn a_printed_secret_is_shown_nowhere_even_to_one_who_lacks_it() {
    let site = Site::new().await;
    // In the open, encoded, across the end of a long line's first piece, and across the start of the tail.
    let script = r#"echo "is $TOKEN"; echo tok%2Fen%22HU""SH%22; printf %s "$TOKEN" | base64; \
        printf "%065530d%s\n" 0 "$TOKEN"; printf "%s%01993d\n" "$TOKEN" 0 >&2; exit 1"#;
    let job = site.job(&format!("secrets = ['TOKEN']\n{}", step("a", script, "")));
    let heard = Arc::new(Mutex::new(String::new()));
    let lines = heard.clone();
    let runner = with(&site, &[("TOKEN", TOKEN)]);
    let runner = runner.on_output(move |_, line| lines.lock().unwrap().push_str(line));
    let run = runner.run(&job).await.unwrap();
    let story = site.runner.story("last").await.unwrap();
    let heard = heard.lock().unwrap().clone();
    says(&heard, &["is [secret][secret][secret]"]);
    let logs = logs(&site.runner).await;
    says(&logs, &["is [secret]\n"]);
    let stored = std::fs::read_to_string(run.folder().join("steps/a/1/stdout.log")).unwrap();
    for shown in [
        heard,
        logs,
        stored,
        run.to_string(),
        story.to_html(),
        journal(&site).await,
    ] {
        assert!(
            !shown.contains("USH") && !shown.contains("dG9rL2Vu"),
            "{shown:.300}"
        );
    }
}

#[tokio::test]
async fn a_log_that_is_not_masked_yet_is_shown_only_by_one_who_knows_the_secret() {
    let site = Site::new().await;
    let script = r#"echo "is $TOKEN"; touch $SITE/ready; sleep 600"#;
    let job = site.job(&format!("secrets = ['TOKEN']\n{}", step("a", script, "")));
    let runner = with(&site, &[("TOKEN", TOKEN)]);
    tokio::select! {
        _ = runner.run(&job) => panic!("the step never ends"),
        () = until("the step runs", || site.path("ready").exists()) => {}
    }
    says(
        site.runner.logs("last", "a", None).await.unwrap_err(),
        &["set TOKEN"],
    );
    says(logs(&runner).await, &["is [secret]\n"]);
    runner.cancel("last").await.unwrap();
    says(logs(&site.runner).await, &["is [secret]\n"]);
}

#[tokio::test]
async fn a_credential_in_a_recorded_variable_is_passed_on_as_a_secret() {
    for (name, value) in [
        ("DATABASE_URL", "postgres://ann:HUSH-7@db/x"),
        ("DSN", "host=db password=HUSH-7"),
        ("SOURCE", "https://files.example/a?sig=HUSH-7"),
        ("SLACK_TOKEN", "HUSH-7"),
    ] {
        let site = Site::new().await;
        let script = format!("echo ${name} >$SITE/got; echo wrong: HUSH''-7 >&2; exit 1");
        site.write(
            "a.sh",
            script.replace("$SITE", site.path("").to_str().unwrap()),
        );
        let job = step("a", "sh a.sh", "code = ['a.sh']");
        let job = site.job(&format!("env = ['{name}']\n{job}"));
        let run = with(&site, &[(name, value)]).run(&job).await.unwrap();
        assert_eq!(site.read("got").trim(), value);
        says(&run, &["wrong: [secret]"]);
        assert!(!journal(&site).await.contains("HUSH"), "{name}");
    }
}

#[tokio::test]
async fn a_credential_in_a_command_or_a_parameter_is_refused() {
    let site = Site::new().await;
    let job = |argument| {
        let text = format!(
            "name = 'j'\nsecrets = ['TOKEN']\nparams.p.default = 'x'\n\
             steps.a = {{ run = ['true', '{argument}'], effect = 'pure' }}"
        );
        Job::parse(&text, site.path(""))
    };
    for literal in ["postgres://ann:HUSH@db", "curl https://h/a?x=1&token=HUSH"] {
        let refusal = job(literal).unwrap_err().to_string();
        assert!(
            refusal.contains("`secrets`") && !refusal.contains("HUSH"),
            "{refusal}"
        );
    }
    for named in [
        "postgres://ann:$PW@db",
        "https://h/a?token=${TOKEN}",
        "https://h:80/a?key=7",
    ] {
        job(named).unwrap();
    }
    let job = job("{{p}}").unwrap();
    job.with_params([("p", "mysql://ann:HUSH@db")]).unwrap_err();
    let job = job.with_params([("p", TOKEN)]).unwrap();
    says(
        with(&site, &[("TOKEN", TOKEN)])
            .run(&job)
            .await
            .unwrap_err(),
        &["holds the secret TOKEN"],
    );
}

#[tokio::test]
async fn a_signed_address_is_used_but_not_recorded_and_tier_two_does_without_it() {
    use axum::{Router, extract::RawQuery, routing::get};
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let echo = get(async |RawQuery(query): RawQuery| query.unwrap_or_default());
    tokio::spawn(axum::serve(listener, Router::new().route("/a", echo)).into_future());
    let site = Site::new().await;
    let input = format!(
        "params.sig = {{}}\ninputs.x = {{ uri = 'http://{address}/a?token=HUSH1&sig={{{{sig}}}}', sha256 = '{}' }}\n",
        sha256("token=HUSH1&sig=HUSH2")
    );
    let job = input + &step("a", "[ $n != 1 ] || kill -s KILL $$", "inputs = ['x']");
    let job = site.job(&job).with_params([("sig", "HUSH2")]).unwrap();
    let run = site.runner.run(&job).await.unwrap();
    assert_eq!(
        (run.state(), &*site.tiers(&run).await),
        (State::Complete, "12")
    );
    assert!(!journal(&site).await.contains("HUSH"));
    let replay = site
        .runner
        .replay("last", ReplayOptions::new("audit"))
        .await;
    assert_eq!(replay.unwrap().state(), State::Complete);
}

#[tokio::test]
async fn logs_and_failed_work_are_private_even_in_a_folder_that_is_not() {
    let site = Site::new().await;
    std::fs::create_dir(site.path("state.jobs")).unwrap();
    let run = site
        .run(&step("a", "echo data >out/o; exit 1", "outputs = ['o']"))
        .await;
    let mode = run
        .folder()
        .join("steps")
        .metadata()
        .unwrap()
        .permissions()
        .mode();
    assert_eq!(mode & 0o777, 0o700);
}
