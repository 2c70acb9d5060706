//! object_store's S3 and GCS clients.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::header::{AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request};
use http_body_util::BodyExt;
use object_store::aws::{AmazonS3Builder, AwsAuthorizer};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody,
    HttpResponse, HttpResponseBody, HttpService,
};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::{ClientConfigKey, ClientOptions, RetryConfig};
use tower_ballast::http::Body;
use tower_ballast::policy::Config;
use tower_ballast::{BoxError, Policies, Repeat, ServicePolicy};

use super::proxy::Proxies;
use super::signature::{self, Signature, Signer};
use super::{Connector, Transport, rules, timed_out};

/// What a [`Connector`] was made of.
#[derive(Clone, Debug)]
pub(super) struct Parts {
    pub(super) policy: ServicePolicy,
    pub(super) client: super::Client,
    pub(super) is_built_in: bool,
}

impl Connector {
    /// Makes this the HTTP client of an object_store S3 store, and turns that store's retries off.
    ///
    /// Of its `ClientOptions` for connections, only `allow_http`, `proxy_url`, `proxy_excludes`,
    /// `user_agent` and the default headers apply.
    pub fn s3(&self, builder: AmazonS3Builder) -> AmazonS3Builder {
        let factory = Factory::new(self, Some(builder.clone()));
        builder
            .with_http_connector(factory)
            .with_retry(no_retries())
    }

    /// Like [`s3`](Self::s3), for Google Cloud Storage.
    pub fn gcs(&self, builder: GoogleCloudStorageBuilder) -> GoogleCloudStorageBuilder {
        builder
            .with_http_connector(Factory::new(self, None))
            .with_retry(no_retries())
    }
}

fn no_retries() -> RetryConfig {
    RetryConfig {
        max_retries: 0,
        ..RetryConfig::default()
    }
}

#[derive(Clone)]
struct Factory {
    connector: Connector,
    /// As it was given. Its credentials sign a download again.
    builder: Option<Arc<AmazonS3Builder>>,
    has_fetched_credentials: Arc<AtomicBool>,
    /// It serves the copy of the store that is made for signing.
    is_copy: bool,
}

impl Factory {
    fn new(connector: &Connector, builder: Option<AmazonS3Builder>) -> Self {
        Self {
            connector: connector.clone(),
            builder: builder.map(Arc::new),
            has_fetched_credentials: Arc::default(),
            is_copy: false,
        }
    }

    fn connector_for(&self, options: &ClientOptions) -> Result<Connector, BoxError> {
        let Parts {
            policy,
            is_built_in,
            ..
        } = &self.connector.parts;
        let url = options.get_config_value(&ClientConfigKey::ProxyUrl);
        let Some(url) = url.filter(|_| *is_built_in) else {
            return Ok(self.connector.clone());
        };
        let excluded = options.get_config_value(&ClientConfigKey::ProxyExcludes);
        let proxies = Proxies::only(&url, &excluded.unwrap_or_default());
        let proxies = proxies.ok_or("`proxy_url` is not the URL of a proxy")?;
        Ok(Connector::with_client(policy, Transport::through(proxies)))
    }

    fn client(&self, options: &ClientOptions) -> Result<Client, BoxError> {
        // The option comes back as it was written, in any of the spellings that object_store takes.
        let allow_http = options
            .get_config_value(&ClientConfigKey::AllowHttp)
            .is_some_and(|value| {
                ["1", "true", "on", "yes", "y"]
                    .iter()
                    .any(|yes| value.eq_ignore_ascii_case(yes))
            });
        let mut default_headers = options.get_default_headers().cloned().unwrap_or_default();
        if let Some(agent) = options.get_config_value(&ClientConfigKey::UserAgent) {
            default_headers.insert(USER_AGENT, HeaderValue::try_from(agent)?);
        }
        let connector = self.connector_for(options)?;
        // Credentials come from another service, so the bucket's endpoints, breaker and limits are not theirs.
        let config = Config::new()
            .repeat(Repeat::Safe)
            .timeout(|timeout| timeout.total(Duration::from_secs(30)));
        let policy = Policies::new([("credentials", config)])?.service("credentials")?;
        Ok(Client {
            for_credentials: Connector::with_client(&policy, connector.parts.client.clone()),
            connector,
            factory: Arc::new(self.clone()),
            allow_http,
            default_headers,
        })
    }
}

