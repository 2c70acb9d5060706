//! What to serve, and where: each policy's `[proxy]`, under the command line's flags.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use http::uri::{Authority, PathAndQuery};
use tower_ballast::Endpoint;
use tower_ballast::idempotency::Scope;
use tower_ballast::policy::settings::ProxySettings;
use tower_ballast::policy::{Policy, PolicySet, Settings};

use super::tls::{self, Identity};
use super::upstream::Upstream;
use crate::error::{BadOption, Error};

/// Each of these outranks the key of its name in every service's `[proxy]`.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None))]
#[non_exhaustive]
#[allow(rustdoc::bare_urls, reason = "the comments are the flags' help")]
pub struct RouteOptions {
    /// Where callers connect, such as 127.0.0.1:8080; of several services, for those without `proxy.listen`
    #[cfg_attr(feature = "clap", arg(long, value_name = "ADDR", value_parser = host_and_port))]
    pub listen: Option<String>,
    /// Where requests go, such as https://api.example.com/v1; for one service only. Repeat it for replicas
    #[cfg_attr(feature = "clap", arg(long, value_name = "URL"))]
    // Parsed later, because clap would print a password in a URL that it refuses.
    pub upstream: Vec<String>,
    /// Send the caller's Host header, as a SigV4 signature needs
    #[cfg_attr(feature = "clap", arg(long))]
    pub preserve_host: bool,
    /// Trust these PEM certificates instead of the system's
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub ca_file: Option<PathBuf>,
    /// Speak only HTTP/2 to the upstream, even without TLS
    #[cfg_attr(feature = "clap", arg(long))]
    pub http2: bool,
    /// How long the name look-up, TCP and TLS may take together [default: 5s]
    #[cfg_attr(feature = "clap", arg(long, value_name = "TIME", value_parser = crate::limits::time_limit))]
    pub connect_timeout: Option<Duration>,
    /// Present this PEM certificate chain to the upstream
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub client_cert: Option<PathBuf>,
    /// Its private key [default: in the same file]
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "FILE", requires = "client_cert")
    )]
    pub client_key: Option<PathBuf>,
    /// Serve callers over TLS, with this PEM certificate chain
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub tls_cert: Option<PathBuf>,
    /// Its private key [default: in the same file]
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "FILE", requires = "tls_cert")
    )]
    pub tls_key: Option<PathBuf>,
}

/// Checks that `text` has the form of an address to listen on.
pub fn host_and_port(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port))
            if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() =>
        {
            Ok(text.to_owned())
        }
        _ => Err("expected HOST:PORT, such as 127.0.0.1:8080"),
    }
}

/// How one service is served.
#[derive(Clone, Debug, PartialEq)]
pub struct ServicePlan {
    pub(crate) name: String,
    /// `None` until `--listen` gives one.
    pub(crate) listen: Option<String>,
    pub(crate) tls: Option<Identity>,
    /// In lower case. None is any.
    pub(crate) hosts: Vec<String>,
    /// It does not end in a slash, and may be empty.
    pub(crate) path_prefix: String,
    pub(crate) upstreams: Upstreams,
    pub(crate) preserve_host: bool,
    pub(crate) http2: bool,
    pub(crate) connect_timeout: Duration,
    pub(crate) ca_file: Option<PathBuf>,
    pub(crate) identity: Option<Identity>,
}

/// Where a service's requests go.
#[derive(Clone, Debug)]
pub(crate) struct Upstreams {
    /// The address that requests have when they enter the stack.
    pub(crate) first: Upstream,
    /// Those that the stack spreads them over, in place of the policy's `[endpoints]`.
    pub(crate) replicas: Vec<Endpoint>,
    is_from_endpoints: bool,
}

/// A reload changes `[endpoints]` without a new start.
impl PartialEq for Upstreams {
    fn eq(&self, other: &Self) -> bool {
        self.first == other.first || (self.is_from_endpoints && other.is_from_endpoints)
    }
}

