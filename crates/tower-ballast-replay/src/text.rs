//! Values as people are shown them.

/// Escapes control characters, so that logs and data cannot drive a terminal and a stray `\r` shows.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && !matches!(c, '\n' | '\t') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Also escapes line breaks, so that somebody's words cannot pass for a line of ours.
pub(crate) fn one_line(text: &str) -> String {
    printable(text)
        .replace('\n', "\\n")
        .replace(['\u{2028}', '\u{2029}'], " ")
}

/// The first few names, and how many more there are.
pub(crate) fn some_of(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 10;
    let shown: Vec<_> = names.iter().take(SHOWN).map(AsRef::as_ref).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{}, and {more} more", shown.join(", ")),
    }
}

pub(crate) fn seconds(milliseconds: u128) -> String {
    format!("{}.{:03} s", milliseconds / 1000, milliseconds % 1000)
}
