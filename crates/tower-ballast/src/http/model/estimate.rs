//! Estimates a model call's tokens from its JSON, in one pass that builds no tree.

use std::fmt;
use std::ops::Range;

use serde::Deserializer;
use serde::de::{DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::quota::Cost;

const BYTES_PER_TOKEN: u64 = 4;
/// For an image, a sound or a file within the request.
const MEDIA_TOKENS: u64 = 1_000;
/// For the answer to a request that sets no limit on it.
const USUAL_OUTPUT: u64 = 256;
/// The cost of a body that is not a JSON object, or is too long to read.
pub(super) const UNREAD: Cost = Cost {
    input: 1_000,
    output: 0,
    guessed: 1_000,
};

/// The ends of the routes that write no text.
#[rustfmt::skip]
const WITHOUT_OUTPUT: [&str; 14] = [
    "/embeddings", "/embedding", "/embed", ":embedContent", ":batchEmbedContents", "/moderations",
    "/rerank", "/reranking", "/score", "/classify", "tokenize", "_tokens", "Tokens", "/feature-extraction",
];

pub(super) struct Estimate {
    pub(super) cost: Cost,
    /// Where the value of `model` is.
    pub(super) model: Option<Range<usize>>,
}

/// `None` unless `body` is a JSON object.
pub(super) fn read(body: &[u8], path: &str) -> Option<Estimate> {
    body.trim_ascii_start().starts_with(b"{").then_some(())?;
    let mut totals = Totals::default();
    let mut json = serde_json::Deserializer::from_slice(body);
    let whole = Member {
        totals: &mut totals,
        kind: Kind::Other,
        depth: 0,
    };
    whole
        .deserialize(&mut json)
        .and_then(|()| json.end())
        .ok()?;

    let path = path.trim_end_matches('/');
    let usual = match WITHOUT_OUTPUT.iter().any(|end| path.ends_with(end)) {
        true => 0,
        false => USUAL_OUTPUT,
    };
    let each = totals.max_output.unwrap_or(usual);
    let output = each.saturating_mul(totals.answers.max(1));
    let media = totals.media * MEDIA_TOKENS;
    let guessed_output = totals.max_output.map_or(output, |_| 0);
    Some(Estimate {
        cost: Cost {
            input: totals.bytes.div_ceil(BYTES_PER_TOKEN) + media,
            output,
            guessed: media.saturating_add(guessed_output),
        },
        model: totals.model.map(|model| {
            let start = model.get().as_ptr().addr() - body.as_ptr().addr();
            start..start + model.get().len()
        }),
    })
}

#[derive(Default)]
struct Totals<'a> {
    model: Option<&'a RawValue>,
    /// Of text.
    bytes: u64,
    media: u64,
    max_output: Option<u64>,
    answers: u64,
}

/// What a member's name says of its value.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    MaxOutput,
    Answers,
    /// A long text here is base64.
    Media,
    /// A number here is a token's id.
    Item,
    Other,
}

impl Kind {
    /// Some APIs put their options in an object of their own, at depth 1.
    fn of(name: &str, depth: u32) -> Self {
        match name {
            "max_tokens"
            | "max_completion_tokens"
            | "max_output_tokens"
            | "maxOutputTokens"
            | "max_tokens_to_sample"
            | "max_new_tokens"
            | "n_predict"
            | "num_predict"
                if depth <= 1 =>
            {
                Self::MaxOutput
            }
            "n" | "candidateCount" if depth <= 1 => Self::Answers,
            "data" | "images" | "image_data" | "file_data" | "bytesBase64Encoded" => Self::Media,
            _ => Self::Other,
        }
    }
}

/// Adds one value to the totals.
struct Member<'t, 'a> {
    totals: &'t mut Totals<'a>,
    kind: Kind,
    /// How many objects and lists are around it.
    depth: u32,
}

impl<'a> Member<'_, 'a> {
    fn inner(&mut self, kind: Kind) -> Member<'_, 'a> {
        Member {
            totals: self.totals,
            kind,
            depth: self.depth + 1,
        }
    }
}

impl<'a> DeserializeSeed<'a> for Member<'_, 'a> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'a> Visitor<'a> for Member<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut members: A) -> Result<(), A::Error> {
        while let Some(name) = members.next_key::<String>()? {
            match self.depth {
                0 if name == "model" => {
                    self.totals.model = Some(members.next_value()?);
                    continue;
                }
                0 => {}
                // These stand for the few tokens that frame a message, and for a tool's schema.
                _ => self.totals.bytes += name.len() as u64,
            }
            let kind = Kind::of(&name, self.depth);
            members.next_value_seed(self.inner(kind))?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<(), A::Error> {
        let kind = match self.kind {
            Kind::Media => Kind::Media,
            _ => Kind::Item,
        };
        while items.next_element_seed(self.inner(kind))?.is_some() {}
        Ok(())
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        let is_base64 = || self.kind == Kind::Media && text.len() > 256 && !text.contains(' ');
        match (text.starts_with("data:") && text.contains(";base64,")) || is_base64() {
            true => self.totals.media += 1,
            false => self.totals.bytes += text.len() as u64,
        }
        Ok(())
    }

    fn visit_u64<E>(self, number: u64) -> Result<(), E> {
        let totals = self.totals;
        match self.kind {
            Kind::MaxOutput => totals.max_output = totals.max_output.max(Some(number)),
            Kind::Answers => totals.answers = number,
            Kind::Item => totals.bytes += BYTES_PER_TOKEN,
            Kind::Media | Kind::Other => {}
        }
        Ok(())
    }

    // A negative limit means that there is none.
    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_apis_request_is_estimated() {
        let (text, image) = ("word".repeat(100), "A".repeat(90_000));
        let url = format!("data:image/png;base64,{image}");
        #[rustfmt::skip]
        let requests = [
            ("/completions", json!({ "model": "m", "prompt": text, "max_tokens": 9, "n": 2 }), (100, 18, 0)),
            ("/completions", json!({ "prompt": [5, 6, 7], "max_tokens": null }), (3, 256, 256)),
            ("/completions", json!({ "messages": [{ "role": "user", "content": text }], "max_completion_tokens": 9 }), (104, 9, 0)),
            ("/responses", json!({ "input": [{ "url": url }], "max_output_tokens": 9 }), (1_001, 9, 1_000)),
            ("/embeddings", json!({ "input": [text, text] }), (200, 0, 0)),
            ("/completion", json!({ "prompt": text, "n_predict": -1 }), (100, 256, 256)),
            ("/api/generate", json!({ "images": [image], "options": { "num_predict": 9 } }), (1_003, 9, 1_000)),
            ("/m:generateContent", json!({ "generationConfig": { "maxOutputTokens": 9 } }), (4, 9, 0)),
            ("/messages", json!({ "tools": [{ "max_tokens": 999 }], "max_tokens": 9 }), (3, 9, 0)),
        ];
        for (path, body, expected) in requests {
            let cost = read(body.to_string().as_bytes(), path).unwrap().cost;
            assert_eq!((cost.input, cost.output, cost.guessed), expected, "{path}");
        }
    }

    #[test]
    fn only_a_whole_json_object_is_read() {
        let deep = format!("{{\"a\":{}", "[".repeat(100_000));
        for body in ["", "[]", "{\"a\":", "{} {}", "a=1", &deep] {
            assert!(read(body.as_bytes(), "/completions").is_none());
        }
    }
}
