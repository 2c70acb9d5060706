use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::forwarding::describe;
use super::rig::{ADMIN, Proxy, QUICK, Upstream, raw_upstream, read_head, summary};

const ASK: &str = "GET / HTTP/1.1\r\nconnection: keep-alive, Upgrade\r\nupgrade: echo\r\n\r\n";
const AGREE: &[u8] = b"HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\nhello ";

#[tokio::test]
async fn a_handshake_is_retried_and_its_tunnel_outlasts_the_time_limits() {
    let upstream = raw_upstream(|mut stream, number| async move {
        assert!(read_head(&mut stream).await.contains("upgrade: echo"));
        if number > 1 {
            stream.write_all(AGREE).await.unwrap();
            // It answers only after the caller has closed its half.
            let mut heard = Vec::new();
            stream.read_to_end(&mut heard).await.unwrap();
            stream.write_all(&heard).await.unwrap();
        }
    })
    .await;
    let policy = "retry.base_delay = '1ms'\ntimeout = { attempt = '2s', total = '2s' }";
    let proxy = Proxy::start(policy, &upstream, &ADMIN).await;
    let mut caller = proxy.open(&format!("{ASK}early ")).await;
    let head = read_head(&mut caller).await;
    for part in [
        "HTTP/1.1 101",
        "upgrade: echo",
        "connection: upgrade",
        "ballast-attempts: 2",
    ] {
        assert!(head.contains(part), "{head}");
    }
    proxy.reaches("requests", 1).await;
    tokio::time::sleep(std::time::Duration::from_millis(3_200)).await;
    caller.write_all(b"late").await.unwrap();
    caller.shutdown().await.unwrap();
    let mut heard = String::new();
    caller.read_to_string(&mut heard).await.unwrap();
    assert_eq!(heard, "hello early late");
    for held in ["requests", "connections", "upstream_connections"] {
        proxy.reaches(held, 0).await;
    }
}

#[tokio::test]
async fn no_tunnel_gets_round_the_policy() {
    let eager = raw_upstream(|mut stream, _| async move {
        read_head(&mut stream).await;
        stream.write_all(AGREE).await.unwrap();
    })
    .await;
    let proxy = Proxy::start(QUICK, &eager, &[]).await;
    assert_eq!(summary(&proxy.call("GET", "/").await), "502 1 unknown");

    let proxy = Proxy::start("governance.require = ['consent']", &eager, &[]).await;
    assert!(
        read_head(&mut proxy.open(ASK).await)
            .await
            .starts_with("HTTP/1.1 403")
    );

    let upstream = Upstream::start(describe).await;
    let proxy = Proxy::start(QUICK, &upstream.url, &[]).await;
    let seen = proxy
        .raw("GET / HTTP/1.1\r\nconnection: close, upgrade\r\nupgrade: H2C, TLS/1.2\r\n\r\n")
        .await;
    assert!(
        seen.contains("GET / HTTP/1.1") && !seen.contains("upgrade"),
        "{seen}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_withdrawal_of_consent_closes_the_subjects_tunnel() {
    let upstream = raw_upstream(|mut stream, _| async move {
        read_head(&mut stream).await;
        stream.write_all(AGREE).await.unwrap();
        let _ = stream.read_to_end(&mut Vec::new()).await;
    })
    .await;
    let policy = "governance = { require = ['consent'], timeout = '60s' }";
    let proxy = Proxy::start(policy, &upstream, &ADMIN).await;
    let consent = |verb| crate::support::ballast(&proxy.folder, &["consent", verb, "ann"]).code;
    assert_eq!(consent("grant"), 0);
    let ask = ASK.replace("\r\n\r\n", "\r\nballast-subject: ann\r\n\r\n");
    let mut caller = proxy.open(&ask).await;
    assert!(read_head(&mut caller).await.starts_with("HTTP/1.1 101"));
    proxy.reaches("requests", 1).await;

    assert_eq!(consent("revoke"), 0);
    for held in ["requests", "upstream_connections"] {
        proxy.reaches(held, 0).await;
    }
}
