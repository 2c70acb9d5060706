//! Reads JSON of which only the start may be in hand.

use serde_json::Value;

/// The way to a value: the keys of objects, and `"0"` for the first item of a list.
type Place = &'static [&'static str];

/// Where APIs put an error's code.
const CODE_PLACES: &[Place] = &[
    &["error", "code"],
    &["error", "type"],
    &["error", "details", "error_code"],
    &["error", "error_code"],
    &["error_type"],
    &["code"],
    &["status"],
    &["detail", "code"],
    &["detail", "error"],
];
/// Where they put its message, which may be no more than a code.
const MESSAGE_PLACES: &[Place] = &[
    &["error", "message"],
    &["error"],
    &["message"],
    &["detail"],
    &[],
];

pub(super) fn codes(body: &Value) -> impl Iterator<Item = &str> {
    own_codes(body).chain(messages(body))
}

/// Without the messages that may be codes.
pub(super) fn own_codes(body: &Value) -> impl Iterator<Item = &str> {
    texts(body, CODE_PLACES)
}

pub(super) fn messages(body: &Value) -> impl Iterator<Item = &str> {
    texts(body, MESSAGE_PLACES)
}

pub(super) fn texts<'a>(body: &'a Value, places: &'a [Place]) -> impl Iterator<Item = &'a str> {
    places.iter().filter_map(|place| at(body, place)?.as_str())
}

/// Like `Value::pointer`, which allocates twice at each step.
pub(super) fn at(body: &Value, place: Place) -> Option<&Value> {
    place.iter().try_fold(body, |value, step| match value {
        Value::Array(items) if *step == "0" => items.first(),
        // An error has few members, and comparing their names costs less than hashing one.
        Value::Object(members) => members.iter().find(|(name, _)| name == step).map(|it| it.1),
        _ => None,
    })
}

/// The document, or as much of it as came before the cut.
pub(super) fn parse_prefix(text: &str) -> Option<Value> {
    match serde_json::from_str(text) {
        Ok(whole) => Some(whole),
        Err(error) if error.is_eof() => mend(text),
        Err(_) => None,
    }
}

fn mend(text: &str) -> Option<Value> {
    let mut closers = Vec::new();
    // Where the last member starts. No bracket lies between there and the cut.
    let mut last_member = 0;
    let (mut in_string, mut escaped) = (false, false);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b',' => last_member = at,
            b'{' | b'[' => {
                closers.push(if byte == b'{' { '}' } else { ']' });
                last_member = at + 1;
            }
            b'}' | b']' => {
                closers.pop();
                last_member = at + 1;
            }
            _ => {}
        }
    }
    let closers: String = closers.iter().rev().collect();
    let parse = |kept: &str, end: &str| serde_json::from_str(&[kept, end, &closers].concat()).ok();
    let with_last_member = if in_string {
        // The cut may have split an escape, of which a surrogate pair is the longest.
        let tail = text.floor_char_boundary(text.len().saturating_sub(r"\ud83d\ude00".len()));
        let end = text[tail..].find('\\').map_or(text.len(), |at| tail + at);
        // The ellipsis keeps half of one code from passing for another.
        parse(text[..end].trim_end_matches('\\'), "…\"")
    } else {
        parse(text, "")
    };
    with_last_member.or_else(|| parse(&text[..last_member], ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_is_read_wherever_the_cut_falls_after_it_and_never_before() {
        let head = r#"{"a":[1,{"b":"}\""}],"error":{"code":"quota""#;
        let whole =
            format!(r#"{head},"message":"é \\ \"x\" \ud83d\ude00","n":-1.5e3,"t":[true]}}}}"#);
        for cut in (1..=whole.len()).filter(|cut| whole.is_char_boundary(*cut)) {
            let body = parse_prefix(&whole[..cut]).unwrap_or_else(|| panic!("cut at {cut}"));
            let found = codes(&body).any(|code| code == "quota");
            assert_eq!(found, cut >= head.len(), "{}", &whole[..cut]);
        }
    }
}
