//! Signed requests. Each try has a new signature, so what counts is who signed.

use http::Request;

use crate::http::headers::{IDEMPOTENCY_KEY, text};

/// The headers whose parameters say who signed, and what.
const SIGNED: [&str; 3] = ["authorization", "signature", "signature-input"];
/// Schemes whose value is `signer:signature`.
const COLON_SCHEMES: [&str; 5] = ["aws", "goog1", "oss", "sharedkey", "sharedkeylite"];
/// The signature, in AWS Signature Version 4 and its like, OAuth 1, Digest and Hawk.
const PROOFS: [&str; 4] = ["signature", "oauth_signature", "response", "mac"];
#[rustfmt::skip]
const SIGNERS: [&str; 7] = ["credential", "keyid", "id", "username", "realm", "oauth_consumer_key", "oauth_token"];

/// Who signed, if this header holds a signature and says so.
pub(super) fn of(name: &str, value: &[u8]) -> Option<String> {
    let value = str::from_utf8(value)
        .ok()
        .filter(|_| SIGNED.contains(&name))?;
    let (scheme, rest) = match name {
        "authorization" => value.split_once(' ')?,
        _ => ("", value),
    };
    let scheme = scheme.to_ascii_lowercase();
    if COLON_SCHEMES.contains(&scheme.as_str()) {
        return Some(format!("{scheme} {}", rest.split_once(':')?.0));
    }
    let (mut signer, mut is_signed) = (Vec::new(), name == "signature-input");
    for (parameter, value) in rest
        .split([',', ';', '&'])
        .filter_map(|it| it.split_once('='))
    {
        let (parameter, value) = (parameter.trim().to_ascii_lowercase(), value.trim());
        is_signed |= PROOFS.contains(&parameter.as_str());
        match parameter.as_str() {
            // The date follows the key's id.
            "credential" => signer.push(value.split('/').next()?.to_owned()),
            known if SIGNERS.contains(&known) => signer.push(format!("{known}={value}")),
            _ => {}
        }
    }
    signer.sort();
    (is_signed && !signer.is_empty()).then(|| format!("{scheme} {}", signer.join(",")))
}

/// Whether a header with this name only proves what another one claims.
pub(super) fn is_proof(name: &str) -> bool {
    name == "dpop" || name.split('-').any(|word| word == "signature")
}

/// Whether the signature covers the idempotency key, which then cannot be changed.
pub(super) fn covers_key<B>(request: &Request<B>) -> bool {
    SIGNED.iter().any(|name| {
        text(request.headers(), *name).is_some_and(|value| {
            of(name, value.as_bytes()).is_some()
                && value
                    .to_ascii_lowercase()
                    .contains(IDEMPOTENCY_KEY.as_str())
        })
    })
}
