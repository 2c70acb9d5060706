//! A run as its journal leaves it. Nothing here reads a clock or touches the world.

mod event;
mod retries;
mod state;

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub(crate) use self::event::*;
pub use self::state::State;
use crate::{
    blobs::{Contents, Tree},
    energy::Energy,
    environment::Environment,
    error::{Error, Result},
    files::join,
    inputs::Plan,
    job::{StepEffect, Values},
};

#[derive(Debug)]
pub(crate) struct Record {
    pub(crate) id: String,
    pub(crate) plan: Arc<Plan>,
    pub(crate) namespace: String,
    pub(crate) replay: Option<Replaying>,
    pub(crate) origin: Origin,
    pub(crate) entries: Vec<Entry>,
    pub(crate) state: State,
    pub(crate) cause: Option<Cause>,
    pub(crate) verdict: Option<Verdict>,
    pub(crate) approvals: Vec<Approval>,
    pub(crate) publication: Option<Publication>,
    pub(crate) rolled_back: Option<RolledBack>,
    pub(crate) replay_request: Option<String>,
    pub(crate) energy: Option<Energy>,
    pub(crate) trace: Option<Trace>,
    pub(crate) sends_lineage: bool,
    /// How many steps have finished.
    pub(crate) finished: usize,
    /// The place of the entry with which it first came to an end.
    pub(crate) end: Option<usize>,
    /// The same since it was last reopened.
    last_end: Option<usize>,
    /// Whether it has failed, and then been given new attempts.
    pub(crate) reopened: bool,
    /// The step that it was run until, while it rests there.
    pub(crate) paused: Option<String>,
    /// As the last runner found it.
    pub(crate) environment: Option<Arc<Environment>>,
    pub(crate) retired: bool,
    steps: HashMap<String, StepRecord>,
}

#[derive(Debug, Default)]
pub(crate) struct StepRecord {
    /// How many attempts have started.
    pub(crate) attempts: u32,
    pub(crate) tier: u8,
    pub(crate) started: Option<Timestamp>,
    pub(crate) running: bool,
    /// The executor in which the last attempt lives on without the runner.
    pub(crate) detached: Option<String>,
    /// How many attempts have failed by themselves, since the last resolution.
    pub(crate) failures: u32,
    /// Of all the attempts whose end was seen.
    pub(crate) duration: Duration,
    pub(crate) made_by: Option<String>,
    /// How the last attempt failed, and whether it may have run.
    pub(crate) failure: Option<(Cause, bool)>,
    pub(crate) finished: Option<(Contents, Finish)>,
    pub(crate) held: bool,
}

impl StepRecord {
    /// Whether its last attempt failed by itself.
    pub(crate) fn has_failed(&self) -> bool {
        let failure = self.failure.as_ref().filter(|_| self.finished.is_none());
        failure.is_some_and(|(cause, _)| cause.category != Category::Interrupted)
    }

    /// Ends the attempt that is running, if one is. `at` is when, if that is known.
    fn stop(&mut self, at: Option<Timestamp>) {
        if let (true, Some(started), Some(at)) = (self.running, self.started, at) {
            self.duration += Duration::try_from(at.duration_since(started)).unwrap_or_default();
        }
        self.running = false;
    }
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Approval {
    #[serde(flatten)]
    pub(crate) request: Request,
    pub(crate) by: Option<Signature>,
    pub(crate) spent: bool,
}

impl Record {
    pub(crate) fn parse(id: &str, stored: &[String]) -> Result<Self> {
        let about = |error: Error| error.about(format_args!("run {id}"));
        let mut entries = stored.iter().map(|text| parse_entry(text).map_err(about));
        let mut record = match entries.next().transpose()? {
            Some(first) => Self::new(id, first).map_err(about)?,
            None => {
                return Err(Error::usage(format_args!(
                    "there is no run `{id}` in this store"
                )));
            }
        };
        for entry in entries {
            record.apply(entry?);
        }
        Ok(record)
    }

    pub(crate) fn new(id: &str, first: Entry) -> Result<Self> {
        let Event::Opened {
            plan,
            namespace,
            replay,
            origin,
        } = first.event.clone()
        else {
            return Err(Error::unavailable("its journal has lost its first entry"));
        };
        Ok(Self {
            id: id.into(),
            state: if replay.is_some() {
                State::Pending
            } else {
                State::Execute
            },
            plan,
            namespace,
            replay,
            origin,
            entries: vec![first],
            cause: None,
            verdict: None,
            approvals: Vec::new(),
            publication: None,
            rolled_back: None,
            replay_request: None,
            energy: None,
            trace: None,
            sends_lineage: false,
            finished: 0,
            end: None,
            last_end: None,
            reopened: false,
            paused: None,
            environment: None,
            retired: false,
            steps: HashMap::new(),
        })
    }

