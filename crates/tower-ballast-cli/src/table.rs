//! Lists of stored records, as aligned text.

use std::fmt;
use std::time::SystemTime;

/// Writes `rows` under `heads`, or `if_empty`. Control characters are escaped, because the cells
/// hold callers' text and go to a terminal.
pub(crate) fn write<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    heads: [&str; N],
    rows: impl Iterator<Item = [impl AsRef<str>; N]>,
    if_empty: &str,
) -> fmt::Result {
    let mut lines = vec![heads.map(str::to_owned)];
    lines.extend(rows.map(|row| row.map(|cell| printable(cell.as_ref()))));
    if lines.len() == 1 {
        return f.write_str(if_empty);
    }
    let widest = |column: usize| {
        lines
            .iter()
            .map(|line| line[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: [usize; N] = std::array::from_fn(widest);
    for line in &lines {
        let cells = line
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        writeln!(f, "{}", cells.collect::<String>().trim_end())?;
    }
    Ok(())
}

fn printable(cell: &str) -> String {
    match cell {
        "" => "-".into(),
        _ if cell.contains(char::is_control) => cell.escape_debug().to_string(),
        _ => cell.into(),
    }
}

/// Keeps the first `limit` records, and says so if there were more.
pub(crate) fn cut<T>(records: &mut Vec<T>, limit: u32) {
    if records.len() > limit as usize {
        records.truncate(limit as usize);
        eprintln!("only the oldest {limit} are listed; raise --limit to see more");
    }
}

/// RFC 3339, in UTC, to the second.
pub(crate) fn time(time: SystemTime) -> String {
    jiff::Timestamp::try_from(time).map_or_else(|_| String::new(), |time| format!("{time:.0}"))
}
