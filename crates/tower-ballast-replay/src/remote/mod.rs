//! The places that inputs come from and outputs go to: folders, S3, lakeFS and the web.

mod current;
mod download;
mod http;
mod lakefs;
mod lakefs_release;
mod releases;
mod s3;
mod settings;
mod transfer;

use std::sync::{Arc, OnceLock};

use tower_ballast_clients::storage::Connector;

pub(crate) use self::{
    current::{Current, Published},
    http::authorization,
    releases::{Bundle, Outputs},
    settings::{only_retrying, policy, transport},
};
use self::{http::Http, lakefs::Lakefs, settings::Env};
use crate::{error::Result, job::Source};

#[derive(Clone)]
pub(crate) struct Remotes {
    env: Arc<Env>,
    clients: Arc<Clients>,
}

#[derive(Default)]
struct Clients {
    s3: OnceLock<Result<Connector>>,
    lakefs: OnceLock<Result<Http>>,
    web: OnceLock<Result<Http>>,
}

impl Remotes {
    pub(crate) fn new(env: Arc<Env>) -> Self {
        Self {
            env,
            clients: Arc::default(),
        }
    }

    fn lakefs<'a>(&'a self, repository: &'a str) -> Result<Lakefs<'a>> {
        Lakefs::new(&self.clients.lakefs, &self.env, repository)
    }

    /// The files of a remote input, each with its name below the input.
    pub(crate) async fn list(&self, source: &Source) -> Result<Vec<(String, Source)>> {
        match source {
            Source::Lakefs {
                repository,
                commit,
                path,
            } => self
                .lakefs(repository)?
                .frozen_files(commit, path)
                .await
                .map_err(|error| error.about(source)),
            _ => Ok(vec![(String::new(), source.clone())]),
        }
    }
}