impl Upstreams {
    fn of(flags: &[Upstream], settings: &Settings, is_alone: bool) -> anyhow::Result<Option<Self>> {
        let is_served = is_alone || settings.proxy.is_some();
        let upstream = settings.proxy.as_ref().and_then(|it| it.upstream.as_ref());
        let listed = (settings.endpoints.iter())
            .flat_map(|endpoints| endpoints.urls.iter().chain(&endpoints.dns))
            .map(Endpoint::url);
        let listed: Vec<Upstream> = listed
            .map(str::parse)
            .collect::<Result<_, _>>()
            .map_err(|why| anyhow!("[endpoints] {why}"))
            .or_else(
                // A service that the proxy does not serve may have any scheme.
                |why| {
                    if is_served { Err(why) } else { Ok(Vec::new()) }
                },
            )?;
        let (first, is_from_endpoints) = match (flags.first(), upstream, listed.first()) {
            (Some(flag), ..) => (flag.clone(), false),
            (None, Some(_), Some(_)) => {
                bail!("it has both proxy.upstream and [endpoints]: keep one")
            }
            (None, Some(url), None) => (
                url.parse().map_err(|why| anyhow!("proxy.upstream {why}"))?,
                false,
            ),
            (None, None, Some(first)) if is_served => (first.clone(), true),
            (None, None, _) => return Ok(None),
        };
        let replicas = flags
            .iter()
            .filter(|_| flags.len() > 1 || !listed.is_empty());
        let replicas = replicas
            .map(|flag| flag.to_string().parse())
            .collect::<Result<_, _>>()?;
        Ok(Some(Self {
            first,
            replicas,
            is_from_endpoints,
        }))
    }
}

impl RouteOptions {
    /// The services of `set` that have an upstream. No two of them take the same requests.
    pub fn plan(&self, set: &PolicySet) -> Result<Vec<ServicePlan>, Error> {
        self.plan_all(set).map_err(Error)
    }

    fn plan_all(&self, set: &PolicySet) -> anyhow::Result<Vec<ServicePlan>> {
        let is_alone = set.iter().nth(1).is_none();
        if !self.upstream.is_empty() && !is_alone {
            bail!(BadOption(
                "--upstream is for one service: give each its own `proxy.upstream`".into()
            ));
        }
        let mut plans: Vec<ServicePlan> = Vec::new();
        let flags: Result<Vec<Upstream>, _> = self.upstream.iter().map(|url| url.parse()).collect();
        let flags = flags.map_err(|why| BadOption(format!("--upstream {why}")))?;
        for policy in set.iter() {
            let plan = self.plan_one(policy, &flags, is_alone);
            if let Some(mut plan) =
                plan.with_context(|| format!("cannot serve `{}`", policy.name()))?
            {
                if self.listen.is_some() && (is_alone || plan.listen.is_none()) {
                    plan.listen.clone_from(&self.listen);
                }
                plans
                    .iter()
                    .try_for_each(|other| other.check_beside(&plan))?;
                plans.push(plan);
            }
        }
        Ok(plans)
    }

    fn plan_one(
        &self,
        policy: &Policy,
        flags: &[Upstream],
        is_alone: bool,
    ) -> anyhow::Result<Option<ServicePlan>> {
        let settings = policy.settings();
        let file = settings.proxy.as_ref().unwrap_or(ProxySettings::built_in());
        let upstreams = match Upstreams::of(flags, settings, is_alone)? {
            Some(upstreams) => upstreams,
            None if file.hosts.is_empty() && file.path_prefix.is_none() => return Ok(None),
            None => bail!("it has a route, but no proxy.upstream"),
        };
        check_scopes(policy)?;
        let listen = file.listen.as_deref().map(host_and_port).transpose();
        let listen = listen.map_err(|why| anyhow!("proxy.listen: {why}"))?;
        Ok(Some(ServicePlan {
            name: policy.name().to_owned(),
            listen,
            tls: identity(
                "tls",
                (&self.tls_cert, &self.tls_key),
                (&file.tls_cert, &file.tls_key),
            )?,
            hosts: file
                .hosts
                .iter()
                .map(|host| host_pattern(host))
                .collect::<Result<_, _>>()?,
            path_prefix: path_prefix(file.path_prefix.as_deref().unwrap_or("/"))?,
            upstreams,
            preserve_host: self.preserve_host || file.preserve_host,
            http2: self.http2 || file.http2,
            connect_timeout: self.connect_timeout.unwrap_or(file.connect_timeout),
            ca_file: self.ca_file.clone().or_else(|| file.ca_file.clone()),
            identity: identity(
                "client",
                (&self.client_cert, &self.client_key),
                (&file.client_cert, &file.client_key),
            )?,
        }))
    }
}

