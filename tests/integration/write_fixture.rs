//! Writes `tests/fixtures/VERSION` through the real code. See `docs/testing.md`.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use ballast_tests::{Postgres, Slurm, ballast, wait_until};
use http::{Request, Response};
use serde_json::json;
use tokio::sync::Notify;
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::governance::{CedarRules, Digest, Entry, Ledger};
use tower_ballast::http::{Body, Http};
use tower_ballast::idempotency::{Claim, Ending, Fingerprint, Key, Store};
use tower_ballast::{Context, GovernanceLayer, Policies};
use tower_ballast_replay::{Cleanup, Job, ReplayOptions, Resolution, Runner};
use tower_ballast_store::outbox::{Message, Outbox, Relay};
use tower_ballast_store::{ConsentStore, Database, KeyStore, LedgerStore};

/// The release that the fixture is for.
const VERSION: &str = "0.3.0";
/// A journal records its job's folder, so the work is done in one that is nobody's own.
const SITE: &str = "/srv/ballast-fixture";
const YEAR: Duration = Duration::from_hours(365 * 24);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL, Slurm, and the right to create /srv/ballast-fixture"]
async fn write_the_fixture_of_this_version() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../fixtures")
        .join(VERSION);
    fs::create_dir(&fixture).expect("a fixture is never written twice");

    let server = Postgres::start();
    fill(&server.url()).await;
    fs::write(fixture.join("postgres.sql"), dump(&server)).unwrap();
    fs::remove_dir_all(SITE).unwrap();

    fill(&format!("{SITE}/state.db")).await;
    let mut copy = Command::new("cp");
    copy.current_dir(SITE)
        .args(["-RP", "state.db", "state.jobs", "site", "daily"]);
    assert!(copy.arg(fixture).status().unwrap().success());
    fs::remove_dir_all(SITE).unwrap();
}

async fn fill(location: &str) {
    fs::create_dir(SITE).unwrap();
    let database = Database::open(location).await.unwrap();
    let ledger = LedgerStore::new(&database);
    ledger.append(Entry::new("retry")).await.unwrap();
    tokio::time::sleep(Duration::from_millis(10)).await;
    assert_eq!(ledger.prune(Duration::ZERO, None).await.unwrap(), Ok(1));
    results(&database).await;
    other_keys(&database).await;
    consent(&database).await;
    outbox(&database).await;
    let runner = Runner::new(&database, format!("{SITE}/state.jobs"))
        .environment([("PATH", "/usr/bin:/bin")]);
    releases(&runner).await;
    troubles(&runner).await;
    partitions(&runner).await;
    left_in_slurm(location);
    paused(&runner).await;
    results_with_terms(&database).await;
    message_with_trail(&database).await;
    database.close().await;
}

async fn results(database: &Database) {
    let policy = "idempotency.scope = 'header:x-tenant'\ngovernance.audit = 'all'";
    let policies = Policies::parse("orders", policy)
        .unwrap()
        .with_store(KeyStore::new(database))
        .with_ledger(LedgerStore::new(database));
    let orders = policies.service("orders").unwrap();
    let handler = service_fn(|_: Request<Body>| async {
        let head = Response::builder()
            .status(201)
            .header("location", "/orders/1");
        head.header("x-name", &b"caf\xe9"[..])
            .body(Body::from(&b"made\n\xff"[..]))
    });
    let request = Request::post("/orders?draft=0")
        .header("x-tenant", "north")
        .header("idempotency-key", "http")
        .body(Body::from("rope"));
    let server = orders.http_server().layer(handler);
    assert_eq!(
        server.oneshot(request.unwrap()).await.unwrap().status(),
        201
    );

    let call = orders
        .call()
        .operation("invoice")
        .scope("north")
        .input("rope");
    let invoice = || async { io::Result::Ok(json!({ "invoice": 7 })) };
    call.run_once("json", invoice).await.unwrap();
    policies.shutdown().await;
}

