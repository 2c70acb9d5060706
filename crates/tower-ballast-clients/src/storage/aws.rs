//! aws-sdk-s3.

use std::sync::Arc;
use std::time::SystemTime;

use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{Builder, StalledStreamProtectionConfig};
use aws_sigv4::http_request::{
    self, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode,
};
use aws_sigv4::sign::v4::SigningParams;
use aws_smithy_runtime_api::client::auth::AuthSchemeId;
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::identity::ResolveIdentity;
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_runtime_api::client::runtime_components::{GetIdentityResolver, RuntimeComponents};
use aws_smithy_types::body::SdkBody;
use aws_smithy_types::config_bag::ConfigBag;
use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use tempfile::{NamedTempFile, TempPath};
use tokio::io::{AsyncWriteExt, BufWriter};
use tower_ballast::BoxError;
use tower_ballast::http::Body;

use super::signature::{Signature, Signer};
use super::{Connector, timed_out};

impl Connector {
    /// Makes this the HTTP client of an aws-sdk-s3 configuration.
    ///
    /// The SDK's retries and timeouts are turned off, and so is its stalled-stream protection,
    /// which would take a sleep between attempts for a stall.
    pub fn aws_sdk(&self, config: Builder) -> Builder {
        let connector = self.clone();
        config
            .http_client(http_client_fn(move |_, components| {
                SharedHttpConnector::new(Sdk(connector.clone(), Arc::new(components.clone())))
            }))
            .retry_config(RetryConfig::disabled())
            .timeout_config(TimeoutConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
    }
}

#[derive(Debug)]
struct Sdk(Connector, Arc<RuntimeComponents>);

impl HttpConnector for Sdk {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let (connector, signer): (_, Arc<dyn Signer>) = (self.0.clone(), self.1.clone());
        HttpConnectorFuture::new(async move {
            exchange(&connector, request, &signer)
                .await
                .map_err(|error| {
                    if timed_out(&error) {
                        ConnectorError::timeout(error)
                    } else {
                        ConnectorError::other(error, None)
                    }
                })
        })
    }
}

async fn exchange(
    connector: &Connector,
    request: HttpRequest,
    signer: &Arc<dyn Signer>,
) -> Result<HttpResponse, BoxError> {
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
        .send(Request::from_parts(head, body), signer)
        .await?;
    Ok(response.map(SdkBody::from_body_1_x).try_into()?)
}

#[async_trait::async_trait]
impl Signer for RuntimeComponents {
    async fn sign(
        &self,
        mut request: Request<()>,
        earlier: &Signature,
    ) -> Result<HeaderMap, BoxError> {
        let resolver = self.identity_resolver(AuthSchemeId::new("sigv4"));
        let resolver = resolver.ok_or("the client has no credentials")?;
        let identity = resolver.resolve_identity(self, &ConfigBag::base()).await?;
        // S3 signs a path as it is sent.
        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        let params = SigningParams::builder()
            .identity(&identity)
            .region(&earlier.region)
            .name("s3")
            .time(SystemTime::now())
            .settings(settings)
            .build()?;
        let headers = request.headers().iter();
        let headers =
            headers.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let digest = request.headers().get("x-amz-content-sha256");
        let digest = digest.ok_or("the request has no digest")?.to_str()?;
        let body = SignableBody::Precomputed(digest.into());
        let signable = SignableRequest::new("GET", request.uri().to_string(), headers, body)?;
        let (instructions, _) = http_request::sign(signable, &params.into())?.into_parts();
        instructions.apply_to_request_http1x(&mut request);
        Ok(request.into_parts().0.headers)
    }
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
