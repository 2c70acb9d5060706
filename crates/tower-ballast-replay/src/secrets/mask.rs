//! Replacing the values of secrets in what a step wrote.

use std::cmp::Reverse;

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use tower_ballast::credential::Secrecy;

use crate::blobs::to_json;

pub(crate) const HIDDEN: &str = "[secret]";
/// A shorter part of a secret, such as the line `}`, is no secret by itself.
const MIN_PART_BYTES: usize = 4;
/// A longer secret is looked for in pieces.
const MAX_PATTERN_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub(crate) struct Mask {
    /// Longest first, so that no secret is left half shown by one that it starts with.
    patterns: Vec<Vec<u8>>,
}

impl Mask {
    /// Hides each secret, its lines, the password within it, and their usual encodings.
    pub(crate) fn new<'a>(secrets: impl Iterator<Item = &'a str>) -> Self {
        let mut patterns = Vec::new();
        for secret in secrets {
            let in_urls = super::urls::credentials(secret, Secrecy::Credential);
            let settings = super::settings(secret).filter(|(_, it)| *it == Secrecy::Credential);
            let parts = (secret.lines().map(str::trim))
                .chain(in_urls.into_iter().map(|span| &secret[span]))
                .chain(settings.map(|(value, _)| value))
                .filter(|part| part.len() >= MIN_PART_BYTES);
            for form in parts.flat_map(forms).chain([secret.to_owned()]) {
                patterns.extend(form.as_bytes().chunks(MAX_PATTERN_BYTES).map(Vec::from));
            }
        }
        patterns.sort_by(|a, b| (Reverse(a.len()), a).cmp(&(Reverse(b.len()), b)));
        patterns.dedup();
        Self { patterns }
    }

    /// How many bytes the longest secret has.
    pub(crate) fn reach(&self) -> usize {
        self.patterns.first().map_or(0, Vec::len)
    }

    pub(crate) fn text(&self, text: &str) -> String {
        let (masked, _) = self.bytes(text.as_bytes(), text.len());
        String::from_utf8_lossy(&masked).into_owned()
    }

    /// Masks `bytes` up to `end`, or to the end of a secret that lies across it, and says how far that was.
    pub(crate) fn bytes(&self, bytes: &[u8], end: usize) -> (Vec<u8>, usize) {
        if self.patterns.is_empty() {
            return (bytes[..end].into(), end);
        }
        let mut starts = [false; 256];
        for pattern in &self.patterns {
            starts[usize::from(pattern[0])] = true;
        }
        let (mut masked, mut at) = (Vec::with_capacity(end), 0);
        while at < end {
            let rest = &bytes[at..];
            if starts[usize::from(rest[0])]
                && let Some(found) = self.patterns.iter().find(|it| rest.starts_with(it))
            {
                masked.extend(HIDDEN.as_bytes());
                at += found.len();
            } else {
                masked.push(rest[0]);
                at += 1;
            }
        }
        (masked, at)
    }
}

/// As it is, and as JSON, a URL, base64 and a shell's trace write it.
fn forms(secret: &str) -> [String; 6] {
    const ESCAPED: &percent_encoding::AsciiSet = &percent_encoding::NON_ALPHANUMERIC
        .remove(b'-')
        .remove(b'_')
        .remove(b'.')
        .remove(b'~');
    let json = to_json(&secret);
    [
        secret.into(),
        json[1..json.len() - 1].into(),
        percent_encoding::utf8_percent_encode(secret, ESCAPED).to_string(),
        url::form_urlencoded::byte_serialize(secret.as_bytes()).collect(),
        STANDARD_NO_PAD.encode(secret),
        secret.replace('\'', r"'\''"),
    ]
}
