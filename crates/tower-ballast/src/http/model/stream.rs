//! Finds where a model's stream first gives its reader something: output, or an error.

use http::header::CONTENT_TYPE;
use http::{Response, StatusCode};
use serde_json::Value;

use crate::http::headers::text;

/// The most that is held back. OpenAI's opening events repeat the request's instructions and tools.
pub(in crate::http) const OPENING_LIMIT: usize = 256 * 1024;

/// Events that only say that the server is at work.
const OPENING_EVENTS: [&str; 6] = [
    "ping",
    "keepalive",
    "message_start",
    "response.created",
    "response.queued",
    "response.in_progress",
];

/// Whether the reply is server-sent events or lines of JSON.
pub(in crate::http) fn is_stream<B>(response: &Response<B>) -> bool {
    let kind = text(response.headers(), CONTENT_TYPE).unwrap_or_default();
    let kind = kind.split(';').next().unwrap_or_default().trim_end();
    let kinds = ["text/event-stream", "application/x-ndjson"];
    response.status() == StatusCode::OK
        && kinds.iter().any(|known| known.eq_ignore_ascii_case(kind))
}

/// The first event that is more than an opening.
#[derive(Debug, PartialEq)]
pub(in crate::http) enum First {
    Output,
    /// In the shape of an error reply's body.
    Error(Value),
}

/// Reads a stream's lines as they come, each once.
#[derive(Debug, Default)]
pub(in crate::http) struct Opening {
    read: usize,
    /// What the `event:` line has said of the data to come.
    is_error: bool,
    is_opening: bool,
}

impl Opening {
    /// Reads on in `start`, which is all of the stream so far. `is_whole` says that no more will come.
    pub(in crate::http) fn first(&mut self, start: &[u8], is_whole: bool) -> Option<First> {
        let is_break = |byte: &u8| matches!(byte, b'\n' | b'\r');
        for line in start.get(self.read..)?.split_inclusive(is_break) {
            if !is_whole && !line.last().is_some_and(is_break) {
                break;
            }
            self.read += line.len();
            let line = line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line);
            if let Some(first) = self.line(line.trim_ascii()) {
                return Some(first);
            }
        }
        None
    }

    fn line(&mut self, line: &[u8]) -> Option<First> {
        let colon = line.iter().position(|byte| *byte == b':');
        let (field, value) = colon.map_or((line, &[][..]), |at| (&line[..at], &line[at + 1..]));
        match (field, value.trim_ascii()) {
            (b"" | b"id" | b"retry", _) | (b"data", b"") => None,
            (b"event", name) => {
                self.is_error = name == b"error";
                self.is_opening = OPENING_EVENTS.iter().any(|it| it.as_bytes() == name);
                None
            }
            (b"data", data) => self.data(data),
            // Older releases of llama.cpp
            (b"error", data) => {
                self.is_error = true;
                self.data(data)
            }
            _ => self.data(line),
        }
    }

    fn data(&mut self, data: &[u8]) -> Option<First> {
        let (is_error, is_opening) = (
            std::mem::take(&mut self.is_error),
            std::mem::take(&mut self.is_opening),
        );
        let text = || String::from_utf8_lossy(data).into();
        let mut event: Value = serde_json::from_slice(data).unwrap_or_else(|_| text());
        if event["type"] == "response.failed" {
            Some(First::Error(event["response"].take()))
        } else if is_error || event["type"] == "error" || has_content(&event["error"]) {
            Some(First::Error(event))
        } else {
            (!is_opening && !opens(&event)).then_some(First::Output)
        }
    }
}

fn opens(event: &Value) -> bool {
    let is_blank_text = |part: &Value| {
        ["text", "thinking", "refusal"]
            .iter()
            .all(|it| !has_content(&part[it]))
    };
    match event["type"].as_str() {
        // The start of a tool's call is output, and the server may be about to run that tool.
        Some("response.output_item.added") => {
            matches!(
                event["item"]["type"].as_str(),
                Some("message" | "reasoning")
            ) && !has_content(&event["item"]["content"])
        }
        Some("response.content_part.added") => is_blank_text(&event["part"]),
        Some("content_block_start") => {
            let block = &event["content_block"];
            matches!(block["type"].as_str(), Some("text" | "thinking")) && is_blank_text(block)
        }
        Some(kind) => OPENING_EVENTS.contains(&kind),
        // A chat's first chunk names only the role, and Azure's has no choices at all.
        None => event["choices"]
            .as_array()
            .is_some_and(|choices| choices.iter().all(names_only_a_role)),
    }
}

fn names_only_a_role(choice: &Value) -> bool {
    let is_bare = |(name, value): (&String, &Value)| name == "role" || !has_content(value);
    choice["delta"]
        .as_object()
        .is_some_and(|delta| delta.iter().all(is_bare))
        && !has_content(&choice["finish_reason"])
}

fn has_content(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        _ => true,
    }
}