async fn other_keys(database: &Database) {
    let keys = KeyStore::new(database);
    for (name, ending) in [
        ("running", None),
        ("too-large", Some(Ending::TooLarge)),
        ("no-result", Some(Ending::NoResult)),
        ("unknown", Some(Ending::Unknown)),
        ("released", Some(Ending::Released)),
        ("purged", Some(Ending::json(&"personal"))),
    ] {
        let mut claim = Claim::new(Key::new("orders", "north", name), Fingerprint::of([name]));
        claim.lease = Duration::from_hours(1);
        claim.subject = (name == "purged").then(|| "subject-3".into());
        keys.claim(&claim).await.unwrap();
        if let Some(ending) = ending {
            assert!(keys.settle(&claim, ending).await.unwrap());
        }
    }
}

async fn consent(database: &Database) {
    let consent = ConsentStore::new(database);
    consent.grant("subject-1", None, None).await.unwrap();
    consent.revoke("subject-1", Some("ads")).await.unwrap();
    consent
        .grant("subject-2", Some("study"), Some(YEAR))
        .await
        .unwrap();
    consent.grant("subject-3", None, None).await.unwrap();
    assert_eq!(consent.revoke("subject-3", None).await.unwrap(), 1);
}

/// A dead message, one held behind it, and one that is due.
async fn outbox(database: &Database) {
    let send = async |partition: &str, payload: &[u8]| {
        let mut transaction = database.transaction().await.unwrap();
        let message =
            async { Message::new("receipts", partition, payload).with_metadata("form", "short") };
        let context = Context::current()
            .with_run_id("run-1")
            .with_subject("subject-1");
        transaction.send(context.scope(message).await);
        transaction.commit().await.unwrap();
    };
    send("north", b"dead").await;
    send("north", b"held").await;
    let policy = Policies::parse("mail", "retry.max_attempts = 1").unwrap();
    let refuse = |_| async { Err(io::Error::from(io::ErrorKind::ConnectionRefused)) };
    let outbox = Outbox::new(database);
    let one_is_dead = async {
        while outbox.list_dead(None, 1).await.unwrap().is_empty() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let relay = Relay::new(database, "receipts").max_failures(1);
    relay
        .run(&policy.service("mail").unwrap(), refuse, one_is_dead)
        .await;
    send("south", b"due\xff").await;
}

/// Runs 1 to 3 publish, and 3 is rolled back.
async fn releases(runner: &Runner) {
    let write = |name, text: &str| fs::write(Path::new(SITE).join(name), text).unwrap();
    write("count.sh", "cat in/rain/assets/mm in/scale >out/mm\n");
    write("scale", "x1\n");
    let job = format!(
        "name = 'rain'
publish.to = 'site'
consent = {{ subjects = ['subject-1'], purpose = 'study' }}
inputs.rain.stac = 'item.json'
models.scale = {{ path = 'scale', sha256 = '{}', version = '1', provenance = 'fixed' }}
steps.count = {{ run = ['sh', 'count.sh'], code = ['count.sh'], inputs = ['rain', 'scale'], outputs = ['mm'] }}
",
        Digest::of("x1\n")
    );
    for version in ["1", "2", "3"] {
        let mm = format!("{version}\n");
        let item = json!({
            "type": "Feature", "stac_version": "1.1.0", "id": "rain",
            "properties": { "version": version, "datetime": "2026-01-01T00:00:00Z" },
            "assets": { "mm": { "href": "mm", "file:checksum": format!("1220{}", Digest::of(&mm)) } },
        });
        write("mm", &mm);
        write("item.json", &item.to_string());
        runner.run(&Job::parse(&job, SITE).unwrap()).await.unwrap();
    }
    runner.rollback("last").await.unwrap();
    runner
        .approve("last", "operator", "bad data", None)
        .await
        .unwrap();
    runner.rollback("last").await.unwrap();
}

async fn troubles(runner: &Runner) {
    let job =
        |name, step| Job::parse(&format!("name = '{name}'\nsteps.{name} = {step}"), SITE).unwrap();
    let options = || ReplayOptions::new("audit");

    // Run 4 has an unknown step resolved, and its replay, 5, is approved but not yet made.
    let mailer = runner
        .clone()
        .function("send", |_| async { Err("no answer".into()) });
    mailer
        .run(&job("mail", "{ call = 'send', effect = 'irreversible' }"))
        .await
        .unwrap();
    mailer
        .resolve("last", None, Resolution::Applied, "operator", "it arrived")
        .await
        .unwrap();
    mailer.resume("last").await.unwrap();
    mailer.replay("last", options()).await.unwrap();
    mailer
        .approve("last", "operator", "send again", None)
        .await
        .unwrap();

    // Run 6 fails. The replay that it requests, 7, is taken up and fails too.
    let fails = job(
        "broken",
        "{ run = ['sh', '-c', 'echo no gauge >&2; exit 2'], effect = 'pure' }",
    );
    let failed = runner.run(&fails).await.unwrap();
    runner.replay(failed.run_id(), options()).await.unwrap();

    // Run 8 is replayed by 9, which diverges.
    let throwing = |face: &'static str| {
        runner.clone().function("throw", move |attempt| async move {
            Ok(fs::write(attempt.output("face"), face)?)
        })
    };
    let dice = job("dice", "{ call = 'throw', outputs = ['face'] }");
    throwing("1\n").run(&dice).await.unwrap();
    throwing("6\n").replay("last", options()).await.unwrap();
}

