//! Policies: from a folder of TOML, or a program's [`Config`], to the [`Settings`] of each service.
//!
//! A folder holds `NAME.toml` for each service, and optionally `defaults.toml`. Later wins: the
//! built-in values, `defaults.toml`, the preset, the service's file, the matching operation, the
//! environment. Lists replace, and unknown keys are errors. Loading reports every problem at once.
//!
//! ```
//! use tower_ballast::policy::PolicySet;
//!
//! let error = PolicySet::parse("weather", "[retry]\nmax_attemps = 3").unwrap_err();
//! let problem = &error.problems()[0];
//! assert_eq!(problem.line(), Some(2));
//! assert_eq!(problem.suggestion(), Some("did you mean `max_attempts`?"));
//! ```

// To add a key or a section, describe it in `settings.rs`: parsing, defaults, environment
// overrides, setters, `explain` and the schema follow. Rules that span several keys go in `checks.rs`.
mod adaptive;
mod additive;
mod breakers;
mod built_in;
mod checks;
mod config;
mod document;
mod embedded;
mod environment;
mod explain;
mod fallback;
mod field;
mod files;
mod into_setting;
mod key;
pub(crate) mod matcher;
mod overlay;
mod parse;
mod presets;
mod problem;
mod quantity;
mod resolve;
mod restriction;
mod safeguards;
mod schema;
mod set;
pub mod settings;
mod snapshot;
mod source;
mod suggest;
mod table;
mod template;
mod values;

#[cfg(test)]
mod tests;

pub use config::Config;
pub use environment::Environment;
pub use explain::Explanation;
#[cfg(feature = "cedar")]
pub(crate) use files::read as read_file;
pub use into_setting::IntoSetting;
pub(crate) use problem::Problems;
pub use problem::{PolicyError, Problem, Severity};
pub use resolve::Policy;
pub use schema::json_schema;
pub(crate) use set::Origin;
pub use set::PolicySet;
pub use settings::Settings;
pub(crate) use settings::*;
pub(crate) use snapshot::Snapshot;

/// Not public API: for our own crates, which read jobs, scenarios and flags as policies are read.
#[doc(hidden)]
pub mod reading {
    pub use super::document::Raw;
    pub use super::field::{Field, read_toml};
    pub use super::files::read;
    pub use super::parse::{parse_duration, parse_size};
    pub use super::problem::Problems;
    pub use super::quantity::format_duration;
    pub use super::suggest::did_you_mean;
}
