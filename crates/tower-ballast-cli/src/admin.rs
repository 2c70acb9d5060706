//! The admin port: serving it beside the proxy, and the token that both ends need.

use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::routing::get;
use http::StatusCode;
use tower_ballast::http::Admin;
use tower_ballast_proxy::serve_admin;

use crate::output::WrongCall;

const TOKEN_VARIABLE: &str = "BALLAST_ADMIN_TOKEN";
const MAX_TOKEN: usize = 4_096;

/// The token is never an argument, because other users can read those.
#[derive(Debug, clap::Args)]
pub(crate) struct TokenArg {
    /// A file that holds the admin token, which changing a breaker needs [default: the value of BALLAST_ADMIN_TOKEN]
    #[arg(long, global = true, value_name = "FILE")]
    admin_token_file: Option<PathBuf>,
}

impl TokenArg {
    pub(crate) fn read(&self) -> Result<Option<String>, WrongCall> {
        let (source, text) = match &self.admin_token_file {
            Some(path) => {
                let source = format!("--admin-token-file {}", path.display());
                let mut bytes = Vec::new();
                std::fs::File::open(path)
                    .and_then(|file| file.take(4 * MAX_TOKEN as u64).read_to_end(&mut bytes))
                    .map_err(|error| WrongCall(format!("cannot read {source}: {error}")))?;
                (source, encoding_rs::UTF_8.decode(&bytes).0.into_owned())
            }
            None => match std::env::var_os(TOKEN_VARIABLE).filter(|text| !text.is_empty()) {
                Some(text) => (
                    TOKEN_VARIABLE.to_owned(),
                    text.to_string_lossy().into_owned(),
                ),
                None => return Ok(None),
            },
        };
        let token = text.trim();
        if !(1..=MAX_TOKEN).contains(&token.len()) || !token.bytes().all(|b| b.is_ascii_graphic()) {
            let rule = format!("1 to {MAX_TOKEN} printable ASCII characters, with no spaces");
            return Err(WrongCall(format!("{source} must hold a token of {rule}")));
        }
        Ok(Some(token.to_owned()))
    }
}

/// Starts serving `admin` and `/readyz` at `addr`, until the runtime ends. Gives a line that says so.
pub(crate) async fn serve(
    addr: &str,
    admin: Admin,
    token: &TokenArg,
    is_ready: Arc<AtomicBool>,
) -> anyhow::Result<String> {
    let token = token.read()?;
    let access = if token.is_some() { "" } else { " (read-only)" };
    let readiness = async move || match is_ready.load(Ordering::Relaxed) {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "starting or stopping\n"),
    };
    let router = admin.token(&token.unwrap_or_default()).router();
    let url = serve_admin(addr, router.route("/readyz", get(readiness))).await?;
    Ok(format!("admin on {url}{access}"))
}
