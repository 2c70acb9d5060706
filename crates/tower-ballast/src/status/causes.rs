//! The failures behind some trouble, counted by code and put into words.

use std::cmp::Reverse;
use std::fmt;

use crate::outcome::Failure;
use crate::support::{OTHER, clip};

const MAX_KEPT: usize = 8;
const MAX_SHOWN: usize = 3;

/// It prints as `20 refused connections, 3 HTTP_503 replies`, the commonest first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Causes(Vec<(Box<str>, u64)>);

impl Causes {
    /// The code of a call that fell back although no attempt had failed.
    pub(crate) const PASSED_OVER: &str = "PassedOver";
    pub(crate) const CANCELLED: &str = "Cancelled";

    pub(crate) fn add(&mut self, code: &str) {
        let is_kept =
            |code: &&str| self.0.len() < MAX_KEPT || self.0.iter().any(|it| *it.0 == **code);
        let code = Some(clip(code)).filter(is_kept).unwrap_or(OTHER);
        match self.0.iter_mut().find(|(known, _)| **known == *code) {
            Some((_, count)) => *count += 1,
            None => self.0.push((code.into(), 1)),
        }
    }

    pub(crate) fn total(&self) -> u64 {
        self.0.iter().map(|(_, count)| count).sum()
    }
}

impl fmt::Display for Causes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut named = Vec::from_iter(self.0.iter().filter(|(code, _)| **code != *OTHER));
        named.sort_by_key(|(_, count)| Reverse(*count));
        named.truncate(MAX_SHOWN);
        let rest = self.total() - named.iter().map(|(_, count)| count).sum::<u64>();
        let named = named.iter().map(|(code, count)| describe(code, *count));
        let rest = (rest > 0).then(|| format!("{rest} more"));
        f.write_str(&Vec::from_iter(named.chain(rest)).join(", "))
    }
}

fn describe(code: &str, count: u64) -> String {
    let (s, replies) = if count == 1 {
        ("", "reply")
    } else {
        ("s", "replies")
    };
    let what = match code {
        Failure::CONNECTION_REFUSED => format!("refused connection{s}"),
        Failure::CONNECTION_RESET | "BrokenPipeError" => format!("broken connection{s}"),
        "ConnectError" => format!("failure{s} to connect"),
        Failure::TIMEOUT => format!("timeout{s}"),
        Failure::DEADLINE_EXPIRED => format!("call{s} with no time left"),
        Causes::CANCELLED => format!("call{s} abandoned by the caller"),
        Causes::PASSED_OVER => format!("call{s} found the first choice down or full"),
        "BreakerOpen" => format!("call{s} refused by an open breaker"),
        "NodePaused" => format!("call{s} refused during a pause that the backend asked for"),
        "ConcurrencyLimit" => format!("call{s} found no room under the concurrency limit"),
        "RateLimit" => format!("call{s} found no room under the rate limit"),
        "QueueFull" => format!("call{s} found the queue full"),
        "ProxyConnectionLimit" => format!("call{s} found the proxy at its limit of connections"),
        "ProxyRequestLimit" => format!("call{s} found the proxy at its limit of requests"),
        "NoEndpoint" => format!("call{s} found no endpoint"),
        "HTTP_429" => format!("HTTP_429 {replies} (too many requests)"),
        _ if code.starts_with("HTTP_") => format!("{code} {replies}"),
        _ => format!("{code} failure{s}"),
    };
    format!("{count} {what}")
}