/// Run 11 is interrupted and then superseded, 12 and 13 reuse the step of 10, and 10 and 11 are retired.
async fn partitions(runner: &Runner) {
    let folder = Path::new(SITE).join("daily");
    let text = "name = 'daily'
reuse = true
params.day = {}
publish.to = 'site/{{day}}'
inputs.rain.path = 'rain'
steps.tell = { run = ['sh', '-c', 'echo $0 | cat - in/rain >out/o', '{{day}}'], inputs = ['rain'], outputs = ['o'], resources.cpus = 1 }
";
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("daily.job.toml"), text).unwrap();
    fs::write(folder.join("rain"), "4\n").unwrap();
    // Only then does the cache keep its digest.
    tokio::time::sleep(Duration::from_secs(4)).await;
    let job = Job::load(folder.join("daily.job.toml")).unwrap();
    let job = job.with_params([("day", "monday")]).unwrap();
    runner.run(&job).await.unwrap();

    let started = Arc::new(Notify::new());
    let seen = started.clone();
    let fresh = runner.clone().fresh(true).on_progress(move |progress| {
        if progress.to_string().contains("attempt 1") {
            seen.notify_one();
        }
    });
    tokio::select! {
        biased;
        () = started.notified() => {}
        ended = fresh.run(&job) => panic!("{ended:?}"),
    }
    let late = runner.status("last").await.unwrap();
    runner.run(&job).await.unwrap();
    runner.run(&job).await.unwrap();
    runner.resume(late.run_id()).await.unwrap();
    runner.gc(Cleanup::default().keep(2)).await.unwrap();
}

/// The runner of run 14 is killed, and its job ends afterwards.
fn left_in_slurm(location: &str) {
    let (slurm, site) = (Slurm::start(), Path::new(SITE));
    let script = format!(
        "touch {SITE}/hold; while [ -e {SITE}/hold ]; do sleep 0.1; done; echo sent >out/o"
    );
    let step =
        format!("{{ run = ['sh', '-c', '{script}'], outputs = ['o'], effect = 'irreversible' }}");
    fs::write(
        site.join("queued.job.toml"),
        format!("name = 'queued'\nsteps.send = {step}"),
    )
    .unwrap();
    // A journal records PATH, which must not tell where this was written.
    std::os::unix::fs::symlink(slurm.programs(), site.join("bin")).unwrap();
    let mut run = ballast();
    run.current_dir(site)
        .env_clear()
        .envs(slurm.env())
        .env("PATH", format!("{SITE}/bin:/usr/bin:/bin"));
    run.args([
        "run",
        "queued.job.toml",
        "--executor=slurm",
        "--jobs-dir=state.jobs",
        "--store",
        location,
    ]);
    let mut runner = run.spawn().unwrap();
    wait_until("the step starts", || site.join("hold").exists());
    runner.kill().unwrap();
    runner.wait().unwrap();
    fs::remove_file(site.join("hold")).unwrap();
    wait_until("the job ends", || slurm.run("squeue -h").is_empty());
}

