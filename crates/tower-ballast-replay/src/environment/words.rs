//! The words of a command or a script that may name a program.

use std::collections::BTreeMap;

/// A path is put together from at most this many variables and pieces of text.
const MAX_PIECES: usize = 32;
/// How far the end of a form such as `${NAME:-default}` is looked for.
const MAX_BRACED_BYTES: usize = 512;

pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    // A dash starts no program's name, but may come before one, as in `${PYTHON:-python3}`.
    let words = text.split(ends_word);
    words.map(|word| word.trim_start_matches(['-', '@']))
}

/// The words that start with `~` or with a variable of `env`, as a shell would expand them.
pub(super) fn expanded_words(text: &str, env: &BTreeMap<String, String>) -> Vec<String> {
    let starts = text.match_indices(['$', '~']);
    starts
        .filter_map(|(at, _)| expand(&text[at..], env))
        .collect()
}

fn expand<'a>(mut rest: &'a str, env: &'a BTreeMap<String, String>) -> Option<String> {
    let mut word = String::new();
    if let Some(after) = rest.strip_prefix('~') {
        let of_user = || std::env::home_dir()?.into_os_string().into_string().ok();
        rest = after.starts_with('/').then_some(after)?;
        word = env.get("HOME").cloned().or_else(of_user)?;
    }
    for _ in 0..MAX_PIECES {
        rest = rest.trim_start_matches(['"', '\'']);
        let (piece, after) = match rest.strip_prefix('$') {
            Some(after) => variable(after, env)?,
            None => match rest.find(ends_word).unwrap_or(rest.len()) {
                0 => break,
                end => rest.split_at(end),
            },
        };
        word.push_str(piece);
        rest = after;
    }
    Some(word)
}

/// Reads `NAME`, `{NAME…}` or make's `(NAME)`. Gives its value, and the text after it.
fn variable<'a>(text: &'a str, env: &'a BTreeMap<String, String>) -> Option<(&'a str, &'a str)> {
    let braced = text.strip_prefix(['{', '(']);
    let text = braced.unwrap_or(text);
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let (name, mut after) = text.split_at(end.unwrap_or(text.len()));
    let value = env.get(name)?;
    if braced.is_some() {
        let mut bytes = after.bytes().take(MAX_BRACED_BYTES);
        after = &after[bytes.position(|byte| matches!(byte, b'}' | b')'))? + 1..];
    }
    Some((value, after))
}

fn ends_word(c: char) -> bool {
    !c.is_alphanumeric() && !"_-+./@".contains(c)
}
