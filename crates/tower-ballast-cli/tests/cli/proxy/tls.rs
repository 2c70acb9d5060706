use std::sync::Arc;

use rcgen::{CertifiedKey, KeyPair};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use super::forwarding::describe;
use super::rig::{ADMIN, Proxy, QUICK, Upstream, summary, text, until};
use crate::support::folder;

type Identity = CertifiedKey<KeyPair>;

fn certify() -> Identity {
    rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap()
}

fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "the provider that the proxy uses")]
    Arc::new(rustls::crypto::ring::default_provider())
}

async fn upstream(own: &Identity, client: Option<&Identity>, protocol: &str) -> Upstream {
    let verifier = client.map_or_else(WebPkiClientVerifier::no_client_auth, |client| {
        let mut roots = RootCertStore::empty();
        roots.add(client.cert.der().clone()).unwrap();
        WebPkiClientVerifier::builder_with_provider(roots.into(), provider())
            .build()
            .unwrap()
    });
    let key = PrivateKeyDer::Pkcs8(own.signing_key.serialize_der().into());
    let mut tls = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier)
        .with_single_cert(vec![own.cert.der().clone()], key)
        .unwrap();
    tls.alpn_protocols = vec![protocol.into()];
    Upstream::start_with(Some(TlsAcceptor::from(Arc::new(tls))), describe).await
}

async fn start(upstream: &str, keys: &str, files: &[(&str, &str)]) -> Proxy {
    let policy =
        format!("{QUICK}breaker.enabled = false\n[proxy]\nupstream = '{upstream}'\n{keys}");
    let folder = folder(&[files, &[("api.toml", &policy)]].concat());
    Proxy::start_in(folder, &["api.toml", "--listen", "127.0.0.1:0"]).await
}

fn write(proxy: &Proxy, name: &str, text: String) {
    let staged = proxy.folder.path().join("staged");
    std::fs::write(&staged, text).unwrap();
    std::fs::rename(staged, proxy.folder.path().join(name)).unwrap();
}

#[tokio::test]
async fn https_needs_a_trusted_certificate_and_negotiates_the_version() {
    let (ours, other) = (certify(), certify());
    for (protocol, version) in [("h2", "/a HTTP/2.0"), ("http/1.1", "/a HTTP/1.1")] {
        let upstream = upstream(&ours, None, protocol).await;
        let as_notepad_saves = format!("\u{feff}{}", ours.cert.pem().replace('\n', "\r\n"));
        let proxy = start(
            &upstream.url,
            "ca_file = 'ca.pem'",
            &[("ca.pem", &as_notepad_saves)],
        )
        .await;
        assert!(
            text(proxy.call("GET", "/a").await.into_body())
                .await
                .contains(version)
        );

        // The connection that is already open is no longer trusted either.
        write(&proxy, "ca.pem", other.cert.pem());
        proxy.logged("new TLS files").await;
        assert_eq!(summary(&proxy.call("GET", "/a").await), "502 1 not-applied");
        assert_eq!(upstream.requests(), 1);
    }
}

#[tokio::test]
async fn a_client_certificate_is_presented_and_follows_its_file() {
    let (server, expired, renewed) = (certify(), certify(), certify());
    let upstream = upstream(&server, Some(&renewed), "http/1.1").await;
    let both = |identity: &Identity| identity.cert.pem() + &identity.signing_key.serialize_pem();
    let files = [
        ("ca.pem", &*server.cert.pem()),
        ("client.pem", &both(&expired)),
    ];
    let proxy = start(
        &upstream.url,
        "ca_file = 'ca.pem'\nclient_cert = 'client.pem'",
        &files,
    )
    .await;
    assert_eq!(proxy.call("GET", "/").await.status(), 502);
    write(&proxy, "client.pem", both(&renewed));
    proxy.logged("new TLS files").await;
    assert_eq!(summary(&proxy.call("GET", "/").await), "200 1 -");
}

#[tokio::test]
async fn the_listeners_certificate_changes_only_once_its_key_matches() {
    let (old, new) = (certify(), certify());
    let backend = Upstream::always(200).await;
    let files = [
        ("cert.pem", &*old.cert.pem()),
        ("key.pem", &old.signing_key.serialize_pem()),
    ];
    let proxy = start(
        &backend.url,
        "tls_cert = 'cert.pem'\ntls_key = 'key.pem'",
        &files,
    )
    .await;
    let status_trusting = async |identity: &Identity| {
        let url = format!("https://{}", proxy.addr);
        let caller = start(
            &url,
            "ca_file = 'ca.pem'",
            &[("ca.pem", &identity.cert.pem())],
        )
        .await;
        caller.call("GET", "/").await.status()
    };
    write(&proxy, "cert.pem", new.cert.pem());
    proxy.logged("the old TLS files stay in use").await;
    assert_eq!(status_trusting(&old).await, 200);
    write(&proxy, "key.pem", new.signing_key.serialize_pem());
    proxy.logged("new TLS files").await;
    assert_eq!(status_trusting(&new).await, 200);
    assert_eq!(status_trusting(&old).await, 502);
}

#[tokio::test]
async fn an_address_from_dns_must_have_the_certificate_of_its_name() {
    for (certified, status) in [("localhost", 200), ("127.0.0.1", 502)] {
        let identity = rcgen::generate_simple_self_signed([certified.to_owned()]).unwrap();
        let upstream = upstream(&identity, None, "http/1.1").await;
        let name = upstream.url.replace("127.0.0.1", "localhost");
        let policy = format!(
            "{QUICK}endpoints.dns = '{name}'\nproxy.ca_file = 'ca.pem'\nbreaker = {{ failure_threshold = 1000 }}"
        );
        let files = folder(&[("api.toml", &policy), ("ca.pem", &identity.cert.pem())]);
        let proxy = Proxy::start_in(
            files,
            &["api.toml", "--listen", "127.0.0.1:0", ADMIN[0], ADMIN[1]],
        )
        .await;
        until("a call has gone to the address", async || {
            assert_eq!(proxy.call("GET", "/").await.status(), status);
            proxy.admin("/breakers").await.1.contains("127.0.0.1")
        })
        .await;
    }
}
