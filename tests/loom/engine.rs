//! Loom's models of the budgets and pauses that threads share. `tests/loom` runs them.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Plan;
use super::decide::RetryDecider;
use super::safety::Safety;
use crate::context::Offer;
use crate::models::{explore, race};
use crate::node::Nodes;
use crate::outcome::{Account, Failure};
use crate::policy::{BudgetSettings, Settings};
use crate::telemetry::Events;

/// Time earns no retries here, so every count is exact.
fn plan(burst: u32, ratio: f64) -> Arc<Plan> {
    let mut settings = Settings::only_retrying();
    settings.retry.max_attempts = 100;
    settings.retry.budget = BudgetSettings {
        enabled: true,
        burst,
        ratio,
        per_second: 0.0,
    };
    Arc::new(Plan::new(
        settings,
        Arc::new(Nodes::new(Some(0))),
        Events::default(),
    ))
}

fn start(plan: &Arc<Plan>) -> RetryDecider {
    note_call(plan);
    RetryDecider::new(
        plan.clone(),
        &Offer::new(),
        plan.nodes.id("a"),
        Safety::SAFE,
        None,
    )
}

/// What the service does for each call. Says whether the node may hold it back.
fn note_call(plan: &Arc<Plan>) -> bool {
    plan.nodes.note_call(
        plan.nodes.id("a"),
        &plan.settings.retry.budget,
        Instant::now,
    )
}

/// Fails an attempt, and says whether the budget paid for another.
fn retry(run: &mut RetryDecider) -> bool {
    let failure = Failure::from_code(Failure::CONNECTION_REFUSED);
    run.fail(&failure, Account::EMPTY, Default::default(), Instant::now())
        .is_ok()
}

/// Spends the budget, and says how much there was.
fn drain(run: &mut RetryDecider) -> usize {
    std::iter::from_fn(|| retry(run).then_some(())).count()
}

#[test]
fn calls_that_race_get_the_whole_budget_and_no_more() {
    explore(|| {
        let retries = race(&plan(2, 0.0), [|plan| drain(&mut start(plan)); 2]);
        assert_eq!(retries.iter().sum::<usize>(), 2);
    });
}

#[test]
fn no_deposit_is_lost() {
    explore(|| {
        let plan = plan(1, 0.5);
        let mut run = start(&plan);
        assert_eq!(drain(&mut run), 1);
        race(&plan, [note_call; 2]);
        assert_eq!(drain(&mut run), 1);
    });
}

#[test]
fn a_retry_that_is_never_sent_is_given_back_once() {
    explore(|| {
        let plan = plan(2, 0.0);
        let hang_up_in_the_sleep = |plan: &Arc<Plan>| {
            let mut run = start(plan);
            assert!(retry(&mut run));
            run.abandon(false);
        };
        let send_a_retry = |plan: &Arc<Plan>| assert!(retry(&mut start(plan)));
        race(&plan, [hang_up_in_the_sleep, send_a_retry]);
        assert_eq!(drain(&mut start(&plan)), 1);
    });
}

#[test]
fn a_sweep_never_hides_a_node_that_is_being_listed() {
    explore(|| {
        let plan = plan(1, 0.0);
        // This node is as good as new, so the next call's sweep may leave the list empty.
        plan.nodes.list(
            plan.nodes.id("b"),
            &plan.settings.retry.budget,
            crate::models::long_ago(),
        );
        let pause = |plan: &Arc<Plan>| {
            let now = Instant::now();
            let node = plan
                .nodes
                .list(plan.nodes.id("a"), &plan.settings.retry.budget, now);
            node.with_pause(|pause| pause.extend(Duration::from_secs(1), now));
        };
        race(&plan, [pause, |plan| drop(start(plan))]);
        assert!(note_call(&plan) && start(&plan).pause(Instant::now()).unwrap().is_some());
    });
}
