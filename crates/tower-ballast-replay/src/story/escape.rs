use std::fmt::{self, Display, Write};

use crate::text::printable;

/// Text that stays text, in an element or a quoted attribute.
pub(super) struct Text<T>(pub(super) T);

impl<T: Display> Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        printable(&self.0.to_string())
            .chars()
            .try_for_each(|c| match c {
                '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
                c => f.write_char(c),
            })
    }
}
