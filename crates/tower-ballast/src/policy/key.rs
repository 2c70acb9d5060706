//! The description of a key, and the macros that derive it and a typed struct from one listing.

use std::time::Duration;

use super::quantity::{format_duration, format_size};

pub(crate) const MILLISECOND: Duration = Duration::from_millis(1);
pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const DAY: Duration = Duration::from_secs(86_400);
pub(crate) const MAX_LIST_ITEMS: usize = 1_000;
pub(super) const MAX_SIZE: u64 = 1 << 30;

pub(super) const fn days(count: u32) -> Duration {
    DAY.saturating_mul(count)
}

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

/// What a key may hold. Ranges include both ends.
#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Flag,
    Count(u64, u64),
    Number(f64, f64),
    Duration(Duration, Duration),
    /// A duration, or this word.
    DurationOr(&'static str),
    /// A number a second, or `NUMBER/UNIT`.
    Rate,
    /// Like a rate, but its period is kept.
    Quota,
    /// Of an endpoint.
    Url,
    /// A list of tables, which `fallback.rs` reads.
    Fallbacks,
    Size,
    /// One of these, in any letter case.
    Word(&'static [&'static str]),
    /// A failure code, or a glob over codes.
    Code,
    HeaderName,
    /// Also one that the stack may not set, such as `Host`.
    AnyHeaderName,
    Method,
    PathGlob,
    Scope,
    /// Any text that is not empty.
    Name,
    /// `DATASET -> DESTINATION`
    Restriction,
    /// A path, which is resolved against the file that gives it.
    File,
    List(&'static Kind),
    Section(&'static [Key]),
    /// A section that is off until something names it.
    OptionalSection(&'static [Key]),
    /// Sections that the user names, which `breakers.rs` describes.
    Breakers,
}

impl Kind {
    pub(crate) fn keys(&self) -> Option<&'static [Key]> {
        match self {
            Kind::Section(keys) | Kind::OptionalSection(keys) => Some(keys),
            _ => None,
        }
    }

    pub(crate) fn allowed(&self) -> String {
        match self {
            Kind::Flag => "true or false".to_owned(),
            Kind::Count(min, max) => format!("a whole number from {min} to {max}"),
            Kind::Number(min, max) => format!("a number from {min} to {max}"),
            Kind::Duration(min, max) => format!(
                "a duration from {} to {}, in ms, s, m, h or d",
                format_duration(*min),
                format_duration(*max)
            ),
            Kind::DurationOr(word) => format!("\"{word}\", or a duration such as \"100ms\""),
            Kind::Rate => "a number a second, or a rate such as \"900/min\"; from one a day to a million a second".to_owned(),
            Kind::Quota => "a quota such as \"120000/min\"; from one to a million million, in a period of up to 31 days".to_owned(),
            Kind::Url => "a URL such as \"http://10.0.0.1:8080/v1\"".to_owned(),
            Kind::Fallbacks => "[[fallback]] for each group, with urls, headers, model, keep, remove, forward_credentials, enabled".to_owned(),
            Kind::Size => format!(
                "a size up to {}, in B, KiB, MiB, kB or MB",
                format_size(MAX_SIZE)
            ),
            Kind::Word(words) => format!("\"{}\"", words.join("\", \"")),
            Kind::Code => "a failure code or glob, such as \"HTTP_425\" or \"S3_*\"".to_owned(),
            Kind::HeaderName | Kind::AnyHeaderName => "an HTTP header name".to_owned(),
            Kind::Method => "an HTTP method".to_owned(),
            Kind::PathGlob => "a path such as \"/users/*/files/**\"".to_owned(),
            Kind::Scope => "\"none\", \"header:NAME\" or \"code\"".to_owned(),
            Kind::Name => "a name".to_owned(),
            Kind::Restriction => "\"DATASET -> HOST[:PORT]\", or \"DATASET\" for nowhere".to_owned(),
            Kind::File => "the path of a file".to_owned(),
            Kind::Breakers => "[breakers.NAME] for each breaker".to_owned(),
            Kind::List(item) => format!("a list, each item being {}", item.allowed()),
            Kind::Section(keys) | Kind::OptionalSection(keys) => names(keys).join(", "),
        }
    }
}

impl Key {
    pub(crate) fn allowed(&self) -> String {
        let off = if self.optional { ", or \"off\"" } else { "" };
        format!("{}{off}", self.kind.allowed())
    }
}

pub(super) fn names(keys: &[Key]) -> Vec<&'static str> {
    keys.iter().map(|key| key.name).collect()
}