impl ServicePlan {
    /// The service's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    fn check_beside(&self, other: &ServicePlan) -> anyhow::Result<()> {
        if self.listen != other.listen {
            return Ok(());
        }
        let both = format!("`{}` and `{}`", self.name, other.name);
        let share_a_host =
            self.hosts == other.hosts || self.hosts.iter().any(|host| other.hosts.contains(host));
        ensure!(
            !share_a_host || self.path_prefix != other.path_prefix,
            "{both} take the same requests: give them different values of proxy.listen, proxy.hosts or proxy.path_prefix"
        );
        ensure!(
            self.tls == other.tls,
            "{both} share a listener, so they need the same proxy.tls_cert and proxy.tls_key"
        );
        Ok(())
    }
}

/// Reads the TLS files that a policy's `[proxy]` names, as serving it will, and says what is wrong.
pub fn check_tls_files(policy: &Policy) -> Vec<Error> {
    let Some(file) = &policy.settings().proxy else {
        return Vec::new();
    };
    let named = |name, cert, key| identity(name, (&None, &None), (cert, key));
    let roots = tls::Client::load(file.ca_file.as_deref(), None).map(drop);
    let client = named("client", &file.client_cert, &file.client_key)
        .and_then(|files| tls::Client::load(None, files.as_ref()).map(drop));
    let server = named("tls", &file.tls_cert, &file.tls_key)
        .and_then(|files| files.iter().try_for_each(|it| tls::server(it).map(drop)));
    let faults = [roots, client, server].into_iter().filter_map(Result::err);
    Vec::from_iter(
        faults.map(|why| Error(why.context(format!("cannot serve `{}`", policy.name())))),
    )
}

type Files<'a> = (&'a Option<PathBuf>, &'a Option<PathBuf>);

fn identity(name: &str, flags: Files<'_>, keys: Files<'_>) -> anyhow::Result<Option<Identity>> {
    match if flags.0.is_some() { flags } else { keys } {
        (Some(cert), key) => Ok(Some(Identity {
            cert: cert.clone(),
            key: key.as_ref().unwrap_or(cert).clone(),
        })),
        (None, Some(_)) => bail!("proxy.{name}_key needs proxy.{name}_cert"),
        (None, None) => Ok(None),
    }
}

fn host_pattern(text: &str) -> anyhow::Result<String> {
    let name = text.strip_prefix("*.").unwrap_or(text);
    let is_host = name
        .parse::<Authority>()
        .is_ok_and(|parsed| parsed.host() == name);
    ensure!(
        is_host && !name.contains('*'),
        "proxy.hosts takes names without a port, such as \"api.internal\" or \"*.example.com\""
    );
    Ok(text.trim_end_matches('.').to_ascii_lowercase())
}

fn path_prefix(text: &str) -> anyhow::Result<String> {
    let is_path = text
        .parse::<PathAndQuery>()
        .is_ok_and(|parsed| parsed.path() == text);
    ensure!(
        is_path && text.starts_with('/') && !text.contains('*'),
        "proxy.path_prefix takes the start of a path, such as \"/weather\""
    );
    Ok(text.trim_end_matches('/').to_owned())
}

/// Refuses a scope that no request could give, which would turn every keyed one away.
fn check_scopes(policy: &Policy) -> anyhow::Result<()> {
    for keys in policy.all_settings().flat_map(|it| &it.idempotency) {
        let why = match &keys.scope {
            Scope::Code => "the proxy has no code to find a scope",
            Scope::Header(name) if name.starts_with("ballast-") => {
                "the proxy keeps `ballast-` headers for itself"
            }
            _ => continue,
        };
        bail!("{why}: set idempotency.scope to \"none\", or name a header of your own");
    }
    Ok(())
}
