//! TLS settings that follow their files.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};

use anyhow::{Context, anyhow, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::lock;

/// Many times a system's whole bundle of roots.
const MAX_FILE_BYTES: u64 = 8 << 20;

pub(crate) const HTTP_1: &[u8] = b"http/1.1";
pub(crate) const HTTP_2: &[u8] = b"h2";

/// A certificate chain and its private key. They may be one file.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Identity {
    pub(crate) cert: PathBuf,
    pub(crate) key: PathBuf,
}

struct Pem {
    path: PathBuf,
    bytes: Vec<u8>,
}

type Build<T> = Box<dyn Fn(&[Pem]) -> anyhow::Result<T> + Send + Sync>;

/// A value that is built from files, and built again when they change.
pub(crate) struct Reloading<T> {
    paths: Vec<PathBuf>,
    build: Build<T>,
    current: Mutex<Arc<T>>,
    /// What the last look found, so that each change is acted on and reported once.
    seen: Mutex<Result<Vec<Vec<u8>>, String>>,
}

impl<T> Reloading<T> {
    fn new(paths: Vec<PathBuf>, build: Build<T>) -> anyhow::Result<Self> {
        let files = read(&paths)?;
        Ok(Reloading {
            current: Mutex::new(Arc::new(build(&files)?)),
            seen: Mutex::new(Ok(contents(&files))),
            paths,
            build,
        })
    }

    pub(crate) fn current(&self) -> Arc<T> {
        lock(&self.current).clone()
    }

    /// Reads the files again, and says whether a new value is in force. It blocks.
    pub(crate) fn refresh(&self) -> bool {
        // A pipe cannot be read a second time.
        if self
            .paths
            .iter()
            .any(|path| path.exists() && !path.is_file())
        {
            return false;
        }
        let mut seen = lock(&self.seen);
        let files = read(&self.paths);
        let now = files.as_deref().map(contents).map_err(ToString::to_string);
        if *seen == now {
            return false;
        }
        *seen = now;
        match files.and_then(|files| (self.build)(&files)) {
            Ok(value) => {
                *lock(&self.current) = Arc::new(value);
                tracing::info!(files = ?self.paths, "new TLS files are in use");
                true
            }
            Err(error) => {
                tracing::warn!("the old TLS files stay in use: {error:#}");
                false
            }
        }
    }
}

fn contents(files: &[Pem]) -> Vec<Vec<u8>> {
    files.iter().map(|file| file.bytes.clone()).collect()
}

fn read(paths: &[PathBuf]) -> anyhow::Result<Vec<Pem>> {
    let read_one = |path: &PathBuf| {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            bytes.len() as u64 <= MAX_FILE_BYTES,
            "{} is larger than 8 MiB",
            path.display()
        );
        let bytes = encoding_rs::UTF_8
            .decode(&bytes)
            .0
            .into_owned()
            .into_bytes();
        let path = path.clone();
        Ok(Pem { path, bytes })
    };
    paths.iter().map(read_one).collect()
}

impl Pem {
    fn unusable(&self) -> String {
        format!("cannot use {}", self.path.display())
    }

    fn certificates(&self) -> anyhow::Result<Vec<CertificateDer<'static>>> {
        let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&self.bytes).collect();
        // The parser's error may quote the file, which may also hold the key.
        let all = all.map_err(|_| anyhow!("{}: its PEM is malformed", self.unusable()))?;
        ensure!(
            !all.is_empty(),
            "{}: it holds no PEM certificate",
            self.unusable()
        );
        Ok(all)
    }

    fn key(&self) -> anyhow::Result<PrivateKeyDer<'static>> {
        PrivateKeyDer::from_pem_slice(&self.bytes).map_err(|_| {
            anyhow!(
                "{}: it holds no unencrypted PEM private key",
                self.unusable()
            )
        })
    }

    fn unusable_with(&self, key: &Pem) -> String {
        format!("{} with the key in {}", self.unusable(), key.path.display())
    }
}

fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds anywhere"
    )]
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(crate) fn server(identity: &Identity) -> anyhow::Result<Reloading<ServerConfig>> {
    let build = |files: &[Pem]| {
        let (cert, key) = (&files[0], &files[1]);
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(cert.certificates()?, key.key()?)
            .with_context(|| cert.unusable_with(key))?;
        config.alpn_protocols = vec![HTTP_2.into(), HTTP_1.into()];
        Ok(config)
    };
    Reloading::new(
        vec![identity.cert.clone(), identity.key.clone()],
        Box::new(build),
    )
}

/// The system's roots, which are read once, and only for an upstream that needs them.
pub(crate) fn system_roots() -> anyhow::Result<Arc<RootCertStore>> {
    static ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Arc::new(roots)
    });
    ensure!(
        !ROOTS.is_empty(),
        "this system has no root certificates: name some with --ca-file"
    );
    Ok(ROOTS.clone())
}

/// The settings for reaching upstreams.
pub(crate) struct Client {
    roots: Option<Arc<RootCertStore>>,
    identity: Option<Arc<rustls::sign::SingleCertAndKey>>,
    config: std::sync::OnceLock<ClientConfig>,
}

impl Client {
    pub(crate) fn load(
        ca_file: Option<&Path>,
        identity: Option<&Identity>,
    ) -> anyhow::Result<Reloading<Self>> {
        let has_roots = ca_file.is_some();
        let build = move |files: &[Pem]| {
            let (ca_file, identity) = files.split_at(has_roots.into());
            let roots = ca_file.first().map(|file| {
                let mut roots = RootCertStore::empty();
                for certificate in file.certificates()? {
                    roots.add(certificate).with_context(|| file.unusable())?;
                }
                anyhow::Ok(Arc::new(roots))
            });
            let identity = match identity {
                [cert, key] => {
                    let pair = rustls::sign::CertifiedKey::from_der(
                        cert.certificates()?,
                        key.key()?,
                        &provider(),
                    );
                    Some(Arc::new(
                        pair.with_context(|| cert.unusable_with(key))?.into(),
                    ))
                }
                _ => None,
            };
            Ok(Client {
                roots: roots.transpose()?,
                identity,
                config: std::sync::OnceLock::new(),
            })
        };
        let mut paths = Vec::from_iter(ca_file.map(Path::to_owned));
        paths.extend(
            identity
                .into_iter()
                .flat_map(|files| [files.cert.clone(), files.key.clone()]),
        );
        Reloading::new(paths, Box::new(build))
    }

    /// Offers `protocols`. All that it gives share their sessions.
    pub(crate) fn config(&self, protocols: &[&[u8]]) -> anyhow::Result<Arc<ClientConfig>> {
        let roots = self.roots.clone().map_or_else(system_roots, Ok)?;
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let shared = self.config.get_or_init(|| match self.identity.clone() {
            Some(identity) => builder.with_client_cert_resolver(identity),
            None => builder.with_no_client_auth(),
        });
        let mut config = shared.clone();
        config.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
        Ok(Arc::new(config))
    }
}