impl HttpConnector for Factory {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let store = "tower-ballast";
        let client = self
            .client(options)
            .map_err(|source| object_store::Error::Generic { store, source })?;
        Ok(HttpClient::new(client))
    }
}

#[async_trait::async_trait]
impl Signer for Factory {
    async fn sign(&self, request: Request<()>, earlier: &Signature) -> Result<HeaderMap, BoxError> {
        let builder = self
            .builder
            .as_deref()
            .ok_or("it is not an S3 store")?
            .clone();
        let copy = Self {
            is_copy: true,
            ..self.clone()
        };
        let store = builder
            .with_bucket_name("unused")
            .with_http_connector(copy)
            .with_retry(no_retries())
            .build()?;
        let credential = store.credentials().get_credential().await?;
        // Only temporary credentials change their key.
        if credential.key_id != earlier.key_id && credential.token.is_none() {
            return Err("the store's credentials were set after `Connector::s3`".into());
        }
        let mut request = request.map(|()| HttpRequestBody::empty());
        AwsAuthorizer::new(&credential, "s3", &earlier.region).try_authorize(&mut request, None)?;
        Ok(request.into_parts().0.headers)
    }
}

/// object_store fetches credentials through the same connector, and does not mark those requests.
fn is_for_credentials(request: &HttpRequest) -> bool {
    let (headers, uri) = (request.headers(), request.uri());
    let is_for_metadata = [
        "x-aws-ec2-metadata-token-ttl-seconds",
        "x-aws-ec2-metadata-token",
        "metadata-flavor",
    ]
    .iter()
    .any(|name| headers.contains_key(*name));
    match headers.get(AUTHORIZATION) {
        _ if signature::is_signed(headers) => false,
        _ if is_for_metadata => true,
        // Google's signing service; or else the token of an EKS pod, which has no scheme.
        Some(value) => {
            uri.path().ends_with(":signBlob") || !value.as_bytes().starts_with(b"Bearer ")
        }
        // The exchange of a token, by STS or OAuth.
        None if request.method() == Method::POST => rules::repeat(request).is_none(),
        // ECS, and the first version of EC2's service.
        None => {
            uri.host() == Some("169.254.170.2") || uri.path().starts_with("/latest/meta-data/iam/")
        }
    }
}

struct Client {
    connector: Connector,
    for_credentials: Connector,
    factory: Arc<Factory>,
    allow_http: bool,
    default_headers: HeaderMap,
}

// By hand, because a default header or the builder may hold a secret.
impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Factory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Factory").finish_non_exhaustive()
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
        let mut connector = &self.connector;
        if is_for_credentials(&request) {
            let has_fetched = &self.factory.has_fetched_credentials;
            // The copy lacks credentials that were set later, and must not take the machine's instead.
            if self.factory.is_copy && !has_fetched.load(Ordering::Relaxed) {
                return Err(failed(
                    "the store's credentials were set after `Connector::s3`".into(),
                ));
            }
            has_fetched.store(true, Ordering::Relaxed);
            connector = &self.for_credentials;
        }
        let mut request = request.map(|body| match body.as_bytes() {
            Some(bytes) => bytes.clone().into(),
            None => Body::reopenable(Some(body.content_length() as u64), move || {
                Body::new(body.clone())
            }),
        });
        let own = std::mem::replace(request.headers_mut(), self.default_headers.clone());
        request.headers_mut().extend(own);
        let signer: Arc<dyn Signer> = self.factory.clone();
        let response = connector.send(request, &signer).await.map_err(failed)?;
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
