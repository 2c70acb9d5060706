//! HTTP for lakeFS and the web, each through the stack with a policy of its own.

use std::path::Path;

use http::{
    HeaderValue, Method, Request, Response, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, LOCATION},
};
use http_body_util::BodyExt;
use tokio::io::AsyncWriteExt;
use tower::{Layer, ServiceExt, util::BoxCloneSyncService};
use tower_ballast::http::Body;
use url::Url;

use super::{
    settings::{Env, transfer_policy, transport},
    transfer::{Transfer, open_for_download},
};
use crate::error::{At, Error, ErrorKind, Result, chain};

const MAX_REPLY_BYTES: usize = 32 << 20;
const MAX_REDIRECTS: usize = 10;

pub(crate) fn authorization(credentials: String) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(credentials)
        .map_err(|_| Error::usage("the credentials cannot be sent in a header"))?;
    value.set_sensitive(true);
    Ok(value)
}

pub(super) struct Http {
    stack: BoxCloneSyncService<Request<Body>, Response<Body>, tower_ballast::Error>,
    authorization: Option<HeaderValue>,
}

/// A request that failed, and the status if there was a reply.
pub(super) struct Fault {
    pub(super) status: Option<StatusCode>,
    error: Error,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self {
            status: None,
            error,
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        fault.error
    }
}

impl Http {
    pub(super) fn new(service: &str, env: &Env, credentials: Option<String>) -> Result<Self> {
        let stack = transfer_policy(service, env)?
            .http_client()
            .layer(transport(env));
        Ok(Self {
            stack: BoxCloneSyncService::new(stack),
            authorization: credentials.map(authorization).transpose()?,
        })
    }

    /// Sends a request, with a body of the given media type, and reads the reply.
    pub(super) async fn send(
        &self,
        method: Method,
        url: &Url,
        body: Option<(&str, Body)>,
    ) -> Result<Vec<u8>, Fault> {
        let response = succeeded(self.exchange(method, url, body, true).await?).await?;
        Ok(response
            .into_body()
            .bytes(MAX_REPLY_BYTES)
            .await
            .map_err(|error| broken(&*error))?
            .into())
    }

    /// Streams a body to a file. Credentials do not follow a redirect to another origin.
    pub(super) async fn download(&self, first: &Url, to: &Path) -> Result<Transfer> {
        let mut url = first.clone();
        for _ in 0..MAX_REDIRECTS {
            let response = self
                .exchange(Method::GET, &url, None, url.origin() == first.origin())
                .await?;
            let location = response
                .headers()
                .get(LOCATION)
                .and_then(|location| url.join(location.to_str().ok()?).ok());
            if let Some(next) = location.filter(|_| response.status().is_redirection()) {
                url = next;
                continue;
            }
            let mut body = succeeded(response).await?.into_body();
            let mut file = open_for_download(to).await?;
            while let Some(frame) = body.frame().await {
                let frame = match frame {
                    Ok(frame) => frame,
                    Err(error) => return Ok(Transfer::Cut(broken(&error))),
                };
                if let Some(data) = frame.data_ref() {
                    file.write_all(data).await.at(to)?;
                }
            }
            return file.flush().await.at(to).map(|()| Transfer::Whole);
        }
        Err(Error::unavailable(format_args!(
            "it redirects more than {MAX_REDIRECTS} times"
        )))
    }

    async fn exchange(
        &self,
        method: Method,
        url: &Url,
        body: Option<(&str, Body)>,
        authorized: bool,
    ) -> Result<Response<Body>> {
        let mut request = Request::builder().method(method).uri(url.as_str());
        if let Some(authorization) = self.authorization.as_ref().filter(|_| authorized) {
            request = request.header(AUTHORIZATION, authorization);
        }
        let request = match body {
            Some((media_type, body)) => request.header(CONTENT_TYPE, media_type).body(body),
            None => request.body(Body::empty()),
        };
        Box::pin(self.stack.clone().oneshot(request.map_err(Error::usage)?))
            .await
            .map_err(|error| broken(&error))
    }
}

fn broken(error: &(dyn std::error::Error + 'static)) -> Error {
    Error::unavailable(chain(error))
}

async fn succeeded(response: Response<Body>) -> Result<Response<Body>, Fault> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = response
        .into_body()
        .bytes(64 << 10)
        .await
        .unwrap_or_default();
    let said = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
    let said = said["message"]
        .as_str()
        .map(|message| format!(": {:.300}", message.escape_debug().to_string()))
        .unwrap_or_default();
    let (kind, what) = match status {
        StatusCode::NOT_FOUND | StatusCode::GONE => {
            (ErrorKind::Refused, "it is missing; the server answered")
        }
        _ => (ErrorKind::Unavailable, "the server answered"),
    };
    Err(Fault {
        status: Some(status),
        error: Error::new(kind, format_args!("{what} {status}{said}")),
    })
}