    pub(crate) fn apply(&mut self, entry: Entry) {
        match entry.event.clone() {
            Event::Opened { .. } | Event::Unlisted { .. } => {}
            Event::Amended(replay) => self.replay = Some(replay),
            Event::Started {
                trace,
                sends_lineage,
                ..
            } => {
                self.trace = self.trace.take().or(trace);
                self.sends_lineage |= sends_lineage;
                self.paused = None;
            }
            Event::Surveyed { environment, .. } => self.environment = Some(environment),
            Event::Reopened { steps, despite } => {
                for step in steps {
                    self.forgive(step);
                }
                self.origin.despite.extend(despite);
                (self.reopened, self.cause, self.last_end) = (true, None, None);
            }
            Event::Paused { until } => self.paused = Some(until),
            Event::Moved(state) => {
                if matches!(self.state, State::Unknown | State::Superseded) {
                    self.cause = None;
                }
                if state.has_ended() || state == State::Fail {
                    self.end.get_or_insert(self.entries.len());
                    self.last_end.get_or_insert(self.entries.len());
                }
                self.state = state;
            }
            Event::Stopped(cause) => self.cause = Some(cause),
            Event::AttemptStarted {
                step,
                number,
                tier,
                detached,
            } => {
                let step = self.steps.entry(step).or_default();
                *step = StepRecord {
                    attempts: number,
                    tier,
                    started: Some(entry.at),
                    running: true,
                    detached,
                    failures: step.failures,
                    duration: step.duration,
                    ..StepRecord::default()
                };
            }
            Event::AttemptFailed {
                step,
                cause,
                may_have_run,
            } => {
                let step = self.steps.entry(step).or_default();
                let by_itself = cause.category != Category::Interrupted;
                step.stop(by_itself.then_some(entry.at));
                step.failures += u32::from(by_itself);
                step.failure = Some((cause, may_have_run));
            }
            Event::StepFinished {
                step,
                outputs,
                how,
                made_by,
            } => {
                let step = self.steps.entry(step).or_default();
                step.stop(Some(entry.at));
                (step.finished, step.made_by) = (Some((outputs, how)), made_by);
                self.finished += 1;
            }
            Event::StepHeld { step, .. } => self.steps.entry(step).or_default().held = true,
            Event::Resolved { step, .. } => self.forgive(step),
            Event::Verified(verdict) => self.verdict = Some(verdict),
            Event::ApprovalRequested(request) => self.approvals.push(Approval {
                request,
                by: None,
                spent: false,
            }),
            Event::Approved { digest, by } => self
                .unspent(&digest)
                .for_each(|approval| approval.by = Some(by.clone())),
            Event::ApprovalSpent { digest } => self
                .unspent(&digest)
                .for_each(|approval| approval.spent = true),
            Event::Published(publication) => self.publication = Some(publication),
            Event::RolledBack(done) => self.rolled_back = Some(done),
            Event::ReplayRequested { replay_id } => self.replay_request = Some(replay_id),
            Event::Retired => self.retired = true,
            Event::Used(energy) => {
                self.energy = Some(self.energy.iter().fold(energy, Energy::plus))
            }
        }
        self.entries.push(entry);
    }

    /// Starts a step's tiers afresh.
    fn forgive(&mut self, step: String) {
        let step = self.steps.entry(step).or_default();
        (step.failure, step.failures) = (None, 0);
    }

    fn unspent(&mut self, digest: &str) -> impl Iterator<Item = &mut Approval> {
        self.approvals
            .iter_mut()
            .filter(move |approval| approval.request.digest == digest && !approval.spent)
    }

    pub(crate) fn step(&self, name: &str) -> &StepRecord {
        static UNTOUCHED: StepRecord = StepRecord {
            attempts: 0,
            tier: 0,
            started: None,
            running: false,
            detached: None,
            failures: 0,
            duration: Duration::ZERO,
            made_by: None,
            failure: None,
            finished: None,
            held: false,
        };
        self.steps.get(name).unwrap_or(&UNTOUCHED)
    }

    /// Whether a step is irreversible, and its last attempt may have run without finishing.
    pub(crate) fn is_unknown(&self, name: &str) -> bool {
        let step = self.step(name);
        self.plan.job.steps[name].effect == StepEffect::Irreversible
            && step.finished.is_none()
            && step
                .failure
                .as_ref()
                .is_some_and(|(_, may_have_run)| *may_have_run)
    }

    /// An irreversible step that has started, and of which nobody can yet say whether it happened.
    pub(crate) fn step_in_doubt(&self) -> Option<&str> {
        let mut steps = self.plan.job.irreversible();
        steps.find(|name| self.is_unknown(name) || self.step(name).running)
    }

    /// The irreversible steps that it has run, or may have.
    pub(crate) fn irreversible_begun(&self) -> impl Iterator<Item = &str> {
        self.plan.job.irreversible().filter(|name| {
            let step = self.step(name);
            let ran = matches!(step.finished, Some((_, Finish::Ran | Finish::Resolved)));
            ran || step.running || self.is_unknown(name)
        })
    }

    /// All that a finished step made.
    pub(crate) fn made(&self, step: &str) -> Option<&Contents> {
        self.step(step).finished.as_ref().map(|(made, _)| made)
    }

    /// The files of that.
    pub(crate) fn outputs(&self, step: &str) -> Option<&Tree> {
        self.made(step).map(|made| &made.files)
    }

