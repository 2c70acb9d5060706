//! Builds one hop's client, from a policy or by hand.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tower::limit::ConcurrencyLimit;
use tower::util::BoxCloneService;
use tower::{Layer as _, Service, ServiceExt};
use tower_ballast::idempotency::Scope;
use tower_ballast::policy::PolicySet;
use tower_ballast::{
    BoxError, CircuitBreakerLayer, Error, Events, GovernanceLayer, IdempotencyLayer, Policies,
    RetryLayer, TimeoutLayer, vouch,
};

use crate::scenario::{Hop, Layer, Settings};
use crate::services::RemoteStore;
use crate::trace::Note;
use crate::wires::Wire;
use crate::world::{OnDrop, World, current_call, ms};

pub(crate) type Boxed<W> = BoxCloneService<<W as Wire>::Request, <W as Wire>::Response, BoxError>;

/// What a run keeps of a hop, to reload it and to count its permits.
pub(crate) struct Controls {
    pub(crate) hop: usize,
    pub(crate) permits: Arc<Semaphore>,
    pub(crate) policies: Option<(Policies, [PolicySet; 2])>,
}

pub(crate) fn client<W: Wire>(world: &World, hop: usize, below: Boxed<W>) -> (Boxed<W>, Controls) {
    let shape = world.hop(hop);
    let permits = Arc::new(Semaphore::new(shape.permits));
    let below = BoxCloneService::new(ConcurrencyLimit::with_semaphore(below, permits.clone()));
    if shape.by_hand {
        return (
            by_hand::<W>(world, hop, below),
            Controls {
                hop,
                permits,
                policies: None,
            },
        );
    }
    let sets = shape
        .versions
        .map(|settings| PolicySet::parse("client", &toml(shape, settings)).unwrap());
    let policies = Policies::from(sets[0].clone())
        .with_seed(world.scenario().seed)
        .with_store(RemoteStore::new(world))
        .with_ledger(world.clone())
        .with_consents(world.clone());
    world.state().events[hop] = Some((policies.subscribe(), 0));
    let stack = W::by_policy(
        &policies.service("client").unwrap(),
        below_breaker::<W>(world, hop, below),
    );
    (
        stack,
        Controls {
            hop,
            permits,
            policies: Some((policies, sets)),
        },
    )
}

fn toml(shape: &Hop, settings: Settings) -> String {
    let Settings {
        max_attempts,
        base_delay,
        ratio,
        per_second,
        burst,
        attempt,
        total,
        failure_threshold,
        recovery,
        probes,
    } = settings;
    let Hop {
        wait_for_ready,
        pause_on_throttle,
        honors_key,
        ..
    } = shape;
    let (max_delay, max_hint, slow_after) = (
        Settings::MAX_DELAY,
        Settings::MAX_HINT,
        Settings::SLOW_AFTER,
    );
    let mut toml = format!(
        "[retry]
        max_attempts = {max_attempts}
        base_delay = '{base_delay}ms'
        max_delay = '{max_delay}ms'
        max_hint = '{max_hint}ms'
        pause_on_throttle = {pause_on_throttle}
        upstream_honors_key = {honors_key}
        budget = {{ ratio = {ratio}, per_second = {per_second}, burst = {burst} }}
        [timeout]
        attempt = '{attempt}ms'
        total = '{total}ms'
        wait_for_ready = {wait_for_ready}
        [breaker]
        failure_threshold = {failure_threshold}
        recovery_timeout = '{recovery}ms'
        half_open_max_calls = {probes}
        slow_after = '{slow_after}ms'\n"
    );
    if shape.warmup {
        toml += &format!("[warmup]\nmax = '{}ms'\n", Settings::WARMUP);
    }
    if shape.has(Layer::Keys) {
        toml += "[idempotency]\nscope = 'none'\n";
    }
    if shape.has(Layer::Governance) {
        let audit = if shape.audit_all { "all" } else { "retries" };
        let timeout = Settings::GOVERNANCE_TIMEOUT;
        toml += &format!(
            "[governance]\nrequire = ['consent']\naudit = '{audit}'\ntimeout = '{timeout}ms'\n"
        );
    }
    toml
}

