//! What lies below a stack: the faulty backend, or the network to the next hop's server.

use std::io;

use http::{Request, Response, StatusCode};
use tokio::time::Instant;
use tower::util::BoxCloneService;
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::http::{Body, NotSent};
use tower_ballast::{BoxError, Context, Error, Failure, Policies};

use crate::run::make_call;
use crate::scenario::Millis;
use crate::services::RemoteStore;
use crate::stacks::Boxed;
use crate::trace::{Answer, CallId, Job, Note, NoteId};
use crate::wires::{OverHttp, Wire};
use crate::world::{OnDrop, World, wait};

const PHASE: Millis = 700;
/// Longer than any timeout.
const HANG: Millis = 20_000;

/// What the backend says, whatever the wire.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) enum Reply {
    Done { receipt: NoteId },
    Throttled { hint: Option<Millis> },
    Unavailable { hint: Millis },
    Starting,
    Crashed,
    Rejected,
}

/// `None` for an attempt that is dropped before it is answered.
type Ending = Option<Answer>;

/// Notes that an attempt is sent now, and how it ends.
fn begin_attempt(
    world: &World,
    call: CallId,
) -> (NoteId, OnDrop<Ending, impl FnMut(&Ending) + use<>>) {
    let expired = Context::current()
        .deadline()
        .is_some_and(|deadline| deadline <= Instant::now());
    let attempt = world.note(Note::Sent { call, expired });
    let world = world.clone();
    let end = move |answer: &Option<Answer>| {
        world.note(Note::Answered {
            call,
            attempt,
            answer: *answer,
        });
    };
    (attempt, OnDrop(None, end))
}

pub(crate) fn backend<W: Wire>(world: &World) -> Boxed<W> {
    let world = world.clone();
    BoxCloneService::new(service_fn(move |request: W::Request| {
        let call = W::call_of(&request);
        let (attempt, end) = begin_attempt(&world, call);
        let (result, latency) = decide(&world, call, attempt);
        async move {
            wait(latency).await;
            let hint = match result {
                Ok(Reply::Throttled { hint }) => hint,
                Ok(Reply::Unavailable { hint }) => Some(hint),
                _ => None,
            };
            let starting = matches!(result, Ok(Reply::Starting));
            end.end_with(Some(Answer {
                hint,
                is_about_node: true,
                throttled: matches!(result, Ok(Reply::Throttled { .. })),
                starting,
            }));
            result.map(W::response).map_err(transport_error)
        }
    }))
}

/// A transport knows that a refused connection has sent nothing.
pub(crate) fn transport_error(kind: io::ErrorKind) -> BoxError {
    match kind {
        io::ErrorKind::ConnectionRefused => NotSent::new(io::Error::from(kind)).into(),
        _ => io::Error::from(kind).into(),
    }
}

/// The verdict of a plain protocol on that error.
pub(crate) fn classify_unsent(error: &Error) -> Option<Failure> {
    let is_unsent = std::error::Error::source(error)?.is::<NotSent>();
    is_unsent.then(|| Failure::from_code("ConnectionRefusedError"))
}

/// Does the work or not, and says what to answer and when.
fn decide(world: &World, call: CallId, attempt: NoteId) -> (Result<Reply, io::ErrorKind>, Millis) {
    let rates = &world.scenario().fault_rates;
    let phase = (world.now() / PHASE) as usize + 2 * world.call(call).job.node;
    let latency = world.pick(&[0, 0, 1, 5, 15, 70]);
    if !world.chance(rates[phase % rates.len()]) {
        world.note(Note::Applied { call });
        return (Ok(Reply::Done { receipt: attempt }), latency);
    }
    let hint = world.pick(&[1, 10, 60, 400, 2_000]);
    let (result, latency, may_apply) = match world.below(14) {
        0..3 => (Err(io::ErrorKind::ConnectionRefused), latency, false),
        3 => (Ok(Reply::Throttled { hint: None }), latency, false),
        4 => (Ok(Reply::Throttled { hint: Some(hint) }), latency, false),
        5 => (Ok(Reply::Unavailable { hint }), latency, false),
        6 => (Ok(Reply::Starting), latency, false),
        7 => (Ok(Reply::Rejected), latency, false),
        8..10 => (Ok(Reply::Crashed), latency, true),
        10..12 => (Err(io::ErrorKind::ConnectionReset), latency, true),
        12 => (Err(io::ErrorKind::InvalidData), latency, true),
        _ => (Err(io::ErrorKind::ConnectionReset), HANG, true),
    };
    if may_apply && world.chance(0.6) {
        world.note(Note::Applied { call });
    }
    (result, latency)
}

