//! aws-sdk-s3.

use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{Builder, StalledStreamProtectionConfig};
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use http_body_util::BodyExt;
use tempfile::{NamedTempFile, TempPath};
use tokio::io::{AsyncWriteExt, BufWriter};
use tower_ballast::BoxError;
use tower_ballast::http::Body;

use super::{Connector, timed_out};

impl Connector {
    /// Makes this the HTTP client of an aws-sdk-s3 configuration.
    ///
    /// The SDK's retries and timeouts are turned off, and so is its stalled-stream protection,
    /// which would take a sleep between attempts for a stall.
    pub fn aws_sdk(&self, config: Builder) -> Builder {
        let connector = SharedHttpConnector::new(Sdk(self.clone()));
        config
            .http_client(http_client_fn(move |_, _| connector.clone()))
            .retry_config(RetryConfig::disabled())
            .timeout_config(TimeoutConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
    }
}

#[derive(Debug)]
struct Sdk(Connector);

impl HttpConnector for Sdk {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let connector = self.0.clone();
        HttpConnectorFuture::new(async move {
            exchange(&connector, request).await.map_err(|error| {
                if timed_out(&error) {
                    ConnectorError::timeout(error)
                } else {
                    ConnectorError::other(error, None)
                }
            })
        })
    }
}

async fn exchange(connector: &Connector, request: HttpRequest) -> Result<HttpResponse, BoxError> {
    let (head, body) = request.try_into_http1x()?.into_parts();
    let payload = head.headers.get("x-amz-content-sha256");
    let (body, _spooled) =
        if payload.is_some_and(|kind| kind.as_bytes().starts_with(b"STREAMING-AWS4")) {
            let path = spool(body).await?;
            (Body::file(&path).await?, Some(path))
        } else {
            (replayable(body), None)
        };
    let response = connector
        .send(http::Request::from_parts(head, body))
        .await?;
    Ok(response.map(SdkBody::from_body_1_x).try_into()?)
}

/// Bytes and files are opened afresh for each attempt. Other streams are recorded as they go.
fn replayable(body: SdkBody) -> Body {
    if body.content_length() == Some(0) || body.try_clone().is_none() {
        return Body::new(body);
    }
    Body::reopenable(body.content_length(), move || {
        Body::new(body.try_clone().unwrap_or_else(SdkBody::taken))
    })
}

/// Over plain HTTP the SDK signs each chunk of a stream, chaining from the last signature that it
/// made. A reopened stream would go on from the wrong one, so the signed bytes are kept on disk.
async fn spool(mut body: SdkBody) -> Result<TempPath, BoxError> {
    let (file, path) = NamedTempFile::with_prefix("ballast-upload-")?.into_parts();
    let mut file = BufWriter::with_capacity(1 << 20, tokio::fs::File::from_std(file));
    while let Some(frame) = body.frame().await {
        if let Some(data) = frame?.data_ref() {
            file.write_all(data).await?;
        }
    }
    file.flush().await?;
    Ok(path)
}
