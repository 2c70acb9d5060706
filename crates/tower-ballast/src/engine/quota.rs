//! A call's dealings with quotas: what it will cost, and what its replies say has been spent.

use tower::Service;

use super::RunningCall;
use crate::context::earliest;
use crate::outcome::{BoxError, Effect, Error, ErrorKind, Failure};
use crate::policy::RepeatSetting;
use crate::protocol::{Protocol, ReadAhead};
use crate::quota::{Cost, Demand, PacePermit};
use crate::support::Internal;

impl<S, F, P, Req, Res, Saved> RunningCall<S, P, Req, Res, Saved>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    P: Protocol<Req, Res, Saved = Saved>,
{
    /// Starts reading a body that has the call's cost and model in it.
    #[inline]
    pub(super) fn read_ahead(&mut self, request: &mut Req) -> Option<ReadAhead> {
        let plan = &*self.state.plan;
        let changes_model = plan.groups.is_some() && plan.settings.changes_model();
        let repeats_inference = plan.settings.repeat == RepeatSetting::Inference;
        let counts_tokens = plan.limits.paces() || plan.limits.max_tokens.is_some();
        if !(changes_model || repeats_inference || counts_tokens) {
            return None;
        }
        let deadline = self.state.latest_start();
        let until = || {
            // A slow upload must still have time to be sent.
            let now = tokio::time::Instant::now();
            let halfway = deadline.map(|deadline| now + (deadline - now) / 2);
            earliest(halfway, now.checked_add(plan.limits.attempt()))
        };
        self.protocol
            .read_ahead(request, changes_model, &until, Internal)
    }

    pub(super) async fn finish_reading(&mut self, request: &mut Req, reading: ReadAhead) {
        let read = reading.await;
        self.protocol.put_back(request, read, Internal);
        self.state.note_time_passed();
    }

    #[inline]
    pub(super) fn note_demand(&mut self, request: &Req) {
        let (plan, node) = (&*self.state.plan, self.state.node);
        let cost = self.protocol.cost(request);
        let has_fallbacks = || plan.groups.iter().any(|it| !it.fallbacks.is_empty());
        // A digest costs time, so most calls go without.
        let needs_account = cost.is_some() || plan.nodes.quotas.may_pace(node) || has_fallbacks();
        let account = needs_account.then(|| self.protocol.account(request, Internal));
        self.state.demand = Demand {
            cost,
            account: account.flatten(),
        };
    }

    /// Learns what a reply says is left of its account's quota. After a throttle, says whether that
    /// explains it, so that the retry will be paced.
    #[inline]
    pub(super) fn note_quota_left(&mut self, response: &Res, failure: Option<&Failure>) -> bool {
        if !self.state.plan.limits.paces() {
            return false;
        }
        let readings = self.protocol.quota_left(response, Internal);
        if readings.is_empty() {
            return false;
        }
        let permit = self.state.attempt.permits.pace.take();
        let Some(permit) = permit.or_else(|| self.start_pacing()) else {
            return false;
        };
        let is_throttled = failure.is_some_and(Failure::is_throttle);
        permit.note_reply(readings, is_throttled) && is_throttled
    }

    /// Finds the account of an attempt that was sent before its node was known to have a quota.
    #[cold]
    fn start_pacing(&mut self) -> Option<Box<PacePermit>> {
        let state = &mut *self.state;
        state.plan.nodes.quotas.start_pacing(state.node);
        let request = self.protocol.duplicate(self.saved.as_ref()?)?;
        state.demand.account = self.protocol.account(&request, Internal);
        let (account, sent) = (state.demand.account?, state.attempt.sent?);
        let quotas = &state.plan.nodes.quotas;
        let account = quotas.account(state.attempt_node(), account, sent);
        account.name_once(&state.endpoint());
        let mut permit = account.let_go(state.demand.cost.unwrap_or_default(), sent);
        permit.note_sent(sent);
        Some(Box::new(permit))
    }

    /// Counts the tokens that the call has used, once its reply has said how many those were.
    pub(super) fn count_usage(&self, response: &mut Res, estimate: Cost) {
        let permit = self.state.attempt.permits.quota.as_ref();
        let correct = permit.map(|permit| permit.corrector());
        let counters = self.state.plan.events.with_meters(|it| it.token_counters());
        if correct.is_none() && counters.is_none() {
            return;
        }
        let count = move |reported: Option<Cost>| {
            if let (Some(correct), Some(used)) = (correct, reported) {
                correct(used.total());
            }
            if let Some(counters) = counters {
                let used = reported.unwrap_or(estimate);
                counters.add(used.input, used.output, reported.is_some());
            }
        };
        self.protocol
            .on_usage(response, estimate, Box::new(count), Internal);
    }
}

impl super::state::CallState {
    /// Refuses a call that the stated quota could never have room for.
    pub(super) fn check_cost(&self) -> Result<(), Error> {
        let (Some(quota), Some(cost)) = (self.plan.limits.max_tokens, self.demand.cost) else {
            return Ok(());
        };
        let tokens = cost.total().saturating_sub(cost.guessed);
        if tokens as f64 <= quota.tokens {
            return Ok(());
        }
        let message = format!(
            "the call costs {tokens} tokens, and `limit.max_tokens` allows only {} in {:?}",
            quota.tokens, quota.period
        );
        let call = self.link.call;
        Err(Error::refusal(
            ErrorKind::Service,
            call,
            Failure::TOO_COSTLY,
            message,
        ))
    }

    /// Gives back the tokens of an attempt that the backend turned away. A throttled one keeps
    /// paying if its account has the quota to itself, since a refund would send the next call into
    /// the same short bucket. Among several accounts, the others would pay for it.
    pub(super) fn refund_tokens(&self, failure: &Failure) {
        let did_nothing = failure.effect() == Effect::NotApplied || failure.is_rejection();
        if let Some(permit) = &self.attempt.permits.quota
            && did_nothing
            && (!failure.is_throttle() || permit.has_other_accounts())
            && self.attempt.sent.is_some()
        {
            permit.corrector()(0);
        }
    }
}
