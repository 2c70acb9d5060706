//! Asks a running program's admin router.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use http::header::AUTHORIZATION;
use http::{Method, Request, StatusCode};
use serde_json::Value;
use tower_ballast::http::Body;
use tower_ballast_proxy::Upstream;

use crate::output::WrongCall;

const TIME_LIMIT: Duration = Duration::from_secs(30);
/// Room for about a million breakers.
const MAX_REPLY: usize = 256 << 20;

pub(crate) const NOT_ADMIN: &str =
    "the reply is not an admin router's; check the port and path in --admin";

#[derive(Debug, clap::Args)]
pub(crate) struct AdminClient {
    /// Where the admin router is: HOST:PORT, or a URL with the path that it is mounted at
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "BALLAST_ADMIN",
        hide_env_values = true
    )]
    admin: Option<String>,
    /// Trust these PEM certificates instead of the system's
    #[arg(long, global = true, value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

impl AdminClient {
    /// Sends a request for `target`, which is relative to where the router is mounted.
    pub(crate) async fn ask(
        &self,
        method: Method,
        target: &str,
        token: Option<String>,
    ) -> anyhow::Result<Value> {
        let mut request = Request::builder().method(method).uri(target);
        if let Some(token) = token {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        tokio::time::timeout(TIME_LIMIT, self.send(request))
            .await
            .map_err(|_| anyhow!("the admin router did not answer within {TIME_LIMIT:?}"))?
    }

    async fn send(&self, request: http::request::Builder) -> anyhow::Result<Value> {
        let server = locate(self.admin.as_deref())?;
        let request = request.body(Body::empty())?;
        let response = server.send(request, self.ca_file.as_deref()).await;
        let response = response.map_err(anyhow::Error::from_boxed);
        let response = response.with_context(|| format!("cannot reach {server}"))?;
        let status = response.status();
        let body = response.into_body().bytes(MAX_REPLY).await;
        let body = body.map_err(|error| anyhow!("cannot read the reply: {error}"))?;
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        match (status, reply["title"].as_str()) {
            (StatusCode::OK, _) => Ok(reply),
            (StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND, Some(why)) => {
                Err(WrongCall(why.to_owned()).into())
            }
            (StatusCode::UNAUTHORIZED, Some(why)) => {
                bail!("{why}; set BALLAST_ADMIN_TOKEN or --admin-token-file")
            }
            (_, Some(why)) => bail!("{why}"),
            (_, None) => bail!("{status}: {NOT_ADMIN}"),
        }
    }
}

/// The server, and the path that the router is mounted at. Errors leave out the text, which may
/// hold a password.
fn locate(admin: Option<&str>) -> Result<Upstream, WrongCall> {
    let wrong = || {
        WrongCall(
            "--admin (or BALLAST_ADMIN) takes HOST:PORT or http[s]://HOST[:PORT][/PATH]".into(),
        )
    };
    let admin = admin.ok_or_else(wrong)?.trim();
    let scheme = if admin.contains("://") { "" } else { "http://" };
    format!("{scheme}{admin}").parse().map_err(|_| wrong())
}
