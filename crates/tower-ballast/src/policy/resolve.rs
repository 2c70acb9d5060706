//! Lays the sources of a policy over one another, in order.

use std::sync::Arc;
use std::time::Duration;

use super::document::Raw;
use super::environment::Environment;
use super::key::{Kind, join};
use super::matcher::Matcher;
use super::overlay::Overlay;
use super::problem::{Problem, Problems};
use super::settings::Settings;
use super::source::Source;
use super::values::{Value, Values};
use super::{adaptive, additive, breakers, checks, presets, table};

/// The effective settings of one service and its operations.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub(crate) name: String,
    pub(crate) base: Settings,
    /// In file order.
    pub(crate) operations: Vec<Operation>,
    /// Whether the service's own file or variables name `[breaker]`, and leave it enabled.
    pub(crate) asks_for_breaker: bool,
    pub(super) values: Values,
    /// The lists of rules that `defaults.toml` has a part in.
    pub(super) inherited_lists: Vec<&'static str>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Operation {
    pub(crate) name: Arc<str>,
    /// `None` applies only to calls that are given this operation's name in code.
    pub(crate) matcher: Option<Matcher>,
    pub(crate) settings: Settings,
    /// As for the policy, counting the operation's own table too.
    pub(crate) asks_for_breaker: bool,
    pub(super) values: Values,
}

impl Policy {
    /// The service's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The settings of the calls that belong to no operation.
    pub fn settings(&self) -> &Settings {
        &self.base
    }

    /// The name and the settings of each operation, in the order in which they are matched.
    #[inline]
    pub fn operations(&self) -> impl Iterator<Item = (&str, &Settings)> {
        self.operations.iter().map(|it| (&*it.name, &it.settings))
    }

    /// The settings of the operation of that name, or else the service's own.
    #[cfg(feature = "http-core")]
    #[inline]
    pub(crate) fn settings_of(&self, operation: &str) -> &Settings {
        let own = self.operations.iter().find(|it| *it.name == *operation);
        own.map_or(&self.base, |own| &own.settings)
    }

    /// The service's own settings, then each operation's.
    pub fn all_settings(&self) -> impl Iterator<Item = &Settings> {
        let operations = self.operations.iter().map(|operation| &operation.settings);
        std::iter::once(&self.base).chain(operations)
    }
}

/// What the services of one set have in common.
pub(super) struct Resolver<'a> {
    built_in: Values,
    defaults: &'a Values,
    shared_variables: Values,
    environment: &'a Environment,
}

impl<'a> Resolver<'a> {
    pub(super) fn new(
        defaults: &'a Overlay,
        environment: &'a Environment,
        problems: &mut Problems,
    ) -> Self {
        for operation in &defaults.operations {
            let problem = Problem::error("an operation belongs in its service's file");
            let written = join("operations", &operation.name);
            problems.push(problem.at(&operation.source).for_key(&written));
        }
        Resolver {
            built_in: built_in(problems),
            defaults: &defaults.values,
            shared_variables: environment.shared(problems),
            environment,
        }
    }

    /// `None` only after an error has been reported.
    pub(super) fn resolve(
        &self,
        name: String,
        file: Overlay,
        problems: &mut Problems,
    ) -> Option<Policy> {
        let variables = self.environment.for_service(&name, problems);
        let preset = preset([&variables, &file.values, self.defaults], problems);
        let all_operations: Vec<_> = file.operations.iter().map(|op| &op.values).collect();
        checks::operations(&file.operations, problems);

        let effective = |operation: &Values, prefix: &str, problems: &mut Problems| {
            let mut values = Values::default();
            for layer in [
                self.defaults,
                &preset,
                &file.values,
                operation,
                &self.shared_variables,
            ] {
                additive::apply(&mut values, layer);
            }
            let own_variables = breakers::respell(&variables, &values, &all_operations);
            additive::apply(&mut values, &own_variables);
            adaptive::complete(&mut values, self.defaults);
            breakers::complete(&mut values, problems);
            self.complete(&mut values);
            checks::settings(&values, operation, prefix, problems);
            let named = [&file.values, operation, &variables]
                .iter()
                .any(|own| own.entry("breaker").is_some());
            let asks_for_breaker = named && values.is_on("breaker");
            (values, asks_for_breaker)
        };
        let (values, asks_for_breaker) = effective(&Values::default(), "", problems);
        checks::shadowed_defaults(&name, self.defaults, &values, problems);

        let mut operations = Vec::new();
        for operation in &file.operations {
            let prefix = join("operations", &operation.name);
            let (values, asks_for_breaker) = effective(&operation.values, &prefix, problems);
            operations.push(values.get("").map(|settings| Operation {
                name: operation.name.as_str().into(),
                matcher: operation.matcher.clone(),
                settings,
                asks_for_breaker,
                values,
            }));
        }
        let operations = operations.into_iter().collect::<Option<_>>()?;
        Some(Policy {
            name,
            base: values.get("")?,
            operations,
            asks_for_breaker,
            values,
            inherited_lists: (additive::KEYS.into_iter())
                .filter(|path| self.defaults.entry(path).is_some())
                .collect(),
        })
    }

    /// Fills in what no source gave.
    fn complete(&self, values: &mut Values) {
        for (path, entry) in self.built_in.iter() {
            let section = path.split('.').next().unwrap_or(path);
            let kind = table::find(section).map(|key| &key.kind);
            let is_off =
                matches!(kind, Some(Kind::OptionalSection(_))) && values.entry(section).is_none();
            if values.entry(path).is_none() && !is_off {
                values.set(path, entry.value.clone(), Source::BuiltIn);
            }
        }
        for section in breakers::sections(values) {
            let path = format!("{section}.slow_after");
            if values.entry(&path).is_none()
                && let Some(attempt) = values.get::<Duration>("timeout.attempt")
            {
                let source = Source::Derived("half of timeout.attempt");
                values.set(&path, Value::Duration(attempt / 2), source);
            }
        }
        if !values.is_on("http") {
            for (path, off) in [
                ("http.replay_limit", Value::Size(0)),
                ("http.buffer_limit", Value::Size(0)),
                ("http.resume", Value::Flag(false)),
            ] {
                values.set(path, off, Source::Derived("http.enabled = false"));
            }
        }
    }
}

fn built_in(problems: &mut Problems) -> Values {
    let mut values = Values::default();
    for (path, key) in table::all() {
        if let Some(raw) = key.default.map(Raw::text) {
            key.assign(&mut values, &path, &path, &raw, Source::BuiltIn, problems);
        }
    }
    values
}

/// The values of the preset that the first of `layers` to have a `preset` names.
fn preset(layers: [&Values; 3], problems: &mut Problems) -> Values {
    let entry = layers.into_iter().find_map(|layer| layer.entry("preset"));
    let named = entry.and_then(|entry| entry.value.as_text());
    let mut values = Values::default();
    if let Some(name) = presets::NAMES.iter().find(|name| named == Some(name)) {
        for (path, text) in presets::settings(name) {
            let (raw, source) = (Raw::text(text), Source::Preset(name));
            table::assign(&mut values, path, path, &raw, source, problems);
        }
    }
    values
}
