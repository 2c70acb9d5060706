use std::borrow::Cow;

use http::HeaderMap;

use crate::http::headers::IDEMPOTENCY_KEY;

/// The key: bare, as Stripe has it, or a quoted string (RFC 9651), as the IETF draft has it.
#[inline]
pub(super) fn key(headers: &HeaderMap) -> Result<Option<Cow<'_, str>>, &'static str> {
    let mut values = headers.get_all(&IDEMPOTENCY_KEY).iter();
    let Some(value) = values.next() else {
        return Ok(None);
    };
    if values.any(|other| other != value) {
        return Err("is given more than once");
    }
    let text = value.to_str().map_err(|_| "is not printable ASCII")?.trim();
    text.strip_prefix('"')
        .map_or(Ok(text.into()), unquote)
        .map(Some)
}

fn unquote(after_quote: &str) -> Result<Cow<'_, str>, &'static str> {
    let (mut key, mut rest) = (String::new(), after_quote.chars());
    loop {
        match rest.next().ok_or("has no closing quote")? {
            '\\' => key.push(
                rest.next()
                    .filter(|c| matches!(c, '"' | '\\'))
                    .ok_or("has a bad escape")?,
            ),
            // Parameters may follow a structured value, and are no part of it.
            '"' if matches!(rest.next(), None | Some(';')) => return Ok(key.into()),
            '"' => return Err("has text after its closing quote"),
            other => key.push(other),
        }
    }
}
