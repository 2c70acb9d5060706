//! Several services in one process, and base paths.

use super::forwarding::describe;
use super::rig::{Proxy, QUICK, Upstream, full, reply, send, summary, text};
use crate::support::{ballast, folder};

#[tokio::test]
async fn a_request_goes_by_its_listener_then_its_host_then_its_path() {
    let upstream = Upstream::start(describe).await;
    let service = |name, route| {
        let policy = format!("[proxy]\nupstream = '{}/{name}'\n{route}", upstream.url);
        (format!("{name}.toml"), policy)
    };
    let files = [
        service("short", "path_prefix = '/a'"),
        service("long", "path_prefix = '/a/b/'"),
        service("wild", "hosts = ['*.test']"),
        service("named", "hosts = ['API.test', 'other']"),
        service("apart", "listen = 'localhost:0'"),
        ("unserved.toml".into(), "idempotency.scope = 'code'".into()),
    ];
    let files = folder(&files.each_ref().map(|(name, text)| (&**name, &**text)));
    let proxy = Proxy::start_in(files, &[".", "--listen", "127.0.0.1:0"]).await;
    for (host, target, expected) in [
        ("x", "/a", "GET /short/ "),
        ("x", "/a?q", "GET /short/?q "),
        ("x", "/a/bc", "GET /short/bc "),
        ("x", "/a/b//c?d", "GET /long//c?d "),
        ("x", "/ab", r#""status":404"#),
        ("test", "/", r#""status":404"#),
        ("deep.er.test", "/a", "GET /wild/a "),
        ("Api.Test.:8080", "/a", "GET /named/a "),
    ] {
        let response = send(proxy.request("GET", target).header("host", host), full("")).await;
        let seen = text(response.into_body()).await;
        assert!(seen.contains(expected), "{host} {target}: {seen}");
    }

    proxy.logged("(apart)").await;
    let log = proxy.logged("").await;
    let apart = log.lines().find(|line| line.ends_with("(apart)")).unwrap();
    let request = http::Request::get(format!("{}/a", apart.split(' ').nth(2).unwrap()));
    assert!(
        text(send(request, full("")).await.into_body())
            .await
            .starts_with("GET /apart/a ")
    );
    assert!(!proxy.folder.path().join(".ballast").exists());
}

#[tokio::test]
async fn each_service_has_its_own_policy_which_sees_neither_prefix_nor_base_path() {
    let upstream = Upstream::always(503).await;
    let policy = |prefix, attempts| {
        format!(
            "proxy = {{ upstream = '{}/v1', path_prefix = '{prefix}' }}
            operations.x = {{ match.path = '/x', retry.max_attempts = {attempts} }}",
            upstream.url
        )
    };
    let defaults = format!("{QUICK}breaker.enabled = false\nproxy.listen = '127.0.0.1:0'");
    let files = [
        ("defaults.toml", &*defaults),
        ("a.toml", &policy("/a", 2)),
        ("b.toml", &policy("/b", 3)),
    ];
    let proxy = Proxy::start_in(folder(&files), &["."]).await;
    assert_eq!(summary(&proxy.call("GET", "/a/x").await), "503 2 unknown");
    assert_eq!(summary(&proxy.call("GET", "/b/x").await), "503 3 unknown");

    std::fs::write(proxy.folder.path().join("b.toml"), policy("/c", 4)).unwrap();
    proxy.logged("take effect at the next start").await;
    proxy.logged("reloaded").await;
    assert_eq!(summary(&proxy.call("GET", "/b/x").await), "503 4 unknown");
}

#[tokio::test]
async fn no_spelling_of_a_path_leaves_the_base_path() {
    let upstream = Upstream::always(200).await;
    let proxy = Proxy::start(QUICK, &format!("{}/v1/", upstream.url), &[]).await;
    let status = async |target| {
        let request = format!("GET {target} HTTP/1.1\r\nconnection: close\r\n\r\n");
        proxy.raw(&request).await[9..12].to_owned()
    };
    for target in [
        "/../a",
        "/a/../..",
        "/%2e%2E/a",
        "/..%2fa",
        "/..\\a",
        "/..;x/a",
    ] {
        assert_eq!(status(target).await, "400", "{target}");
    }
    assert_eq!(status("/a..b/...?/../").await, "200");
}

#[test]
fn a_problem_that_the_proxy_finds_in_a_policy_is_called_an_error_once() {
    let policy = "proxy.upstream = 'http://127.0.0.1:1'
        [[fallback]]
        urls = ['http://127.0.0.1:2']
        headers = { x-key = { env = 'BALLAST_TEST_NEVER_SET' } }";
    let files = folder(&[("a.toml", policy)]);
    let run = ballast(&files, &["proxy", ".", "--listen", "127.0.0.1:0"]);
    let is_said = run.stderr.starts_with("error: a fallback of `a`");
    assert!(run.code == 1 && is_said, "{}", run.stderr);
}

#[test]
fn a_bad_route_fails_the_check_and_the_start() {
    const UPSTREAM: &str = "proxy.upstream = 'http://127.0.0.1:1'\n";
    for (second, expected) in [
        ("", "`a` and `b` take the same requests"),
        ("proxy.hosts = ['a:80']", "without a port"),
        ("proxy.path_prefix = 'b'", "the start of a path"),
        ("proxy.listen = '8080'", "HOST:PORT"),
        (
            "proxy.hosts = ['b']\nproxy.tls_cert = 'b.pem'",
            "share a listener",
        ),
        (
            "proxy.hosts = ['b']\nproxy.client_key = 'b.pem'",
            "needs proxy.client_cert",
        ),
        (
            "proxy.hosts = ['b']\noperations.x.proxy.http2 = true",
            "whole service",
        ),
    ] {
        let files = folder(&[
            ("a.toml", UPSTREAM),
            ("b.toml", &format!("{UPSTREAM}{second}")),
        ]);
        for command in [
            &["check", "."][..],
            &["proxy", ".", "--listen", "127.0.0.1:0"],
        ] {
            let run = ballast(&files, command);
            let said = run.stdout + &run.stderr;
            assert!(
                run.code == 1 && said.contains(expected),
                "{command:?} {second}: {said}"
            );
        }
    }
    let files = folder(&[("a.toml", UPSTREAM), ("b.toml", "")]);
    for wrong in [
        &["."][..],
        &[".", "--upstream", "http://127.0.0.1:1"],
        &["b.toml", "--listen", "127.0.0.1:0"],
    ] {
        assert_eq!(
            ballast(&files, &[&["proxy"], wrong].concat()).code,
            2,
            "{wrong:?}"
        );
    }
}

#[tokio::test]
async fn a_stage_that_fails_blocks_no_other() {
    let upstream = Upstream::start(|request, _| async move {
        reply(if request.uri() == "/train" { 500 } else { 200 }, "")
    })
    .await;
    let policy = "retry.enabled = false
        breakers.stages = { kind = 'stage', failure_threshold = 1 }
        operations.train = { match.path = '/train', stage = 'training' }
        operations.export = { match.path = '/export', stage = 'export' }";
    let proxy = Proxy::start(policy, &upstream.url, &[]).await;
    for (path, status) in [("/train", 500), ("/train", 503), ("/export", 200)] {
        assert_eq!(proxy.call("GET", path).await.status(), status, "{path}");
    }
}
