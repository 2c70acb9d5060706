//! Keeps a SigV4 signature valid while the stack sends its request to other replicas, and later.

use std::sync::Arc;
use std::time::Duration;

use http::header::{AUTHORIZATION, HOST};
use http::{HeaderMap, HeaderValue, Method, Request, Uri};
use tokio::time::Instant;
use tower_ballast::BoxError;
use tower_ballast::http::Body;

/// S3 takes a signature for 15 minutes. The rest is left for clocks that disagree.
const FRESH_FOR: Duration = Duration::from_mins(5);

/// Signs with the credentials of the client that made a request.
#[async_trait::async_trait]
pub(super) trait Signer: Send + Sync {
    /// Gives `request`'s headers with a signature of now.
    async fn sign(&self, request: Request<()>, earlier: &Signature) -> Result<HeaderMap, BoxError>;
}

/// What an `Authorization` header says.
pub(super) struct Signature {
    #[cfg_attr(not(feature = "object_store"), expect(dead_code))]
    pub(super) key_id: String,
    pub(super) region: String,
    service: String,
    headers: String,
}

impl Signature {
    fn of(headers: &HeaderMap) -> Option<Self> {
        let text = headers.get(AUTHORIZATION)?.to_str().ok()?;
        let fields = text.strip_prefix("AWS4-HMAC-SHA256 ")?;
        let field = |name| {
            fields
                .split(',')
                .find_map(|field| field.trim().strip_prefix(name))
        };
        let scope: Vec<_> = field("Credential=")?.rsplitn(5, '/').collect();
        let [_, service, region, _date, key_id] = scope[..] else {
            return None;
        };
        Some(Self {
            key_id: key_id.into(),
            region: region.into(),
            service: service.into(),
            headers: field("SignedHeaders=")?.into(),
        })
    }
}

pub(super) fn is_signed(headers: &HeaderMap) -> bool {
    headers
        .get(AUTHORIZATION)
        .is_some_and(|value| value.as_bytes().starts_with(b"AWS4-"))
}

/// A download's extension, with which a late resume is signed again.
#[derive(Clone)]
struct Renewal {
    signer: Arc<dyn Signer>,
    signed_at: Instant,
    uri: Uri,
}

/// For a request that is about to enter the stack.
pub(super) fn preserve(request: &mut Request<Body>, signer: &Arc<dyn Signer>) {
    if !is_signed(request.headers()) {
        return;
    }
    let uri = request.uri().clone();
    // The URI's host was signed, and an endpoint takes its place there.
    if let Some(Ok(host)) = signed_host(&uri).map(HeaderValue::from_str) {
        request.headers_mut().entry(HOST).or_insert(host);
    }
    if request.method() == Method::GET {
        request.extensions_mut().insert(Renewal {
            signer: signer.clone(),
            signed_at: Instant::now(),
            uri,
        });
    }
}

/// Both clients leave out a port that is the scheme's own.
fn signed_host(uri: &Uri) -> Option<&str> {
    match (uri.scheme_str()?, uri.port_u16()) {
        ("http", Some(80)) | ("https", Some(443)) => uri.host(),
        _ => Some(uri.authority()?.as_str()),
    }
}

/// For an attempt that is about to be sent. If this fails, the old signature may still be taken.
pub(super) async fn renew_if_old(request: &mut Request<Body>) {
    let renewal = request.extensions_mut().remove::<Renewal>();
    let Some(renewal) = renewal.filter(|renewal| renewal.signed_at.elapsed() > FRESH_FOR) else {
        return;
    };
    // A fallback gets no credentials, and S3 Express has sessions of its own.
    let Some(earlier) = Signature::of(request.headers()).filter(|it| it.service == "s3") else {
        return;
    };
    let made_by_signer = ["host", "x-amz-date", "x-amz-security-token"];
    let mut unsigned = Request::new(());
    *unsigned.uri_mut() = renewal.uri;
    for (name, value) in request.headers() {
        if earlier.headers.split(';').any(|signed| name == signed)
            && !made_by_signer.contains(&name.as_str())
        {
            unsigned.headers_mut().append(name, value.clone());
        }
    }
    match renewal.signer.sign(unsigned, &earlier).await {
        Ok(signed) => {
            request.headers_mut().remove("x-amz-security-token");
            request.headers_mut().extend(signed);
        }
        Err(error) => tracing::warn!(%error, "cannot sign a download again"),
    }
}
