//! object_store's S3 and GCS clients.

use http::HeaderMap;
use http_body_util::BodyExt;
use object_store::aws::AmazonS3Builder;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::{ClientConfigKey, ClientOptions, RetryConfig};
use tower_ballast::BoxError;
use tower_ballast::http::Body;

use super::{Connector, timed_out};

impl Connector {
    /// Makes this the HTTP client of an object_store S3 store, and turns that store's retries off.
    ///
    /// Of its `ClientOptions` for connections, only `allow_http` and the default headers apply.
    pub fn s3(&self, builder: AmazonS3Builder) -> AmazonS3Builder {
        builder
            .with_http_connector(Factory(self.clone()))
            .with_retry(no_retries())
    }

    /// Like [`s3`](Self::s3), for Google Cloud Storage.
    pub fn gcs(&self, builder: GoogleCloudStorageBuilder) -> GoogleCloudStorageBuilder {
        builder
            .with_http_connector(Factory(self.clone()))
            .with_retry(no_retries())
    }
}

fn no_retries() -> RetryConfig {
    RetryConfig {
        max_retries: 0,
        ..RetryConfig::default()
    }
}

#[derive(Debug)]
struct Factory(Connector);

impl HttpConnector for Factory {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        // The option comes back as it was written, in any of the spellings that object_store takes.
        let allow_http = options
            .get_config_value(&ClientConfigKey::AllowHttp)
            .is_some_and(|value| {
                ["1", "true", "on", "yes", "y"]
                    .iter()
                    .any(|yes| value.eq_ignore_ascii_case(yes))
            });
        let default_headers = options.get_default_headers().cloned().unwrap_or_default();
        Ok(HttpClient::new(Client {
            connector: self.0.clone(),
            allow_http,
            default_headers,
        }))
    }
}

struct Client {
    connector: Connector,
    allow_http: bool,
    default_headers: HeaderMap,
}

// By hand, because a default header may be a secret.
impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

#[async_trait::async_trait]
impl HttpService for Client {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if !self.allow_http && request.uri().scheme_str() != Some("https") {
            return Err(failed(
                "the endpoint is not HTTPS, and `allow_http` is not set".into(),
            ));
        }
        let mut request = request.map(|body| match body.as_bytes() {
            Some(bytes) => bytes.clone().into(),
            None => Body::reopenable(Some(body.content_length() as u64), move || {
                Body::new(body.clone())
            }),
        });
        let own = std::mem::replace(request.headers_mut(), self.default_headers.clone());
        request.headers_mut().extend(own);
        let response = self.connector.send(request).await.map_err(failed)?;
        Ok(response.map(|body| HttpResponseBody::new(body.map_err(|error| failed(error.into())))))
    }
}

fn failed(error: BoxError) -> HttpError {
    let kind = if timed_out(&error) {
        HttpErrorKind::Timeout
    } else {
        HttpErrorKind::Unknown
    };
    HttpError::new_boxed(kind, error)
}
