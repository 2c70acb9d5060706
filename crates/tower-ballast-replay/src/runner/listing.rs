//! Finding runs, and telling those that a runner is working on from those that were left.

use std::fmt;

use jiff::Timestamp;
use serde::Serialize;
use tower_ballast_store::runs::{self, Filter};

use super::{MAX_LISTED, Runner, locks::was_given_up};
use crate::{
    error::{Error, Result},
    job::Values,
    record::{State, params_of},
    text::{one_line, some_of},
};

/// Which runs and replays [`Runner::list`] gives. By default, the newest 50.
#[derive(Debug, Clone)]
pub struct Query {
    prefix: Option<String>,
    job: Option<String>,
    states: Vec<State>,
    params: Values,
    limit: usize,
}

impl Default for Query {
    fn default() -> Self {
        Self {
            prefix: None,
            job: None,
            states: Vec::new(),
            params: Values::new(),
            limit: 50,
        }
    }
}

impl Query {
    /// Only those whose id starts so.
    #[must_use]
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.prefix = Some(prefix.trim().to_ascii_lowercase());
        self
    }

    /// Only those of the job with this name.
    #[must_use]
    pub fn job(mut self, name: impl Into<String>) -> Self {
        self.job = Some(name.into());
        self
    }

    /// Only those in this state, or in another that is given the same way.
    #[must_use]
    pub fn state(mut self, state: State) -> Self {
        self.states.push(state);
        self
    }

    /// Only those whose parameter has this value.
    #[must_use]
    pub fn param(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.params.insert(name.into(), value.into());
        self
    }

    /// At most this many.
    #[must_use]
    pub fn limit(mut self, limit: usize) -> Self {
        self.limit = limit;
        self
    }
}

/// A run or replay in a listing. `Display` gives one line, and `Serialize` the JSON of `ballast runs`.
#[derive(Debug, Clone, Serialize)]
pub struct Listed {
    run_id: String,
    job: String,
    params: Values,
    state: String,
    live: bool,
    original_run_id: Option<String>,
    created_at: Timestamp,
}

impl Listed {
    /// Its id.
    pub fn run_id(&self) -> &str {
        &self.run_id
    }

    /// Whether a runner is working on it. One that died on another machine counts for up to a minute.
    pub fn is_live(&self) -> bool {
        self.live
    }
}

impl fmt::Display for Listed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self.state.parse::<State>() {
            Ok(state) => state.described(self.live),
            Err(_) => self.state.clone(),
        };
        let (id, created, job) = (&self.run_id, self.created_at, &self.job);
        write!(f, "{id}  {created:.0}  {state:<19}  {job}")?;
        for (name, value) in &self.params {
            write!(f, " {name}={}", one_line(value))?;
        }
        let mut original = self.original_run_id.iter();
        original.try_for_each(|original| write!(f, ", replaying {original}"))
    }
}

/// States as a [`Filter`] takes them.
pub(super) fn any_of(states: &[State]) -> String {
    let names: Vec<_> = states.iter().map(State::to_string).collect();
    names.join(" ")
}

impl Runner {
    /// Lists runs and replays, newest first.
    pub async fn list(&self, query: &Query) -> Result<Vec<Listed>> {
        let states = any_of(&query.states);
        let filter = Filter {
            prefix: query.prefix.as_deref(),
            job: query.job.as_deref(),
            states: Some(&*states).filter(|states| !states.is_empty()),
            ..Filter::default()
        };
        let wanted = |params: &Values| {
            (query.params.iter()).all(|(name, value)| params.get(name) == Some(value))
        };
        let found = self.search(filter, wanted, query.limit).await?;
        let listed = found.into_iter().map(|(run, params)| Listed {
            live: self.is_live(&run),
            created_at: run.created_at.try_into().unwrap_or_default(),
            run_id: run.id,
            job: run.job,
            params,
            state: run.state,
            original_run_id: run.original,
        });
        Ok(listed.collect())
    }

    /// The newest `limit` runs that pass the filter and whose parameters are `wanted`.
    pub(super) async fn search(
        &self,
        mut filter: Filter<'_>,
        wanted: impl Fn(&Values) -> bool,
        limit: usize,
    ) -> Result<Vec<(runs::Listed, Values)>> {
        let mut found = Vec::new();
        loop {
            let page = self.runs.list(filter, MAX_LISTED).await?;
            let is_last = page.len() < MAX_LISTED as usize;
            for run in page {
                if found.len() == limit {
                    return Ok(found);
                }
                filter.before = Some(run.number);
                let params = params_of(&self.runs.first_entry(&run.id).await?);
                if wanted(&params) && !self.is_needless_request(&run).await {
                    found.push((run, params));
                }
            }
            if is_last {
                return Ok(found);
            }
        }
    }

    /// Whether it is the replay that a failure requested, and a resume has since finished that run.
    async fn is_needless_request(&self, run: &runs::Listed) -> bool {
        let is_pending = run.state == State::Pending.to_string();
        let Some(original) = run.original.as_ref().filter(|_| is_pending) else {
            return false;
        };
        self.read(original).await.is_ok_and(|original| {
            original.state == State::Complete && original.replay_request.as_ref() == Some(&run.id)
        })
    }

    async fn starting_with(&self, prefix: &str) -> Result<Vec<runs::Listed>> {
        let filter = Filter {
            prefix: Some(prefix),
            ..Filter::default()
        };
        Ok(self.runs.list(filter, MAX_LISTED).await?)
    }

    pub(super) async fn id_starting_with(&self, prefix: &str) -> Result<String> {
        let found = self.starting_with(prefix).await?.into_iter();
        let mut ids: Vec<_> = found.map(|run| run.id).collect();
        if ids.len() > 1 && !prefix.is_empty() {
            return Err(Error::usage(format_args!(
                "several runs start with `{prefix}`: {}",
                some_of(&ids)
            )));
        }
        let only = ids.pop().filter(|_| !prefix.is_empty());
        only.ok_or_else(|| Error::usage(format_args!("there is no run `{prefix}` in this store")))
    }

    pub(super) async fn has_runner(&self, id: &str) -> Result<bool> {
        let found = self.starting_with(id).await?;
        Ok(found.iter().any(|run| run.id == id && self.is_live(run)))
    }

    /// A dead runner's lease lasts for a while, but its lock goes at once.
    fn is_live(&self, run: &runs::Listed) -> bool {
        let holder = run.holder.as_ref();
        holder.is_some_and(|holder| !was_given_up(&self.run_folder(&run.id), holder))
    }
}
