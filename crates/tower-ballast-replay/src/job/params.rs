//! A job's parameters, and `{{NAME}}` in its commands and places.

use std::collections::BTreeMap;

use tower_ballast::policy::reading::{self, Problems, Raw};

use super::fields::{Field, JobField};

const MAX_VALUE_BYTES: usize = 4096;

pub(crate) type Values = BTreeMap<String, String>;

/// Every declared parameter, with its value if it has one yet.
pub(super) struct Params(BTreeMap<String, Option<String>>);

impl Params {
    pub(super) fn read(job: &Field<'_>, given: &Values) -> Self {
        let declared = job.get("params").into_iter().flat_map(|all| all.named());
        let value = |field: Field<'_>| {
            field.only(&["default"]);
            let default = field.get("default").and_then(|value| match value.raw {
                Raw::Bare(text) => Some(text.as_str()),
                _ => value.text(),
            });
            let value = given.get(field.name).map(String::as_str).or(default);
            (field.name.to_owned(), value.map(Into::into))
        };
        Self(declared.map(value).collect())
    }

    /// The values, and the names that lack one.
    pub(super) fn into_parts(self) -> (Values, Vec<String>) {
        let (mut values, mut missing) = (Values::new(), Vec::new());
        for (name, value) in self.0 {
            match value {
                Some(value) => drop(values.insert(name, value)),
                None => missing.push(name),
            }
        }
        (values, missing)
    }

    /// One argument of a command, whatever the values hold.
    pub(super) fn argument(&self, text: &str) -> String {
        self.fill(text, |_, _| {})
    }

    /// A parameter in a shell's `script` whose value is more than a plain word.
    pub(super) fn read_as_code(&self, script: &str) -> Option<String> {
        let (is_plain, mut found) = (
            |c: char| c.is_alphanumeric() || "_-.,:/=@+%".contains(c),
            None,
        );
        self.fill(script, |name, value| {
            if value.is_some_and(|value| !value.chars().all(is_plain)) {
                found = Some(name.to_owned());
            }
        });
        found
    }

    /// Reads a path, URI or digest. While a value is missing there is none to give.
    pub(super) fn place<T>(
        &self,
        field: &Field<'_>,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        let (mut whole, mut strays) = (true, None);
        let text = self.fill(&field.word()?, |name, value| match value {
            Some(value) if !stays_in_place(value) => strays = Some(format!(
                "`{name}` cannot be {value:?} here: in a path or URI a value has no `\\`, `%`, `?` or `#`, \
                 and no part that is empty, `.` or `..`"
            )),
            Some(_) => {}
            None => whole = false,
        });
        match (strays, parse(&text)) {
            (Some(why), _) => field.refuse(why),
            // A commit or a digest that is still to come cannot be judged.
            (_, Err(_)) if !whole && (text.contains("://") || field.name == "sha256") => None,
            (_, Err(why)) => field.refuse(why),
            (_, Ok(place)) => whole.then_some(place),
        }
    }

    /// Replaces declared names, and shows each to `seen`. A value is never searched for names itself.
    fn fill(&self, mut text: &str, mut seen: impl FnMut(&str, Option<&str>)) -> String {
        let mut filled = String::new();
        while let Some((before, after)) = text.split_once("}}") {
            let named = before.rsplit_once("{{").and_then(|(head, name)| {
                let (name, value) = self.0.get_key_value(name.trim())?;
                seen(name, value.as_deref());
                Some([head, value.as_deref()?])
            });
            filled.extend(named.unwrap_or([before, "}}"]));
            text = after;
        }
        filled + text
    }
}

/// The defaults that the text of a valid job gives.
pub(super) fn defaults(text: &str) -> Values {
    let read = |job: &Field<'_>| Params::read(job, &Values::new()).into_parts().0;
    reading::read_toml(
        super::NO_FILE.as_ref(),
        text,
        &mut Problems::default(),
        read,
    )
}

fn stays_in_place(value: &str) -> bool {
    !value.contains(['\\', '%', '?', '#'])
        && value
            .split('/')
            .all(|part| !matches!(part, "" | "." | ".."))
}

pub(super) fn check_value(name: &str, value: &str) -> Result<(), String> {
    match value.len() > MAX_VALUE_BYTES || value.contains('\0') {
        true => Err(format!(
            "the value of `{name}` has a NUL character, or over {MAX_VALUE_BYTES} bytes"
        )),
        false => Ok(()),
    }
}
