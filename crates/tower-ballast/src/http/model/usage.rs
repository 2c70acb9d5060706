//! Finds in a model's reply how many tokens the call has used, without holding any of it back.

use http::header::CONTENT_ENCODING;
use http::{HeaderMap, Response};

use crate::http::Body;
use crate::http::error_body::decode;
use crate::protocol::CountUsage;
use crate::quota::Cost;

/// How much of each end of a reply is kept. Every API puts its counts at one of them.
const EDGE: usize = 16 * 1024;
/// A compressed reply has to be kept whole: the most that is, and the most that it may grow to.
const MAX_ENCODED: usize = 1 << 20;
const MAX_DECODED: usize = 8 << 20;

/// The members that add up to the input, for each API. The first that is present is used.
const INPUT: [&[&str]; 6] = [
    &["prompt_tokens"],
    &["input_tokens", "cache_creation_input_tokens"],
    &["promptTokenCount"],
    &["prompt_eval_count"],
    &["tokens_evaluated"],
    &["prompt_n", "cache_n"],
];
const OUTPUT: [&[&str]; 7] = [
    &["completion_tokens"],
    &["output_tokens"],
    &["candidatesTokenCount", "thoughtsTokenCount"],
    &["eval_count"],
    &["predicted_n"],
    &["tokens_predicted"],
    &["generated_tokens"],
];

/// Calls `count` when the reply's body has ended or is dropped.
pub(in crate::http) fn watch(response: &mut Response<Body>, estimate: Cost, count: CountUsage) {
    let codings = response.headers().get_all(CONTENT_ENCODING).iter();
    let mut reader = UsageReader {
        codings: codings.map(|it| (CONTENT_ENCODING, it.clone())).collect(),
        kept: Vec::new(),
        has_ended: false,
        estimate,
        count: Some(count),
    };
    response.body_mut().tap(move |data| reader.see(data));
}

struct UsageReader {
    codings: HeaderMap,
    /// The start of the reply, and its end so far.
    kept: Vec<u8>,
    has_ended: bool,
    estimate: Cost,
    count: Option<CountUsage>,
}

impl UsageReader {
    fn see(&mut self, data: Option<&[u8]>) {
        let Some(data) = data else {
            self.has_ended = true;
            return;
        };
        if decode::is_encoded(&self.codings) {
            let room = MAX_ENCODED - self.kept.len();
            return self.kept.extend(data.iter().take(room));
        }
        for piece in data.chunks(EDGE) {
            self.kept.extend_from_slice(piece);
            if self.kept.len() > 3 * EDGE {
                self.kept.drain(EDGE..self.kept.len() - EDGE);
            }
        }
    }

    fn usage(&self) -> Option<Cost> {
        let plain = decode::whole(&self.codings, &self.kept, MAX_DECODED)?;
        let text = String::from_utf8_lossy(&plain);
        let sum = |apis: &[&[&str]]| {
            apis.iter().find_map(|names| {
                let more = names[1..].iter().filter_map(|name| last_count(&text, name));
                Some(more.fold(last_count(&text, names[0])?, u64::saturating_add))
            })
        };
        let (input, output) = (sum(&INPUT), sum(&OUTPUT));
        input.or(output)?;
        let mut output = output.unwrap_or(self.estimate.output);
        // An SDK stops reading at `[DONE]`. Any earlier, and the model may have gone on writing.
        if !self.has_ended && !text.trim_end().ends_with("[DONE]") {
            output = output.max(self.estimate.output);
        }
        Some(Cost {
            input: input.unwrap_or(self.estimate.input),
            output,
            guessed: 0,
        })
    }
}

impl Drop for UsageReader {
    fn drop(&mut self) {
        if let Some(count) = self.count.take() {
            count(self.usage());
        }
    }
}

/// The last number under this name. A model's own text never matches, since its quotes are escaped.
fn last_count(text: &str, name: &str) -> Option<u64> {
    // Most names are absent, and `contains` is much the quicker search.
    text.contains(name).then_some(())?;
    text.rmatch_indices(name).find_map(|(at, _)| {
        text[..at].ends_with('"').then_some(())?;
        let after = text[at + name.len()..].strip_prefix('"')?;
        let value = after.trim_start().strip_prefix(':')?.trim_start();
        value[..value.find(|c: char| !c.is_ascii_digit())?]
            .parse()
            .ok()
    })
}
