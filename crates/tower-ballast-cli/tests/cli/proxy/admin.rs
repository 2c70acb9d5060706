use super::rig::{Proxy, QUICK, Upstream, full, send, text};
use crate::support::{Run, command, finish, folder};

const TOKEN: &str = "s3cret-t0ken";

pub(super) async fn admin_of(proxy: &Proxy) -> String {
    let rest = proxy.logged("admin on http://").await;
    rest.split_whitespace().next().unwrap().to_owned()
}

fn breakers(proxy: &Proxy, admin: &str, token: &str, args: &[&str]) -> Run {
    let mut command = command(proxy.folder.path());
    command
        .env("BALLAST_ADMIN", admin)
        .env("BALLAST_ADMIN_TOKEN", token);
    finish(command.arg("breakers").args(args))
}

#[tokio::test]
async fn an_operator_sees_an_open_breaker_and_resets_or_forces_it() {
    let upstream = Upstream::always(500).await;
    let node = upstream.url.trim_start_matches("http://");
    let secrets = folder(&[("token", &format!("\u{feff}{TOKEN}\r\n"))]);
    let file = secrets.path().join("token");
    let args = [
        "--admin",
        "127.0.0.1:0",
        "--admin-token-file",
        file.to_str().unwrap(),
    ];
    let timed = format!("{QUICK}breaker.on_open = 'refuse'");
    let proxy = Proxy::start(&timed, &upstream.url, &args).await;
    let admin = admin_of(&proxy).await;
    let run = |args: &[&str]| breakers(&proxy, &admin, TOKEN, args);
    assert!(run(&[]).stdout.starts_with("no breakers"));

    proxy.call("GET", "/").await;
    let listed = run(&["--json"]).json();
    assert_eq!(listed["breakers"][0]["node"], node);
    assert_eq!(listed["breakers"][0]["state"], "open");
    let check = run(&["check", "--node", node]);
    assert!(
        check.code == 1 && check.stdout.starts_with("refused: "),
        "{}",
        check.stdout
    );

    let wrong = breakers(&proxy, &admin, "guess", &["reset"]);
    assert!(
        wrong.code == 1 && wrong.stderr.contains("missing or wrong"),
        "{}",
        wrong.stderr
    );
    assert_eq!(run(&["reset", "--node", "no such&node"]).code, 2);
    assert_eq!(run(&["reset", "--breaker", "nope"]).code, 2);
    assert_eq!(proxy.call("POST", "/").await.status(), 503);

    assert_eq!(run(&["reset", "--node", node]).code, 0);
    assert_eq!(run(&["check", "--node", node]).stdout, "admitted\n");
    assert_eq!(proxy.call("POST", "/").await.status(), 500);

    assert!(run(&["open"]).stdout.contains("open (forced)"));
    assert_eq!(proxy.call("POST", "/").await.status(), 503);
    assert_eq!(upstream.requests(), 6);
    proxy.logged("action=\"open\"").await;
    assert!(!proxy.logged("").await.contains(TOKEN));
}

#[tokio::test]
async fn the_admin_port_is_read_only_without_a_token() {
    let upstream = Upstream::always(200).await;
    let proxy = Proxy::start(QUICK, &upstream.url, &["--admin", "127.0.0.1:0"]).await;
    let admin = admin_of(&proxy).await;
    proxy.call("GET", "/").await;

    let refused = breakers(&proxy, &admin, TOKEN, &["open"]);
    assert!(
        refused.code == 1 && refused.stderr.contains("read-only"),
        "{}",
        refused.stderr
    );
    let health = http::Request::get(format!("http://{admin}/healthz"));
    assert!(
        text(send(health, full("")).await.into_body())
            .await
            .contains(r#""status":"ok""#)
    );

    let metrics = http::Request::get(format!("http://{admin}/metrics"));
    assert!(
        text(send(metrics, full("")).await.into_body())
            .await
            .contains(r#"service="api""#)
    );

    let elsewhere = breakers(&proxy, &format!("http://{admin}/elsewhere"), "", &[]);
    assert!(elsewhere.code == 1 && elsewhere.stderr.contains("not an admin router"));
    let with_password = breakers(&proxy, &format!("http://me:hunter2@{admin}"), "", &[]);
    assert!(with_password.code == 2 && !with_password.stderr.contains("hunter2"));
}
