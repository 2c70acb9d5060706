//! Showing how two files differ.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{BufReader, Read},
    time::Duration,
};

use serde_json::value::RawValue;

use crate::{
    blobs::{Blob, Blobs},
    error::{At, Result},
    inputs::without_bom,
    secrets::Mask,
};

const MAX_TEXT_BYTES: u64 = 8 << 20;
const MAX_JSON_BYTES: u64 = 64 << 20;
const MAX_JSON_DEPTH: usize = 128;
const MAX_LINES: usize = 60;
const MAX_LINE_CHARS: usize = 300;

/// The difference between two files that are known not to be the same bytes.
pub(crate) fn bytes(
    blobs: &Blobs,
    original: &Blob,
    replayed: &Blob,
    mask: &Mask,
) -> Result<String> {
    if original.size.max(replayed.size) <= MAX_TEXT_BYTES {
        let (old, new) = (blobs.read(original)?, blobs.read(replayed)?);
        if let (Some(old), Some(new)) = (as_text(&old), as_text(&new)) {
            let lines = similar::TextDiff::configure()
                .timeout(Duration::from_secs(2))
                .diff_lines(old, new);
            // Masked before it is cut, which could leave half a secret.
            return Ok(shorten(
                &mask.text(
                    &lines
                        .unified_diff()
                        .context_radius(2)
                        .header("original", "replay")
                        .to_string(),
                ),
            ));
        }
    }
    let open = |blob| {
        let path = blobs.path(blob);
        File::open(&path)
            .map(|file| BufReader::new(file).bytes().map_while(|byte| byte.ok()))
            .at(&path)
    };
    let same = open(original)?
        .zip(open(replayed)?)
        .take_while(|(old, new)| old == new)
        .count();
    Ok(format!(
        "first difference at byte {same}; the original has {} bytes, the replay {}",
        original.size, replayed.size
    ))
}

fn as_text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'))
}

/// The difference between two JSON files outside the `ignore` pointers, if there is one.
/// Files that are not JSON are compared as bytes.
pub(crate) fn json(
    blobs: &Blobs,
    original: &Blob,
    replayed: &Blob,
    ignore: &[String],
    mask: &Mask,
) -> Result<Option<String>> {
    if original.size.max(replayed.size) > MAX_JSON_BYTES {
        return Ok(Some(format!(
            "over 64 MiB, so compared as bytes: {}",
            bytes(blobs, original, replayed, mask)?
        )));
    }
    let (old, new) = (blobs.read(original)?, blobs.read(replayed)?);
    match (
        serde_json::from_slice(without_bom(&old)),
        serde_json::from_slice(without_bom(&new)),
    ) {
        (Ok(old), Ok(new)) => {
            let ignore = ignore
                .iter()
                .map(|pointer| pointer.split('/').skip(1).collect())
                .collect();
            let mut walk = JsonWalk {
                ignore,
                mask,
                path: Vec::new(),
                lines: Vec::new(),
            };
            walk.compare(Some(old), Some(new));
            Ok((!walk.lines.is_empty()).then(|| shorten(&mask.text(&walk.lines.join("\n")))))
        }
        _ => bytes(blobs, original, replayed, mask).map(Some),
    }
}

/// Numbers are compared as written: parsing them would hide a change past the 17th digit.
struct JsonWalk<'a> {
    ignore: Vec<Vec<&'a str>>,
    mask: &'a Mask,
    path: Vec<String>,
    lines: Vec<String>,
}

impl JsonWalk<'_> {
    fn compare(&mut self, old: Option<&RawValue>, new: Option<&RawValue>) {
        let (old, new) = (old.map(RawValue::get), new.map(RawValue::get));
        if old == new || self.lines.len() > MAX_LINES || self.is_ignored() {
            return;
        }
        if let (Some(old), Some(new), true) = (old, new, self.path.len() < MAX_JSON_DEPTH) {
            if let Some((old, new)) = both::<BTreeMap<String, &RawValue>>(old, new) {
                for key in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                    let segment = key.replace('~', "~0").replace('/', "~1");
                    self.descend(segment, old.get(key).copied(), new.get(key).copied());
                }
                return;
            }
            if let Some((old, new)) = both::<Vec<&RawValue>>(old, new) {
                for index in 0..old.len().max(new.len()) {
                    self.descend(
                        index.to_string(),
                        old.get(index).copied(),
                        new.get(index).copied(),
                    );
                }
                return;
            }
            if both::<String>(old, new).is_some_and(|(old, new)| old == new) {
                return;
            }
        }
        let show = |value: Option<&str>| {
            cut(
                &self.mask.text(value.unwrap_or("(absent)")),
                MAX_LINE_CHARS / 3,
            )
            .replace('\n', " ")
        };
        self.lines.push(format!(
            "/{}: {} -> {}",
            self.path.join("/"),
            show(old),
            show(new)
        ));
    }

    fn descend(&mut self, segment: String, old: Option<&RawValue>, new: Option<&RawValue>) {
        self.path.push(segment);
        self.compare(old, new);
        self.path.pop();
    }

    fn is_ignored(&self) -> bool {
        self.ignore.iter().any(|pointer| {
            pointer.len() == self.path.len()
                && pointer
                    .iter()
                    .zip(&self.path)
                    .all(|(wanted, found)| *wanted == "*" || wanted == found)
        })
    }
}

fn both<'a, T: serde::Deserialize<'a>>(old: &'a str, new: &'a str) -> Option<(T, T)> {
    Some((
        serde_json::from_str(old).ok()?,
        serde_json::from_str(new).ok()?,
    ))
}

fn cut(text: &str, chars: usize) -> String {
    text.char_indices()
        .nth(chars)
        .map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

fn shorten(text: &str) -> String {
    let mut lines = text.trim_end_matches('\n').split('\n');
    let mut kept: Vec<_> = lines
        .by_ref()
        .take(MAX_LINES)
        .map(|line| cut(line, MAX_LINE_CHARS))
        .collect();
    if lines.next().is_some() {
        kept.push("… and more".into());
    }
    kept.join("\n")
}