/// Run 15 stops after its first step, which leaves a program, an empty folder and an unlisted file.
async fn paused(runner: &Runner) {
    let text = "name = 'paused'
steps.build = { run = ['sh', '-c', 'mkdir out/empty; echo echo built >out/tool; chmod +x out/tool; touch out/stray'], outputs = ['tool', 'empty'] }
steps.use = { run = ['sh', '-c', 'test -d in/build/empty && in/build/tool >out/o'], after = ['build'], outputs = ['o'] }
";
    let job = Job::parse(text, SITE).unwrap();
    runner.clone().until("build").run(&job).await.unwrap();
}

/// One result is bound to a credential and needs consent and a gate, and JSON would change the
/// other. The service has a share of a quota.
async fn results_with_terms(database: &Database) {
    let policy = "idempotency.scope = 'none'\nlimit = { max_rate = 100, shared = true }";
    let policies = Policies::parse("surveys", policy)
        .unwrap()
        .with_store(KeyStore::new(database));
    let surveys = policies.service("surveys").unwrap();
    let rules = CedarRules::parse("permit (principal, action, resource);").unwrap();
    let consent = GovernanceLayer::new(Http::new())
        .require_consent(ConsentStore::new(database), "study")
        .gate(rules.named("study"));
    let answer = service_fn(|_: Request<Body>| async {
        io::Result::Ok(Response::new(Body::from("answers")))
    });
    let router = service_fn(move |request| consent.layer(answer).oneshot(request));
    let request = Request::post("/surveys")
        .header("authorization", "Bearer first")
        .header("idempotency-key", "consented")
        .body(Body::empty());
    let call = surveys
        .http_server()
        .layer(router)
        .oneshot(request.unwrap());
    let response = Context::current()
        .with_subject("subject-2")
        .scope(call)
        .await;
    assert_eq!(response.unwrap().status(), 200);

    let mean = || async { io::Result::Ok(f64::NAN) };
    surveys.call().run_once("exact", mean).await.unwrap();
    policies.shutdown().await;
}

/// A dead message that may have reached the host `first`.
async fn message_with_trail(database: &Database) {
    let mut transaction = database.transaction().await.unwrap();
    transaction.send(Message::new("hooks", "north", "paid"));
    transaction.commit().await.unwrap();
    let policy = Policies::parse("hooks", "retry.max_attempts = 1").unwrap();
    let fails = service_fn(|_: Request<Body>| async {
        Response::builder().status(500).body(Body::empty())
    });
    let outbox = Outbox::new(database);
    let is_dead = tokio::spawn(async move {
        while outbox.list_dead(Some("hooks"), 1).await.unwrap().is_empty() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    });
    let (hooks, url) = (
        policy.service("hooks").unwrap(),
        "http://first".parse().unwrap(),
    );
    let relay = Relay::new(database, "hooks").max_failures(1);
    relay
        .post(&hooks, fails, url, async { is_dead.await.unwrap() })
        .await;
}

/// Plain SQL, without comments or the commands that only psql knows.
fn dump(server: &Postgres) -> String {
    let servers = std::env::var("BALLAST_SERVERS").unwrap();
    let output = Command::new(format!("{servers}/postgres/bin/pg_dump"))
        .args(["--inserts", "--no-owner", "--no-privileges", &server.url()])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    let lines = text.split_inclusive('\n');
    lines
        .filter(|line| !line.starts_with(['-', '\\', '\n']))
        .collect()
}