fn by_hand<W: Wire>(world: &World, hop: usize, below: Boxed<W>) -> Boxed<W> {
    let shape = world.hop(hop);
    let (settings, protocol) = (shape.versions[0], W::Protocol::default);
    let timeout = |limit| TimeoutLayer::new(ms(limit)).propagate(protocol());
    let mut governance = GovernanceLayer::new(protocol())
        .require_consent(world.clone(), "orders")
        .ledger(world.clone())
        .timeout(ms(Settings::GOVERNANCE_TIMEOUT));
    if shape.audit_all {
        governance = governance.audit_all();
    }
    let outermost_retry = shape.layers.iter().position(|layer| *layer == Layer::Retry);

    let inside_out = shape.layers.iter().enumerate().rev();
    inside_out.fold(W::adapt(below), |inner, (place, layer)| match layer {
        Layer::Total => boxed(timeout(settings.total).layer(vouch(inner))),
        Layer::Attempt => boxed(timeout(settings.attempt).layer(vouch(inner))),
        Layer::Admission => boxed(governance.admission().layer(vouch(inner))),
        Layer::Governance => boxed(governance.layer(vouch(inner))),
        Layer::Keys => {
            let keys = IdempotencyLayer::new(
                "client",
                Scope::None,
                RemoteStore::new(world),
                protocol(),
                W::codec(),
            );
            boxed(keys.total(ms(settings.total)).layer(vouch(inner)))
        }
        Layer::Retry => {
            let mut retry = RetryLayer::new(protocol())
                .seed(world.scenario().seed)
                .max_attempts(settings.max_attempts)
                .backoff(ms(settings.base_delay), ms(Settings::MAX_DELAY))
                .max_hint(ms(Settings::MAX_HINT))
                .budget_ratio(settings.ratio)
                .budget_per_second(settings.per_second)
                .budget_burst(settings.burst)
                .upstream_honors_key(shape.honors_key && outermost_retry == Some(place))
                .pause_on_throttle(shape.pause_on_throttle)
                .wait_for_ready(shape.wait_for_ready);
            if shape.warmup {
                retry = retry.warmup(ms(Settings::WARMUP));
            }
            boxed(retry.layer(vouch(inner)))
        }
        Layer::Breaker => {
            let events = Events::new("client");
            world.state().events[hop] = Some((events.subscribe(), 0));
            let breaker = CircuitBreakerLayer::new(protocol())
                .failure_threshold(settings.failure_threshold)
                .recovery_timeout(ms(settings.recovery))
                .half_open_max_calls(settings.probes)
                .slow_after(ms(Settings::SLOW_AFTER))
                .events(events);
            boxed(breaker.layer(vouch(below_breaker::<W>(world, hop, inner))))
        }
    })
}

pub(crate) fn boxed<S, Req>(service: S) -> BoxCloneService<Req, S::Response, BoxError>
where
    S: Service<Req, Error = Error, Future: Send + 'static> + Clone + Send + 'static,
{
    BoxCloneService::new(service.map_err(BoxError::from))
}

/// Notes each call that a breaker lets through, and when it comes back.
fn below_breaker<W: Wire>(world: &World, hop: usize, inner: Boxed<W>) -> Boxed<W> {
    let world = world.clone();
    BoxCloneService::new(inner.map_future(move |future| {
        world.watch_breakers(hop);
        let pass = world.note(Note::Passed {
            call: current_call(),
        });
        let returned = OnDrop(world.clone(), move |world: &World| {
            world.watch_breakers(hop);
            world.note(Note::Returned { pass });
        });
        async move {
            let _returned = returned;
            future.await
        }
    }))
}
