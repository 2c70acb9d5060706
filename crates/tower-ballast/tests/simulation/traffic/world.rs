//! The nodes, and the notes of what they and their callers saw.

use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, io};

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use http_body_util::StreamBody;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;
use tower_ballast::http::{Body, NotSent};
use tower_ballast::{BoxError, EventKind};

use super::plan::Plan;
use crate::scenario::{Millis, pick};
use crate::world::wait;

/// Long enough for a waiting breaker to open.
const MOOD_LASTS: Millis = 1_700;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mood {
    Well,
    Slow,
    Refusing,
    Throttling,
    Failing,
    Resetting,
    Hanging,
}

#[derive(Debug, PartialEq)]
pub(super) struct Visit {
    pub(super) call: usize,
    pub(super) node: String,
    pub(super) authorization: String,
    pub(super) at: Millis,
    pub(super) does_work: bool,
    /// Of the visits that had not ended when this one came, those to its node and those of its call.
    pub(super) beside_at_node: usize,
    pub(super) beside_of_call: usize,
    pub(super) head_after: Millis,
    /// The length of the request's body, once the node has read it.
    pub(super) received: Option<usize>,
    /// Otherwise the stack dropped it first.
    pub(super) was_answered: bool,
    /// With its body.
    pub(super) ended: Option<Millis>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Call {
    pub(super) is_safe: bool,
    pub(super) has_key: bool,
    /// The length of its body, which is streamed.
    pub(super) upload: usize,
    pub(super) began: Millis,
    pub(super) deadline: Millis,
    /// `None` if its caller hung up.
    pub(super) ending: Option<Ending>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Ending {
    pub(super) at: Millis,
    /// The failure's code, or the status.
    pub(super) outcome: String,
    pub(super) is_not_applied: bool,
    pub(super) attempts: u32,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Facts {
    pub(super) calls: Vec<Call>,
    pub(super) visits: Vec<Visit>,
    /// Each set of replicas, from when it was given.
    pub(super) sets: Vec<(Millis, Vec<&'static str>)>,
    pub(super) reloaded_at: Millis,
    /// The stack's events, each with its time and its call.
    pub(super) events: Vec<(Millis, usize, EventKind)>,
    /// The longest queue, each time that a call had just come.
    pub(super) queues: Vec<usize>,
    /// The slots and places that the stack still counted, long after the last call.
    pub(super) left_over: usize,
}

impl Facts {
    pub(super) fn visits_of(&self, call: usize) -> impl Iterator<Item = &Visit> {
        self.visits.iter().filter(move |visit| visit.call == call)
    }
}

impl fmt::Display for Facts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (number, call) in self.calls.iter().enumerate() {
            writeln!(f, "call: {number} {call:?}")?;
            self.visits_of(number)
                .try_for_each(|visit| writeln!(f, "  {visit:?}"))?;
        }
        write!(f, "sets: {:?}", self.sets)
    }
}

#[derive(Clone)]
pub(super) struct World {
    plan: Plan,
    began: Instant,
    facts: Arc<Mutex<Facts>>,
}

/// Notes the end of a visit, however it comes.
struct Visiting(World, usize);

impl Drop for Visiting {
    fn drop(&mut self) {
        self.0.facts().visits[self.1].ended = Some(self.0.now());
    }
}

impl World {
    pub(super) fn new(plan: &Plan) -> Self {
        Self {
            plan: plan.clone(),
            began: Instant::now(),
            facts: Arc::default(),
        }
    }

    pub(super) fn now(&self) -> Millis {
        self.began.elapsed().as_millis() as Millis
    }

    pub(super) fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().unwrap()
    }

    fn rng(&self, purpose: u64) -> SmallRng {
        SmallRng::seed_from_u64(self.plan.seed << 32 | purpose)
    }

    fn mood(&self, node: &str, rng: &mut SmallRng) -> Mood {
        use Mood::*;
        let faults = [Slow, Refusing, Throttling, Failing, Resetting, Hanging];
        let name: u64 = node.bytes().map(u64::from).sum();
        let lasting = &mut self.rng(name << 16 | (self.now() / MOOD_LASTS));
        match self.plan.has_faults {
            true if lasting.random_bool(0.5) => pick(lasting, &faults),
            true if rng.random_bool(0.1) => pick(rng, &faults),
            _ => Well,
        }
    }

    /// Notes the visit at once, and then answers it.
    pub(super) fn receive(
        &self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Body>, BoxError>> + use<> {
        let (node, mut facts) = (request.uri().host().unwrap(), self.facts());
        let call = request.uri().path()[1..].parse().unwrap();
        let rng = &mut self.rng(facts.visits.len() as u64);
        let mood = self.mood(node, rng);
        let head_after = pick(rng, &[0, 5, 30, 90]);
        let running = || facts.visits.iter().filter(|visit| visit.ended.is_none());
        let visit = Visit {
            call,
            node: node.to_owned(),
            authorization: request.headers()["authorization"]
                .to_str()
                .unwrap()
                .to_owned(),
            at: self.now(),
            does_work: !matches!(mood, Mood::Refusing | Mood::Throttling),
            beside_at_node: running().filter(|visit| visit.node == node).count(),
            beside_of_call: running().filter(|visit| visit.call == call).count(),
            head_after,
            received: None,
            was_answered: false,
            ended: None,
        };
        let visiting = Visiting(self.clone(), facts.visits.len());
        facts.visits.push(visit);
        let body_after = pick(rng, &[0, 0, 150]);
        async move {
            let (world, number) = (visiting.0.clone(), visiting.1);
            let body = request.into_body().bytes(1_000).await?;
            world.facts().visits[number].received = Some(body.len());
            let result = answer(mood, head_after, body_after, visiting).await;
            world.facts().visits[number].was_answered = true;
            result
        }
    }
}

async fn answer(
    mood: Mood,
    head_after: Millis,
    body_after: Millis,
    visiting: Visiting,
) -> Result<Response<Body>, BoxError> {
    wait(head_after).await;
    let head = Response::builder();
    let failure = match mood {
        Mood::Refusing => {
            return Err(NotSent::new(io::Error::from(io::ErrorKind::ConnectionRefused)).into());
        }
        Mood::Resetting => return Err(io::Error::from(io::ErrorKind::ConnectionReset).into()),
        Mood::Hanging => return std::future::pending().await,
        Mood::Throttling => head.status(429).header("retry-after", head_after % 2),
        Mood::Failing => head.status(502),
        Mood::Well | Mood::Slow => {
            wait(if mood == Mood::Slow { 300 } else { 0 }).await;
            let body = StreamBody::new(stream::once(async move {
                wait(body_after).await;
                drop(visiting);
                io::Result::Ok(http_body::Frame::data(Bytes::from_static(b"done")))
            }));
            return Ok(Response::new(Body::new(body)));
        }
    };
    Ok(failure.body(Body::empty()).unwrap())
}
