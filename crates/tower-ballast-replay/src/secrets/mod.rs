//! Keeping secrets out of what is recorded and shown.

mod mask;
mod urls;

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use tower_ballast::credential::{self, Secrecy};

use self::mask::HIDDEN;
pub(crate) use self::{mask::Mask, urls::has_literal_credential};
use crate::{
    error::{Error, Result},
    job::{Source, Spec},
};

type Env = BTreeMap<String, String>;

/// A shorter secret, such as `postgres`, may well be some other value too.
const MIN_TELLING_BYTES: usize = 9;

impl Spec {
    /// The secrets that are set, with their values. CI systems give a missing one as empty.
    pub(crate) fn secrets_in<'a>(
        &'a self,
        env: &'a Env,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        let values = self
            .secrets
            .iter()
            .filter_map(|name| env.get_key_value(name));
        values
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub(crate) fn unset_secret(&self, env: &Env) -> Option<&String> {
        let is_unset = |name: &&String| env.get(*name).is_none_or(String::is_empty);
        self.secrets.iter().find(is_unset)
    }

    pub(crate) fn mask(&self, env: &Env) -> Mask {
        Mask::new(self.secrets_in(env).map(|(_, value)| value))
    }

    /// The same job, with each variable of `env` that may hold a credential among its `secrets`.
    /// A parameter cannot become one, so it is refused.
    pub(crate) fn with_undeclared_secrets(&self, env: &Env) -> Result<Self> {
        let secret_in = |text: &str| {
            let mut secrets = self.secrets_in(env);
            secrets.find(|(_, secret)| secret.len() >= MIN_TELLING_BYTES && text.contains(secret))
        };
        for (param, value) in &self.redacted().params {
            if let Some((secret, _)) = secret_in(value) {
                return Err(Error::usage(format_args!(
                    "the parameter `{param}` holds the secret {secret}, and parameters are recorded; \
                     let the step read ${secret}"
                )));
            }
        }
        let is_secret = |name: &String| {
            let value = env.get(name).filter(|value| !value.is_empty());
            value.is_some_and(|value| may_be_credential(name, value) || secret_in(value).is_some())
        };
        let (secret, recorded): (Vec<_>, _) = self.env.iter().cloned().partition(is_secret);
        Ok(Self {
            env: recorded,
            secrets: [self.secrets.clone(), secret].concat(),
            ..self.clone()
        })
    }

    /// The job as it is recorded: without the signatures and tokens in its addresses.
    pub(crate) fn redacted(&self) -> Self {
        let mut job = self.clone();
        job.text = urls::redact(&job.text, Secrecy::Unclear);
        for input in job.inputs.values_mut() {
            let Source::Http(url) = &input.source else {
                continue;
            };
            for span in urls::credentials(url, Secrecy::Credential) {
                let sent = &url[span];
                let decoded = percent_decode_str(sent).decode_utf8_lossy();
                let given = job.params.values_mut();
                for value in given.filter(|value| **value == sent || **value == decoded) {
                    job.text = job.text.replace(value.as_str(), HIDDEN);
                    *value = HIDDEN.into();
                }
            }
            input.source.redact();
        }
        for value in job.params.values_mut() {
            *value = urls::redact(value, Secrecy::Credential);
        }
        job
    }
}

fn may_be_credential(name: &str, value: &str) -> bool {
    credential::variable(name, value.as_bytes()) > Secrecy::Ordinary
        || settings(value).any(|(_, secrecy)| secrecy == Secrecy::Credential)
}

/// The values in a connection string such as `host=db password=x` or `Server=db;Password=x`.
fn settings(text: &str) -> impl Iterator<Item = (&str, Secrecy)> {
    let pairs = text.split([' ', ';']).filter_map(|it| it.split_once('='));
    pairs.map(|(name, value)| (value, credential::variable(name, b"")))
}

impl Source {
    pub(crate) fn redact(&mut self) {
        if let Self::Http(url) = self {
            *url = urls::redact(url, Secrecy::Unclear);
        }
    }

    /// Whether it cannot be fetched again, as its signature was not recorded.
    pub(crate) fn is_redacted(&self) -> bool {
        matches!(self, Self::Http(url) if url.contains(HIDDEN))
    }
}
