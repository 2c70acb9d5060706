//! STAC items, 1.0 and 1.1: what one must state before a run may depend on it.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::multihash::Multihash;
use crate::{
    error::Error,
    job::{Source, relative_path},
};

pub(crate) const MAX_ITEM_BYTES: u64 = 16 << 20;

/// What identifies an item.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) id: String,
    pub(crate) version: String,
    /// An instant, or `start/end`.
    pub(crate) datetime: String,
}

#[derive(Debug)]
pub(crate) struct Item {
    pub(crate) identity: Identity,
    pub(crate) assets: BTreeMap<String, Asset>,
}

#[derive(Debug)]
pub(crate) struct Asset {
    pub(crate) source: Source,
    pub(crate) checksum: Multihash,
}

impl Item {
    pub(crate) fn check_size(bytes: u64) -> Result<(), Error> {
        if bytes > MAX_ITEM_BYTES {
            Err(Error::refused("a STAC item may have at most 16 MiB"))
        } else {
            Ok(())
        }
    }

    /// Reads the item found at `origin`, or gives every reason why it is not frozen.
    pub(crate) fn parse(bytes: &[u8], origin: &Source) -> Result<Self, String> {
        let item: Value = serde_json::from_slice(without_bom(bytes))
            .map_err(|error| format!("the STAC item is not UTF-8 JSON: {error}"))?;
        let (Some("Feature"), Some(id)) = (item["type"].as_str(), text(&item["id"])) else {
            return Err("not a STAC item, which has `\"type\": \"Feature\"` and an `id`".into());
        };
        let mut problems = Vec::new();
        if !text(&item["stac_version"])
            .is_some_and(|v| v.starts_with("1.0.") || v.starts_with("1.1."))
        {
            problems.push(format!(
                "`stac_version` is {}; 1.0 and 1.1 are supported",
                item["stac_version"]
            ));
        }
        let version = text(&item["properties"]["version"]).unwrap_or_else(|| {
            problems.push("it has no version; add `properties.version`, a string".into());
            ""
        });
        let datetime = datetime(&item["properties"]).unwrap_or_else(|problem| {
            problems.push(problem);
            String::new()
        });
        let listed = item["assets"]
            .as_object()
            .filter(|assets| !assets.is_empty());
        if listed.is_none() {
            problems.push("it has no assets".into());
        }
        let mut assets = BTreeMap::new();
        for (key, value) in listed.into_iter().flatten() {
            match asset(key, value, origin) {
                Ok(asset) => drop(assets.insert(key.clone(), asset)),
                Err(problem) => problems.push(format!("asset `{key}`: {problem}")),
            }
        }
        if !problems.is_empty() {
            return Err(format!(
                "STAC item `{id}` is not frozen: {}",
                problems.join(". ")
            ));
        }
        Ok(Self {
            identity: Identity {
                id: id.into(),
                version: version.into(),
                datetime,
            },
            assets,
        })
    }
}

pub(crate) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

fn datetime(properties: &Value) -> Result<String, String> {
    let read = |key: &str| match &properties[key] {
        Value::Null => Ok(None),
        value => value
            .as_str()
            .and_then(|text| Some(Some((text, text.parse::<Timestamp>().ok()?))))
            .ok_or_else(|| {
                format!("`{key}` is {value}; write a time such as 2020-12-11T22:38:32Z")
            }),
    };
    let times = [
        read("datetime")?,
        read("start_datetime")?,
        read("end_datetime")?,
    ];
    let precisions: BTreeSet<usize> = times
        .iter()
        .flatten()
        .map(|(text, _)| fraction_digits(text))
        .collect();
    if precisions.len() > 1 {
        let written: Vec<_> = times.iter().flatten().map(|(text, _)| *text).collect();
        return Err(format!(
            "its timestamp precision is inconsistent ({}); give each the same number of decimals",
            written.join(", ")
        ));
    }
    match times {
        [_, Some((_, start)), Some((_, end))] if end < start => {
            Err("`end_datetime` is before `start_datetime`".into())
        }
        [Some((instant, _)), ..] => Ok(instant.into()),
        [None, Some((start, _)), Some((end, _))] => Ok(format!("{start}/{end}")),
        _ => Err(
            "it has no datetime; give `datetime`, or `start_datetime` and `end_datetime`".into(),
        ),
    }
}

fn fraction_digits(time: &str) -> usize {
    time.split_once('.').map_or(0, |(_, rest)| {
        rest.bytes().take_while(u8::is_ascii_digit).count()
    })
}

fn asset(key: &str, asset: &Value, item: &Source) -> Result<Asset, String> {
    if key.contains('/') || relative_path(key).as_deref() != Ok(key) {
        return Err("its key cannot be a file name; rename it".into());
    }
    let href = text(&asset["href"]).ok_or("it has no link; add `href`")?;
    let checksum =
        text(&asset["file:checksum"]).ok_or("it has no checksum; add `file:checksum`")?;
    Ok(Asset {
        checksum: Multihash::parse(checksum)?,
        source: locate(href, item)?,
    })
}

/// Resolves a link against the place of the item that holds it.
fn locate(href: &str, item: &Source) -> Result<Source, String> {
    if href.contains("://") {
        return match Source::from_uri(href, true)? {
            Source::File(_) if !matches!(item, Source::File(_)) => {
                Err(format!("`{href}` escapes its folder"))
            }
            source => Ok(source),
        };
    }
    let decoded = percent_decode_str(href).decode_utf8_lossy();
    let beside = |path: &str| match path.rsplit_once('/') {
        Some((folder, _)) if !href.starts_with('/') => {
            relative_path(&format!("{folder}/{decoded}"))
        }
        _ => relative_path(&decoded),
    };
    Ok(match item {
        Source::Path(path) => Source::Path(beside(path)?),
        Source::File(path) => Source::File(path.with_file_name("").join(&*decoded)),
        Source::S3 { bucket, key, .. } => Source::S3 {
            bucket: bucket.clone(),
            key: beside(key)?,
            version: None,
        },
        Source::Lakefs {
            repository,
            commit,
            path,
        } => Source::Lakefs {
            repository: repository.clone(),
            commit: commit.clone(),
            path: beside(path)?,
        },
        Source::Http(url) => Source::Http(
            url::Url::parse(url)
                .and_then(|url| url.join(href))
                .map_err(|error| error.to_string())?
                .into(),
        ),
    })
}
