//! The kinds of value that only a job file has.

pub(super) use tower_ballast::policy::reading::Field;
use tower_ballast::policy::{Problem, reading::Raw};

use super::location::{is_name, relative_path};

pub(super) trait JobField: Sized {
    /// The members of a table whose keys are names of the user's choice.
    fn named(&self) -> Vec<Self>;
    fn check_name(&self, name: &str);
    fn path(&self) -> Option<String>;
    fn command(&self) -> Option<Vec<String>>;
}

impl JobField for Field<'_> {
    fn named(&self) -> Vec<Self> {
        let members = self.members();
        for member in &members {
            member.check_name(member.name);
        }
        members
    }

    fn check_name(&self, name: &str) {
        if !is_name(name) {
            self.report(Problem::error("a name has up to 100 letters, digits, `_`, `-` and `.`, and starts with neither of the last two"));
        }
    }

    fn path(&self) -> Option<String> {
        self.parsed(relative_path)
    }

    fn command(&self) -> Option<Vec<String>> {
        match self.raw {
            Raw::Text(_) => self.refuse("a command is a list of arguments, never a shell string; write [\"sh\", \"-c\", \"...\"]"),
            Raw::List(items) if items.is_empty() => self.refuse("is empty"),
            _ => Some(self.list(|item| item.text().map(Into::into))),
        }
    }
}
