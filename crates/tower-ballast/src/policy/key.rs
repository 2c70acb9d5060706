//! The description of a key, and the macros that derive it and a typed struct from one listing.

use super::breakers;
use super::kind::Kind;
use super::settings::Settings;

#[derive(Clone, Debug)]
pub(crate) struct Key {
    pub(crate) name: &'static str,
    pub(crate) doc: &'static str,
    pub(crate) kind: Kind,
    /// Written as it would be in an environment variable.
    pub(crate) default: Option<&'static str>,
    /// Whether `"off"` takes back a value that a default or a preset gave.
    pub(crate) optional: bool,
}

impl Key {
    /// The key or section at a dotted path.
    pub(crate) fn find(path: &str) -> Option<&'static Key> {
        let (keys, name) = match path.rsplit_once('.') {
            Some(("breakers", _)) => return Some(breakers::section()),
            Some((parent, name)) => (Key::find(parent)?.kind.keys()?, name),
            None => (Settings::KEYS, path),
        };
        keys.iter().find(|key| key.name == name)
    }

    /// Every key and section with its dotted path, each section before its keys.
    pub(crate) fn all() -> Vec<(String, &'static Key)> {
        fn visit(parent: &str, keys: &'static [Key], all: &mut Vec<(String, &'static Key)>) {
            for key in keys {
                let path = join(parent, key.name);
                all.push((path.clone(), key));
                visit(&path, key.kind.keys().unwrap_or_default(), all);
            }
        }
        let mut all = Vec::new();
        visit("", Settings::KEYS, &mut all);
        all
    }

    pub(crate) fn allowed(&self) -> String {
        let off = if self.optional { ", or \"off\"" } else { "" };
        format!("{}{off}", self.kind.allowed())
    }
}

pub(crate) fn join(parent: &str, name: &str) -> String {
    if parent.is_empty() {
        name.to_owned()
    } else {
        format!("{parent}.{name}")
    }
}

/// Declares a section: its struct, its `KEYS`, and how to fill the one from the other.
macro_rules! section {
    (@default) => { None };
    (@default $default:literal) => { Some($default) };
    ($(#[$meta:meta])* $name:ident {
        $($(#[doc = $doc:literal])+ $field:ident: $type:ty = $kind:expr $(=> $default:literal)?,)+
    }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct $name {
            $($(#[doc = $doc])+ pub(crate) $field: $type,)+
        }

        impl $name {
            pub(crate) const KEYS: &'static [$crate::policy::key::Key] = &[$(
                $crate::policy::key::Key {
                    name: stringify!($field),
                    doc: concat!($($doc),+).trim_ascii(),
                    kind: $kind,
                    default: section!(@default $($default)?),
                    optional: <$type as $crate::policy::values::Read>::OPTIONAL,
                },
            )+];
        }

        impl $crate::policy::values::Read for $name {
            fn read(values: &$crate::policy::values::Values, path: &str) -> Option<Self> {
                Some(Self {
                    $($field: values.get(&$crate::policy::key::join(path, stringify!($field)))?,)+
                })
            }
        }
    };
}

/// Declares an enum whose variants are written as words, and its `KIND`.
macro_rules! words {
    ($name:ident { $($variant:ident = $word:literal),+ $(,)? }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum $name {
            $($variant,)+
        }

        impl $name {
            pub(crate) const KIND: $crate::policy::kind::Kind =
                $crate::policy::kind::Kind::Word(&[$($word),+]);
        }

        impl $crate::policy::values::Field for $name {
            fn from_value(value: &$crate::policy::values::Value) -> Option<Self> {
                match value.as_text()? {
                    $($word => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }
    };
}

pub(crate) use {section, words};
