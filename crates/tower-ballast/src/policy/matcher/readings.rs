//! The ways in which servers read a path.

use std::fmt::Write;

/// What some servers do to a path before they route it, and others do not, in the order of doing.
const HABITS: [fn(&str) -> String; 6] = [
    without_parameters,
    usual_escapes,
    |path| path.replace("%2F", "/"),
    |path| path.replace('\\', "/"),
    single_slashes,
    without_dot_segments,
];

/// Every other path that some server takes `path` for: at most 63. A plain one allocates nothing.
pub(super) fn others(path: &str) -> Vec<String> {
    let mut after_slash = false;
    let is_plain = path.bytes().all(|byte| {
        let odd = matches!(byte, b'%' | b';' | b'\\' | 0x80..)
            || (after_slash && matches!(byte, b'/' | b'.'));
        after_slash = byte == b'/';
        !odd
    });
    if is_plain {
        return Vec::new();
    }
    let mut readings = vec![path.to_owned()];
    for habit in HABITS {
        for at in 0..readings.len() {
            let reading = habit(&readings[at]);
            if !readings.contains(&reading) {
                readings.push(reading);
            }
        }
    }
    readings.split_off(1)
}

/// Escapes only what must be escaped, and in capitals.
pub(super) fn usual_escapes(path: &str) -> String {
    let (mut usual, mut rest) = (String::new(), path.as_bytes());
    while let [first, after @ ..] = rest {
        let mut decoded = [0];
        let is_escape = *first == b'%'
            && (after.get(..2))
                .is_some_and(|digits| hex::decode_to_slice(digits, &mut decoded).is_ok());
        let byte = if is_escape { decoded[0] } else { *first };
        rest = if is_escape { &after[2..] } else { after };
        if byte.is_ascii_graphic() && !(is_escape && b"%/*".contains(&byte)) {
            usual.push(byte.into());
        } else {
            let _ = write!(usual, "%{byte:02X}");
        }
    }
    usual
}

/// Servlet containers read `/a;v=1/b` as `/a/b`.
fn without_parameters(path: &str) -> String {
    let names = path
        .split('/')
        .filter_map(|segment| segment.split(';').next());
    names.collect::<Vec<_>>().join("/")
}

fn single_slashes(path: &str) -> String {
    let mut characters: Vec<_> = path.chars().collect();
    characters.dedup_by(|a, b| (*a, *b) == ('/', '/'));
    characters.into_iter().collect()
}

/// RFC 3986, section 5.2.4.
fn without_dot_segments(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in path.split('/') {
        match segment {
            // The first is the nothing before the root's slash.
            ".." if kept.len() > 1 => drop(kept.pop()),
            "." | ".." => {}
            _ => kept.push(segment),
        }
    }
    if path.ends_with("/.") || path.ends_with("/..") {
        kept.push("");
    }
    kept.join("/")
}
