//! Policies as a part of a program's own configuration, in any format that serde reads.

use std::fmt;
use std::str::FromStr;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::document::{self, Member, Raw};
use super::key::join;
use super::overlay::Overlay;
use super::problem::{PolicyError, Problem, Problems};
use super::source::Source;
use super::{Config, Environment, PolicySet};

/// Checks each key. The rules that span several keys wait for [`PolicySet::new`], since defaults,
/// later setters and the environment take part in them.
impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut problems = Problems::default();
        let config = Config::embedded("", deserializer.deserialize_any(Any)?, &mut problems);
        Overlay::of_config("", &config, &mut problems);
        problems.finish().map_err(D::Error::custom)?;
        Ok(config)
    }
}

/// Reads a map from each service's name to its policy, as [`PolicySet::new`] takes them.
impl<'de> Deserialize<'de> for PolicySet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Raw::Table(services) = deserializer.deserialize_any(Any)? else {
            return Err(D::Error::custom("expected a table for each service"));
        };
        let mut problems = Problems::default();
        let configs = Vec::from_iter(services.into_iter().map(|service| {
            let config = Config::embedded(&service.name, service.raw, &mut problems);
            (service.name, config)
        }));
        PolicySet::of_configs(configs, &Environment::process(), problems).map_err(D::Error::custom)
    }
}

/// Reads the TOML text of a policy file, and checks each key.
impl FromStr for Config {
    type Err = PolicyError;

    fn from_str(toml: &str) -> Result<Self, PolicyError> {
        let (name, mut problems) = ("policy", Problems::default());
        let members = document::parse_toml(&Overlay::path_of(name), toml, &mut problems);
        let config = Config::of(members);
        Overlay::of_config(name, &config, &mut problems);
        problems.finish().map(|_| config)
    }
}

impl Config {
    fn embedded(service: &str, raw: Raw, problems: &mut Problems) -> Self {
        let mut report =
            |problem: Problem| problems.push(problem.at(&Source::Program(service.into())));
        let mut config = match raw {
            Raw::Table(members) => Config::of(members),
            Raw::Null => Config::new(),
            other => {
                report(Problem::error(format!("a policy is a table, not {other}")));
                Config::new()
            }
        };
        let mut members = config.members.iter_mut();
        match members.find(|member| member.name == "operations") {
            Some(Member { raw, .. }) if matches!(raw, Raw::List(_)) => {
                *raw = by_name(raw).unwrap_or_else(|| {
                    report(Problem::error("each item needs a `name`").for_key("operations"));
                    Raw::Broken
                });
            }
            _ => refuse_overlaps(&config, report),
        }
        config
    }
}

/// A list of operations that each have a `name`, as the table that a file would hold.
fn by_name(operations: &Raw) -> Option<Raw> {
    let Raw::List(operations) = operations else {
        return None;
    };
    let named = |operation: &Raw| {
        let Raw::Table(members) = operation else {
            return None;
        };
        let (names, rest): (Vec<_>, _) = members.iter().cloned().partition(|it| it.name == "name");
        match &names.first()?.raw {
            Raw::Text(name) => Some(Member::without_line(name.clone(), Raw::Table(rest))),
            _ => None,
        }
    };
    let members = operations.iter().map(named).collect::<Option<_>>()?;
    Some(Raw::Table(members))
}

/// The first operation that matches wins, and most deserializers lose the order of a table's keys.
fn refuse_overlaps(config: &Config, mut report: impl FnMut(Problem)) {
    let operations = Overlay::of_config("", config, &mut Problems::default()).operations;
    let matchers = operations
        .iter()
        .filter_map(|operation| Some((&operation.name, operation.matcher.as_ref()?)));
    let matchers = Vec::from_iter(matchers);
    for (index, (name, matcher)) in matchers.iter().enumerate() {
        let mut earlier = matchers[..index].iter();
        if let Some((other, _)) = earlier.find(|(_, other)| matcher.may_overlap(other)) {
            let message =
                format!("may match the same requests as `{other}`, and a table has no order");
            let help = "write `operations` as a list of tables that each have a `name`, the narrowest first";
            let problem = Problem::error(message).suggesting(Some(help));
            report(problem.for_key(&join("operations", name)));
        }
    }
}

/// Takes any value, and leaves it to the parser of policies to say what is wrong with it.
struct Any;

struct Nested(Raw);

impl<'de> Deserialize<'de> for Nested {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Any).map(Nested)
    }
}

impl<'de> Visitor<'de> for Any {
    type Value = Raw;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a policy, or the value of one of its keys")
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Raw, E> {
        Ok(Raw::Bare(flag.to_string()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Raw, E> {
        Ok(Raw::Bare(number.to_string()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Raw, E> {
        Ok(Raw::Bare(number.to_string()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Raw, E> {
        Ok(Raw::Bare(number.to_string()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Raw, E> {
        Ok(Raw::text(text))
    }

    fn visit_unit<E>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_none<E>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<Raw, D::Error> {
        deserializer.deserialize_any(Any)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Raw, A::Error> {
        let mut items = Vec::new();
        while let Some(Nested(item)) = seq.next_element()? {
            items.push(item);
        }
        Ok(Raw::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Raw, A::Error> {
        let mut members = Vec::new();
        while let Some((name, Nested(raw))) = map.next_entry()? {
            members.push(Member::without_line(name, raw));
        }
        Ok(Raw::Table(members))
    }
}
