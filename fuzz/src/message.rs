//! Input laid out as HTTP/1 is: a first line, headers, an empty line and a body.

use http::{HeaderMap, HeaderName, HeaderValue};

pub(crate) struct Message<'a> {
    pub(crate) first_line: &'a str,
    pub(crate) headers: HeaderMap,
    pub(crate) body: &'a [u8],
}

impl<'a> Message<'a> {
    /// Leaves out a line that is no header, as it could not have come this far.
    pub(crate) fn parse(input: &'a [u8]) -> Option<Self> {
        let (head, body) = match input.windows(2).position(|pair| pair == b"\n\n") {
            Some(end) => (&input[..end], &input[end + 2..]),
            None => (input, &[][..]),
        };
        let mut lines = head.split(|byte| *byte == b'\n');
        Some(Self {
            first_line: str::from_utf8(lines.next()?).ok()?,
            headers: lines.filter_map(header).collect(),
            body,
        })
    }
}

fn header(line: &[u8]) -> Option<(HeaderName, HeaderValue)> {
    let colon = line.iter().position(|byte| *byte == b':')?;
    Some((
        HeaderName::from_bytes(&line[..colon]).ok()?,
        HeaderValue::from_bytes(line[colon + 1..].trim_ascii()).ok()?,
    ))
}
