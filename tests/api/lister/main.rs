//! Prints a crate's public API from rustdoc's JSON, less what a trait implies or we do not promise.

use std::error::Error;

use public_api::tokens::Token;
use public_api::{Builder, PublicItem};
use serde_json::Value;

/// Unstable markers, and those that any private `dyn` field would take away.
const UNLISTED_TRAITS: [&str; 5] = [
    "Freeze",
    "RefUnwindSafe",
    "StructuralPartialEq",
    "UnsafeUnpin",
    "UnwindSafe",
];

/// Associated types whose names are private. Programs can rely only on their bounds.
const OPAQUE_TYPES: [&str; 3] = ["Future", "IntoFuture", "Saved"];

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("usage: api-lister JSON")?;
    let json: Value = serde_json::from_slice(&std::fs::read(&path)?)?;
    let api = Builder::from_rustdoc_json(&path)
        .omit_blanket_impls(true)
        .build()
        .map_err(|error| {
            let format = &json["format_version"];
            format!("this public-api may not read rustdoc's format {format}: {error}")
        })?;
    let node = |id: u32| &json["index"][id.to_string()];

    let mut lines = Vec::new();
    for item in api.items() {
        let own = node(item.id().0);
        let parent = item.parent_id().map(|id| &node(id.0)["inner"]);
        let implemented = own["inner"]["impl"]["trait"]["path"].as_str();

        if parent.is_none_or(|parent| parent.get("module").is_some()) {
            lines.push(format!("\n{}", render(item, true)));
        } else if parent.is_some_and(|parent| parent["impl"]["trait"].is_object()) {
            let name = own["name"].as_str().unwrap_or_default();
            if own["inner"].get("assoc_type").is_some() && !OPAQUE_TYPES.contains(&name) {
                let text = render(item, false);
                let (_, value) = text.split_once(" = ").ok_or("a type has no value")?;
                lines.push(format!("    type {name} = {value}"));
            }
        } else if let Some(path) = implemented {
            if !UNLISTED_TRAITS.iter().any(|name| path.ends_with(name)) {
                let mut text = render(item, false);
                if own["inner"]["impl"]["is_synthetic"] == true {
                    text = sort_bounds(&text);
                }
                push_impl(&mut lines, format!("  {text}"));
            }
        } else if own["inner"].get("impl").is_some() {
            let text = render(item, false);
            // Each method names its type, so only an inherent impl's bounds add anything.
            if text.contains(": ") {
                lines.push(format!("  {text}"));
            }
        } else {
            let has_default = parent.is_some_and(|parent| parent.get("trait").is_some())
                && own["inner"]["function"]["has_body"] == true;
            let body = if has_default { " { .. }" } else { "" };
            lines.push(format!("  {}{body}", render(item, false)));
        }
    }
    println!("{}", lines.join("\n").trim_start());
    Ok(())
}

/// Leaves out the modules in paths, since most are private, but names other people's crates.
fn render(item: &PublicItem, mut keep_first_path: bool) -> String {
    let tokens: Vec<_> = item.tokens().collect();
    let is_separator = |at: usize| tokens.get(at).is_some_and(|token| token.text() == "::");
    let mut text = String::new();
    let mut at = 0;
    while let Some(token) = tokens.get(at) {
        let name = token.text();
        let is_module = matches!(token, Token::Identifier(_) | Token::Type(_))
            && name.starts_with(char::is_lowercase)
            && is_separator(at + 1);
        let is_crate = is_module && (at == 0 || !is_separator(at - 1));
        let is_foreign =
            !["std", "core", "alloc"].contains(&name) && !name.starts_with("tower_ballast");
        if is_module && !keep_first_path && !(is_crate && is_foreign) {
            at += 2;
            continue;
        }
        if !is_module && is_separator(at.wrapping_sub(1)) {
            keep_first_path = false;
        }
        // public-api leaves the colon out of `Trait<Name: Bound>`.
        if text.ends_with(char::is_alphanumeric) && name.starts_with(char::is_alphabetic) {
            text += ": ";
        }
        text += name;
        at += 1;
    }
    // A tuple struct's private fields.
    text.trim_end_matches("(_)")
        .trim_end_matches("(_, _)")
        .to_owned()
}

/// An auto trait's bounds come in the order of the private fields.
fn sort_bounds(text: &str) -> String {
    let Some((head, bounds)) = text.split_once(" where ") else {
        return text.to_owned();
    };
    let bounds = bounds.replace("Sync + Send", "Send + Sync");
    let mut bounds: Vec<_> = bounds.split(", ").collect();
    bounds.sort_unstable();
    format!("{head} where {}", bounds.join(", "))
}

/// Joins `impl A for T` and `impl B for T` into `impl A + B for T`.
fn push_impl(lines: &mut Vec<String>, line: String) {
    fn plain(line: &str) -> Option<(&str, &str)> {
        line.strip_prefix("  impl ")?.split_once(" for ")
    }
    if let Some(last) = lines.last_mut()
        && let Some((earlier, target)) = plain(last)
        && let Some((added, same)) = plain(&line)
        && target == same
        && !added.contains('<')
        && !earlier.contains('<')
    {
        *last = format!("  impl {earlier} + {added} for {target}");
    } else {
        lines.push(line);
    }
}