pub(crate) fn join(parent: &str, name: &str) -> String {
    if parent.is_empty() {
        name.to_owned()
    } else {
        format!("{parent}.{name}")
    }
}

/// Declares a section: its struct, its `KEYS`, how to fill the one from the other, and its setters
/// on [`Config`](super::Config).
///
/// `Name in Other` puts the setters on the `Config` of `Other`, whose table holds these keys too.
/// The fields after `and` are not keys, and start at their defaults.
macro_rules! section {
    (@default) => { None };
    (@default $default:literal) => { Some($default) };
    (@config $name:ident) => { $crate::policy::Config<$name> };
    (@config $name:ident $table:ident) => { $crate::policy::Config<$table> };

    // `config.rs` has the setters of these two, which add one item at a time.
    (@setter $docs:tt $field:ident: $type:ty = Kind::Breakers) => {};
    (@setter $docs:tt $field:ident: $type:ty = Kind::Fallbacks) => {};
    (@setter [$($doc:expr),+] $field:ident: $type:ty = Kind::$section:ident($inner:ident::KEYS)) => {
        $(#[doc = $doc])+
        #[must_use]
        pub fn $field(self, edit: impl FnOnce(section!(@config $inner)) -> section!(@config $inner)) -> Self {
            self.edit_table(stringify!($field), edit)
        }
    };
    (@setter [$($doc:expr),+] $field:ident: $type:ty = $($kind:tt)+) => {
        $(#[doc = $doc])+
        #[must_use]
        pub fn $field(self, value: impl $crate::policy::IntoSetting<$type>) -> Self {
            self.set_key(stringify!($field), &$($kind)+, value.into_raw())
        }
    };

    ($(#[$meta:meta])* $name:ident $(in $table:ident)? {
        $(
            $(#[doc = $doc:literal])+
            $field:ident: $type:ty = $($kind:ident)::+ $(($($bounds:tt)*))? $(=> $default:literal)?,
        )+
    } $(and {
        $($(#[$other_meta:meta])+ $other:ident: $other_type:ty,)+
    })?) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[doc = $doc])+ pub $field: $type,)+
            $($($(#[$other_meta])+ pub $other: $other_type,)+)?
        }

        impl $name {
            pub(crate) const KEYS: &'static [$crate::policy::key::Key] = &[$(
                $crate::policy::key::Key {
                    name: stringify!($field),
                    doc: concat!($($doc),+).trim_ascii(),
                    kind: $($kind)::+ $(($($bounds)*))?,
                    default: section!(@default $($default)?),
                    optional: <$type as $crate::policy::values::Read>::OPTIONAL,
                },
            )+];
        }

        impl $crate::policy::values::Read for $name {
            fn read(values: &$crate::policy::values::Values, path: &str) -> Option<Self> {
                Some(Self {
                    $($field: values.get(&$crate::policy::key::join(path, stringify!($field)))?,)+
                    $($($other: Default::default(),)+)?
                })
            }
        }

        impl section!(@config $name $($table)?) {
            $(section!(
                @setter [$($doc),+ $(, concat!("Built in: `\"", $default, "\"`."))?]
                $field: $type = $($kind)::+ $(($($bounds)*))?
            );)+
        }
    };
}

/// Declares an enum whose variants are written as words, and its `KIND`. With `impl`, it gives the
/// words of an enum that is declared elsewhere.
macro_rules! words {
    (impl $name:ident { $($variant:ident = $word:literal),+ $(,)? }) => {
        impl $name {
            pub(crate) const KIND: $crate::policy::key::Kind =
                $crate::policy::key::Kind::Word(&[$($word),+]);

            /// As a policy spells it.
            pub(crate) fn word(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }

        impl $crate::policy::values::FromValue for $name {
            fn from_value(value: &$crate::policy::values::Value) -> Option<Self> {
                match value.as_text()? {
                    $($word => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }

        $crate::policy::into_setting::spelled!($name as $name: |value| value.word());
    };
    ($(#[$meta:meta])+ $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $word:literal),+ $(,)?
    }) => {
        $(#[$meta])+
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $(#[doc = concat!("`\"", $word, "\"`")] $(#[$variant_meta])* $variant,)+
        }

        words!(impl $name { $($variant = $word),+ });
    };
}

pub(crate) use {section, words};
