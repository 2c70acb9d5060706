//! A policy that a program writes with setters.

use std::fmt;
use std::marker::PhantomData;

use super::IntoSetting;
use super::document::{Member, Raw};
use super::key::Kind;
use super::settings::{BreakerSettings, Fallback, Settings};
use crate::protocol::Endpoint;

/// What one policy file would say, held by a program.
///
/// Build one with the setters, which have the names of the keys, or deserialize it as a part of
/// your own configuration. [`Policies::new`](crate::Policies::new) then checks it as it checks a
/// file, and fills in the keys that it leaves out. `Config<RetrySettings>` is its `[retry]` table,
/// and so on.
///
/// ```
/// use std::time::Duration;
/// use tower_ballast::{Policies, policy::Config};
///
/// # fn main() -> Result<(), tower_ballast::BoxError> {
/// let orders = Config::new()
///     .retry(|retry| retry.max_attempts(3).also_retry(["HTTP_425"]))
///     .timeout(|timeout| timeout.attempt(Duration::from_secs(2)));
/// let policies = Policies::new([("orders", orders), ("stock", Config::new())])?;
///
/// let policy = policies.service("orders")?.policy();
/// assert_eq!(policy.settings().retry.max_attempts, 3);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Config<S = Settings> {
    pub(super) members: Vec<Member>,
    section: PhantomData<S>,
}

impl Config {
    /// An empty policy.
    pub fn new() -> Self {
        Self::of(Vec::new())
    }

    /// `[operations.NAME]`: other settings for some calls. Of the operations that match a request,
    /// the one that was added first wins.
    #[must_use]
    pub fn operation(self, name: &str, edit: impl FnOnce(Config) -> Config) -> Self {
        self.edit_table("operations", |all: Config| all.edit_table(name, edit))
    }

    /// For an operation: it takes the requests with one of these methods.
    #[must_use]
    pub fn match_method(self, methods: impl IntoSetting<Vec<String>>) -> Self {
        self.edit_table("match", |it: Config| it.set("method", methods.into_raw()))
    }

    /// For an operation: it takes the requests whose path fits one of these, such as `/users/*`.
    #[must_use]
    pub fn match_path(self, paths: impl IntoSetting<Vec<String>>) -> Self {
        self.edit_table("match", |it: Config| it.set("path", paths.into_raw()))
    }

    /// `[breakers.NAME]`: a further breaker, which needs a `kind`.
    #[must_use]
    pub fn named_breaker(
        self,
        name: &str,
        edit: impl FnOnce(Config<BreakerSettings>) -> Config<BreakerSettings>,
    ) -> Self {
        self.edit_table("breakers", |all: Config| all.edit_table(name, edit))
    }

    /// Adds a `[[fallback]]`: a group that takes a call when those before it are down or throttled.
    #[must_use]
    pub fn fallback(self, edit: impl FnOnce(Config<Fallback>) -> Config<Fallback>) -> Self {
        let mut groups = match self.get("fallback") {
            Some(Raw::List(groups)) => groups.clone(),
            Some(only @ Raw::Table(_)) => vec![only.clone()],
            _ => Vec::new(),
        };
        groups.push(Raw::Table(edit(Config::of(Vec::new())).members));
        self.set("fallback", Raw::List(groups))
    }
}

impl Config<Fallback> {
    /// The group's endpoints. Required.
    #[must_use]
    pub fn urls(self, urls: impl IntoSetting<Vec<Endpoint>>) -> Self {
        self.set("urls", urls.into_raw())
    }

    /// Replaces the `model` of a JSON body that is sent to the group.
    #[must_use]
    pub fn model(self, name: &str) -> Self {
        self.set("model", Raw::text(name))
    }

    /// Sets a header on the group's requests.
    #[must_use]
    pub fn header(self, name: &str, value: &str) -> Self {
        self.edit_table("headers", |all: Self| all.set(name, Raw::text(value)))
    }

    /// Sets a header on the group's requests, to the value of an environment variable.
    #[must_use]
    pub fn header_from_env(self, name: &str, variable: &str) -> Self {
        let source = |it: Self| it.set("env", Raw::text(variable));
        self.edit_table("headers", |all: Self| all.edit_table(name, source))
    }

    /// The headers and query parameters that are not credentials, and so are sent to the group.
    #[must_use]
    pub fn keep(self, names: impl IntoSetting<Vec<String>>) -> Self {
        self.set("keep", names.into_raw())
    }

    /// The headers and query parameters that are credentials, and so are removed.
    #[must_use]
    pub fn remove(self, names: impl IntoSetting<Vec<String>>) -> Self {
        self.set("remove", names.into_raw())
    }

    /// Whether the group also gets the caller's credentials. Built in: `false`.
    #[must_use]
    pub fn forward_credentials(self, forward: bool) -> Self {
        self.set("forward_credentials", Raw::Bare(forward.to_string()))
    }
}

impl<S> Config<S> {
    pub(super) fn of(members: Vec<Member>) -> Self {
        Self {
            members,
            section: PhantomData,
        }
    }

    fn get(&self, name: &str) -> Option<&Raw> {
        let member = self.members.iter().find(|member| member.name == name)?;
        Some(&member.raw)
    }

    /// A member that is set again keeps its place, which matters for operations.
    fn set(mut self, name: &str, raw: Raw) -> Self {
        let new = Member::without_line(name.to_owned(), raw);
        match self.members.iter_mut().find(|old| old.name == name) {
            Some(old) => *old = new,
            None => self.members.push(new),
        }
        self
    }

    pub(super) fn set_key(self, name: &str, kind: &Kind, raw: Raw) -> Self {
        match (kind, raw) {
            (Kind::Size, Raw::Text(bytes)) => self.set(name, Raw::Text(bytes + "B")),
            (_, raw) => self.set(name, raw),
        }
    }

    pub(super) fn edit_table<T>(
        self,
        name: &str,
        edit: impl FnOnce(Config<T>) -> Config<T>,
    ) -> Self {
        let members = match self.get(name) {
            Some(Raw::Table(members)) => members.clone(),
            _ => Vec::new(),
        };
        self.set(name, Raw::Table(edit(Config::of(members)).members))
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

/// Shows no values, since a fallback's headers may be secrets.
impl<S> fmt::Debug for Config<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(self.members.iter().map(|member| &member.name));
        f.debug_tuple("Config").field(&names).finish()
    }
}
