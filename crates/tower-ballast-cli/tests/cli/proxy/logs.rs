use std::io::{BufRead, BufReader};
use std::process::Stdio;

use http_body_util::BodyExt;
use serde_json::{Value, json};

use super::faults::streaming;
use super::rig::{Proxy, QUICK, full, next_chunk, send, until};
use crate::support::{command, folder};

#[tokio::test]
async fn the_access_log_says_how_each_request_ended_and_follows_a_rotation() {
    let (upstream, mut replies) = streaming().await;
    let proxy = Proxy::start(QUICK, &upstream.url, &["--access-log", "access"]).await;
    let path = proxy.folder.path().join("access");
    for ending in ["complete", "cut", "abandoned"] {
        let request = proxy
            .request("PUT", "/a?token=secret")
            .header("ballast-run-id", "r\"1");
        let mut body = send(request.header("ballast-subject", "secret"), full("secret"))
            .await
            .into_body();
        let mut sender = replies.recv().await.unwrap();
        sender.send_data("four".into()).await.unwrap();
        next_chunk(&mut body).await;
        match ending {
            "complete" => drop(sender),
            "cut" => sender.abort(std::io::Error::other("crashed")),
            _ => std::mem::forget(sender),
        }
        if ending == "abandoned" {
            drop(body);
        } else {
            let _ = body.collect().await;
        }
        let written = || std::fs::read_to_string(&path).unwrap_or_default();
        until("a line", async || written().ends_with('\n')).await;
        let line: Value = serde_json::from_str(&written()).unwrap();
        let expected = json!({
            "service": "api", "run_id": "r\"1", "method": "PUT", "path": "/a", "status": 200, "grpc_status": null,
            "attempts": 1, "effect": null, "response_bytes": 4, "ending": ending,
            "time": line["time"].as_str().unwrap(), "caller": line["caller"].as_str().unwrap(),
            "duration_ms": line["duration_ms"].as_f64().unwrap(), "waited_ms": line["waited_ms"].as_f64().unwrap(),
            "endpoint": upstream.url.strip_prefix("http://"), "key_digest": null,
        });
        assert_eq!(line, expected);

        std::fs::remove_file(&path).unwrap();
        let (signal, answer) = match ending {
            "cut" => (rustix::process::Signal::HUP, "reloaded"),
            _ => (rustix::process::Signal::USR1, "reopen the access log"),
        };
        let answers = async || proxy.logged("").await.matches(answer).count();
        let before = answers().await;
        proxy.signal(signal);
        until("the signal", async || answers().await > before).await;
    }
    assert_eq!(proxy.logged("").await.matches("reloaded").count(), 1);
}

#[tokio::test]
async fn logs_that_nobody_reads_stop_neither_calls_nor_the_exit() {
    use rustix::process::{Pid, Signal, kill_process};

    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let policy = format!(
        "retry.enabled = false\nbreaker.enabled = false\nproxy.upstream = 'http://{}'",
        closed.local_addr().unwrap()
    );
    let files = folder(&[("api.toml", &policy)]);
    let mut child = command(files.path())
        .args([
            "proxy",
            "api.toml",
            "--listen",
            "127.0.0.1:0",
            "--access-log",
            "-",
        ])
        .env("RUST_LOG", "tower_ballast_proxy=debug")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut first = String::new();
    BufReader::new(child.stderr.as_mut().unwrap())
        .read_line(&mut first)
        .unwrap();
    let url = format!("{}/{}", first.split(' ').nth(2).unwrap(), "x".repeat(4_000));

    // At this level each failure is logged. This fills both pipes, and the access log's queue as well.
    let calls = async {
        for _ in 0..600 {
            send(http::Request::get(&url), full("")).await;
        }
    };
    let answered = tokio::time::timeout(std::time::Duration::from_secs(100), calls).await;
    let signal = if answered.is_ok() {
        Signal::TERM
    } else {
        Signal::KILL
    };
    kill_process(Pid::from_child(&child), signal).unwrap();
    assert!(child.wait().unwrap().success());
}