    /// All that the steps have made so far, as `STEP/NAME`.
    pub(crate) fn all_made(&self) -> Contents {
        let mut all = Contents::default();
        for step in &self.plan.job.order {
            self.made(step).iter().for_each(|made| all.add(step, made));
        }
        all
    }

    /// The files of that.
    pub(crate) fn all_outputs(&self) -> Tree {
        self.all_made().files
    }

    /// What a step finds in its folder: its code, its inputs, and the outputs of the steps before it.
    pub(crate) fn given(&self, name: &str) -> Contents {
        let step = &self.plan.job.steps[name];
        let mut given = self.plan.code_of(name);
        for input in &step.inputs {
            given.add(&join("in", input), &self.plan.inputs[input].contents());
        }
        for earlier in &step.after {
            let base = join("in", earlier);
            self.made(earlier)
                .iter()
                .for_each(|made| given.add(&base, made));
        }
        given
    }

    pub(crate) fn approval(&self, kind: Permission) -> Option<&Approval> {
        self.approvals
            .iter()
            .rfind(|approval| approval.request.kind == kind)
    }

    /// The requests that an approval could still act on, oldest first.
    pub(crate) fn open_requests(&self) -> impl DoubleEndedIterator<Item = &Request> {
        let open = self
            .approvals
            .iter()
            .filter(|approval| approval.by.is_none());
        open.map(|approval| &approval.request)
            .filter(|request| match request.kind {
                Permission::Effects => self.state == State::Validate,
                Permission::Exception => self.state == State::Escalate,
                Permission::Rollback => self.state != State::Rollback,
            })
    }

    /// Whether a runner could take it further.
    pub(crate) fn is_open(&self) -> bool {
        let excepted = self
            .approval(Permission::Exception)
            .is_some_and(|approval| approval.by.is_some());
        !self.state.has_ended() || (self.state == State::Escalate && excepted)
    }

    /// Whether it is a replay that tier 3 requested, and that nobody has taken up.
    pub(crate) fn is_mere_request(&self) -> bool {
        self.state == State::Pending && self.entries.len() == 1 + usize::from(self.retired)
    }

    /// The first event of a replay of it.
    pub(crate) fn replayed(&self, replay: Replaying) -> Event {
        Event::Opened {
            plan: Arc::clone(&self.plan),
            namespace: self.namespace.clone(),
            replay: Some(replay),
            origin: self.origin.clone(),
        }
    }

    /// From its start until it ended, or else until its last entry.
    pub(crate) fn duration(&self) -> Duration {
        let last = self.last_end.unwrap_or(self.entries.len() - 1);
        let time = self.entries[last].at.duration_since(self.entries[0].at);
        time.try_into().unwrap_or_default()
    }

    /// The id of the run itself, or of the one that it replays.
    pub(crate) fn original_id(&self) -> &str {
        self.replay
            .as_ref()
            .map_or(&self.id, |replay| &replay.original)
    }

    /// Refuses what needs its files, once they are given up.
    pub(crate) fn require_files(&self) -> Result<()> {
        match self.retired {
            true => Err(Error::refused(format_args!(
                "run {} was retired by `ballast gc`, which removed its snapshots and published files",
                self.id
            ))),
            false => Ok(()),
        }
    }

    /// `None` unless a file was made again and compared, since only that proves anything.
    pub(crate) fn delta_ok(&self) -> Option<bool> {
        let verdict = self.verdict.as_ref()?;
        let was_compared = |name: &String| {
            let finished = &self.step(name).finished;
            matches!(finished, Some((_, Finish::Ran | Finish::Resolved)))
                && self.outputs(name).is_some_and(|files| !files.is_empty())
                && !verdict.not_compared.contains(name)
        };
        let is_same = verdict.differences.is_empty();
        (!is_same || self.plan.job.order.iter().any(was_compared)).then_some(is_same)
    }

    /// The steps that changed the world, or may have.
    pub(crate) fn effects(&self) -> Vec<String> {
        let ran =
            self.plan.job.ordered().filter(|(name, step)| {
                step.effect.changes_the_world() && self.step(name).attempts > 0
            });
        ran.map(|(name, step)| format!("{name} ({})", step.effect))
            .collect()
    }
}

/// The parameters in a journal's first entry, which is all that a listing reads.
pub(crate) fn params_of(first: &str) -> Values {
    let first: serde_json::Value = serde_json::from_str(first).unwrap_or_default();
    Values::deserialize(&first["event"]["opened"]["plan"]["job"]["params"]).unwrap_or_default()
}

fn parse_entry(text: &str) -> Result<Entry> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let damaged = |error| Error::unavailable(format_args!("its journal is damaged: {error}"));
    let entry = serde_json::from_str::<Entry>(text);
    let format = match &entry {
        Ok(entry) => entry.format,
        // A newer one may have other fields.
        Err(_) => {
            serde_json::from_str::<Versioned>(text)
                .map_err(damaged)?
                .format
        }
    };
    match format {
        ..=FORMAT => entry.map_err(damaged),
        newer => Err(Error::refused(format_args!(
            "it is recorded in format {newer}, and this release reads up to {FORMAT}; upgrade tower-ballast"
        ))),
    }
}
