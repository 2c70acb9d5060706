use super::rig::{ADMIN, Proxy, QUICK, Upstream, reply, summary};
use crate::support::{ballast, folder};

#[test]
fn a_wrong_upstream_is_a_wrong_call_and_a_bad_policy_a_failure() {
    let folder = folder(&[
        ("api.toml", ""),
        ("bad.toml", "retry.max_attempts = 0"),
        ("empty.pem", ""),
    ]);
    let proxy = |file, upstream, more: &[&str]| {
        ballast(
            &folder,
            &[
                &[
                    "proxy",
                    file,
                    "--listen",
                    "127.0.0.1:0",
                    "--upstream",
                    upstream,
                ],
                more,
            ]
            .concat(),
        )
    };
    for upstream in [
        "127.0.0.1:1",
        "ftp://127.0.0.1",
        "http://127.0.0.1/v1?key=hunter2",
        "http://127.0.0.1:99999",
        "http://me:hunter2@127.0.0.1",
    ] {
        let run = proxy("api.toml", upstream, &[]);
        assert_eq!(run.code, 2, "{upstream}");
        assert!(
            run.stderr.contains("--upstream takes") && !run.stderr.contains("hunter2"),
            "{}",
            run.stderr
        );
    }
    assert_eq!(proxy("bad.toml", "http://127.0.0.1:1", &[]).code, 1);
    let run = proxy(
        "api.toml",
        "https://127.0.0.1:1",
        &["--ca-file", "empty.pem"],
    );
    assert!(
        run.code == 1 && run.stderr.contains("no PEM certificate"),
        "{}",
        run.stderr
    );
}

#[cfg(unix)]
#[tokio::test]
async fn sighup_reloads_and_sigterm_closes_the_port_and_lets_requests_finish_within_the_drain() {
    use rustix::process::Signal;
    use tokio::net::TcpStream;
    use tokio::sync::{mpsc, oneshot};

    let (arrivals, mut arrived) = mpsc::unbounded_channel();
    let upstream = Upstream::start(move |_, _| {
        let (release, released) = oneshot::channel::<()>();
        arrivals.send(release).unwrap();
        async { reply(if released.await.is_ok() { 200 } else { 500 }, "done") }
    })
    .await;
    for (drain, finishes) in [("100s", true), ("50ms", false)] {
        let mut proxy = Proxy::start(
            QUICK,
            &upstream.url,
            &["--drain", drain, ADMIN[0], ADMIN[1]],
        )
        .await;
        let _idle = TcpStream::connect(proxy.addr).await.unwrap();
        let stop = async {
            let release = arrived.recv().await.unwrap();
            assert_eq!(proxy.admin("/readyz").await.0, 200);
            proxy.signal(Signal::HUP);
            proxy.logged("reloaded").await;
            proxy.signal(Signal::TERM);
            proxy.logged("draining").await;
            assert!(TcpStream::connect(proxy.addr).await.is_err());
            if finishes {
                assert_eq!(proxy.admin("/readyz").await.0, 503);
            } else {
                proxy.logged("still in flight").await;
            }
            let _ = release.send(());
        };
        let (response, ()) = tokio::join!(proxy.raw("POST / HTTP/1.1\r\nhost: x\r\n\r\n"), stop);
        assert_eq!(response.ends_with("done"), finishes, "{response}");
        assert_eq!(proxy.child.wait().unwrap().success(), finishes);
    }
}

#[tokio::test]
async fn an_edited_policy_takes_effect_and_a_bad_one_is_reported_and_ignored() {
    let upstream = Upstream::always(503).await;
    let policy =
        |attempts: u32| format!("{QUICK}breaker.enabled = false\nretry.max_attempts = {attempts}");
    let proxy = Proxy::start(&policy(2), &upstream.url, &[]).await;
    assert_eq!(summary(&proxy.call("GET", "/").await), "503 2 unknown");
    for (attempts, logged) in [
        (3, "reloaded"),
        (0, "api.toml:4: error: retry.max_attempts"),
    ] {
        std::fs::write(proxy.folder.path().join("api.toml"), policy(attempts)).unwrap();
        proxy.logged(logged).await;
        assert_eq!(summary(&proxy.call("GET", "/").await), "503 3 unknown");
    }
}