/// What the network tells a handler about its request, apart from anything that the layers read.
#[derive(Clone, Copy)]
struct Arrival {
    call: CallId,
    attempt: NoteId,
    deadline: Option<Millis>,
}

/// The network to a server whose handler calls `next`. Only what a socket carries comes back.
pub(crate) fn next_hop(world: &World, hop: usize, next: Boxed<OverHttp>) -> Boxed<OverHttp> {
    let keeps_keys = world.hop(hop).server_keeps_keys;
    let keys = if keeps_keys {
        "idempotency.scope = 'none'"
    } else {
        ""
    };
    let policies = Policies::parse("server", keys)
        .unwrap()
        .with_store(RemoteStore::new(world));
    let server = policies
        .service("server")
        .unwrap()
        .http_server()
        .layer(handler(world, hop, next));
    let (world, server) = (world.clone(), BoxCloneService::new(server));

    BoxCloneService::new(service_fn(move |mut request: Request<Body>| {
        let call = OverHttp::call_of(&request);
        let (attempt, end) = begin_attempt(&world, call);
        let (latency, caller) = (world.pick(&[0, 0, 1, 4]), world.call(call));
        let outlives =
            caller.detached || (keeps_keys && request.headers().contains_key("idempotency-key"));
        let deadline = caller.deadline.filter(|_| !outlives).map(|at| at + latency);
        request.extensions_mut().clear();
        request.extensions_mut().insert(Arrival {
            call,
            attempt,
            deadline,
        });

        let (server, far_side) = (server.clone(), world.clone());
        let served = tokio::spawn(async move {
            wait(latency).await;
            let Ok(response) = server.oneshot(request).await;
            far_side.note(Note::Served { call, attempt });
            wait(latency).await;
            response
        });
        // Only some servers notice that their client has gone.
        let task = world.chance(0.5).then(|| served.abort_handle());
        let hang_up = OnDrop(task, |task: &Option<tokio::task::AbortHandle>| {
            task.iter().for_each(|task| task.abort())
        });
        let is_lost = world.chance(0.05);
        async move {
            let _hang_up = hang_up;
            let mut response: Response<Body> = served.await.expect("the server panicked");
            if is_lost {
                return Err(BoxError::from(io::Error::from(
                    io::ErrorKind::ConnectionReset,
                )));
            }
            response.extensions_mut().clear();
            end.end_with(Some(Answer {
                hint: OverHttp::hint(&response),
                ..Answer::default()
            }));
            Ok(response)
        }
    }))
}

/// At times does work of its own, and then relays the next hop's result or gives its own error.
fn handler(world: &World, hop: usize, next: Boxed<OverHttp>) -> Boxed<OverHttp> {
    let world = world.clone();
    BoxCloneService::new(service_fn(move |request: Request<Body>| {
        let Arrival {
            call,
            attempt,
            deadline,
        } = *request.extensions().get().unwrap();
        let (world, mut next) = (world.clone(), next.clone());
        async move {
            if world.chance(0.5) {
                world.note(Note::Applied { call });
            }
            let job = Job {
                key: None,
                ..world.call(call).job
            };
            next.ready().await?;
            let parent = Some((call, attempt));
            let result =
                make_call::<OverHttp>(&world, &mut next, hop + 1, job, parent, deadline).await;
            if result.is_err() && world.chance(0.3) {
                let mut own = Response::new(Body::from(String::new()));
                *own.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
                return Ok(own);
            }
            result
        }
    }))
}
