//! Responses that are a bare status and can carry no report, and HTTP with its bodies.

use http::{Method, Request, Response};
use tower::Layer;
use tower::util::BoxCloneService;
use tower_ballast::http::{Body, Http};
use tower_ballast::{
    BoxError, Effect, Failure, FnProtocol, Names, Protocol, Repeat, Report, ServicePolicy,
};

use super::world::World;
use crate::backend::classify_unsent;
use crate::stacks::boxed;

pub(super) type Boxed<W> = BoxCloneService<<W as Wire>::Request, <W as Wire>::Response, BoxError>;

#[derive(Clone, Copy, Debug)]
pub(super) struct Job {
    pub(super) call: usize,
    /// Tells apart the requests that a fan-out makes of one.
    pub(super) branch: u32,
    pub(super) safe: bool,
}

pub(super) trait Wire: Sized + 'static {
    type Request: Send + 'static;
    type Response: Send + 'static;
    type Protocol: Protocol<Self::Request, Self::Response, Saved: Send> + Send + 'static;

    fn protocol(world: &World) -> Self::Protocol;
    fn request(job: Job) -> Self::Request;
    fn job(request: &Self::Request) -> Job;
    fn response(status: u16, body: Body) -> Self::Response;
    fn status(response: &Self::Response) -> u16;
    fn effect(response: &Self::Response) -> Option<Effect>;
    fn body(response: Self::Response) -> Body;
    fn by_policy(world: &World, policy: &ServicePolicy, inner: Boxed<Self>) -> Boxed<Self>;
}

pub(super) struct Plain;

impl Wire for Plain {
    type Request = Job;
    type Response = u16;
    type Protocol = FnProtocol<Job, u16>;

    /// Time passes in each closure.
    fn protocol(world: &World) -> Self::Protocol {
        let [a, b, c, d] = [(); 4].map(|()| world.clone());
        FnProtocol::<Job, u16>::new()
            .repeat(move |job| {
                a.tick();
                if job.safe {
                    Repeat::Safe
                } else {
                    Repeat::Never
                }
            })
            .names(move |_| {
                b.tick();
                Names::new().with_node("a")
            })
            .stamp(move |_, _| c.tick())
            .classify(move |result| {
                d.tick();
                match result {
                    Ok(status) => {
                        (*status >= 400).then(|| Failure::from_code(format!("HTTP_{status}")))
                    }
                    Err(error) => classify_unsent(error),
                }
            })
    }

    fn request(job: Job) -> Job {
        job
    }

    fn job(job: &Job) -> Job {
        *job
    }

    fn response(status: u16, _: Body) -> u16 {
        status
    }

    fn status(status: &u16) -> u16 {
        *status
    }

    fn effect(_: &u16) -> Option<Effect> {
        None
    }

    fn body(_: u16) -> Body {
        Body::empty()
    }

    fn by_policy(world: &World, policy: &ServicePolicy, inner: Boxed<Self>) -> Boxed<Self> {
        boxed(policy.stack(Self::protocol(world)).layer(inner))
    }
}

pub(super) struct OverHttp;

impl Wire for OverHttp {
    type Request = Request<Body>;
    type Response = Response<Body>;
    type Protocol = Http;

    fn protocol(_: &World) -> Http {
        Http::new()
    }

    fn request(job: Job) -> Request<Body> {
        let method = if job.safe { Method::PUT } else { Method::POST };
        let head = Request::builder().method(method).uri("http://a/");
        head.extension(job).body(Body::empty()).unwrap()
    }

    fn job(request: &Request<Body>) -> Job {
        *request.extensions().get().unwrap()
    }

    fn response(status: u16, body: Body) -> Response<Body> {
        Response::builder().status(status).body(body).unwrap()
    }

    fn status(response: &Response<Body>) -> u16 {
        response.status().as_u16()
    }

    fn effect(response: &Response<Body>) -> Option<Effect> {
        response.extensions().get().map(Report::effect)
    }

    fn body(response: Response<Body>) -> Body {
        response.into_body()
    }

    fn by_policy(_: &World, policy: &ServicePolicy, inner: Boxed<Self>) -> Boxed<Self> {
        boxed(
            policy
                .http_client()
                .layer(tower_ballast::http::plain(inner)),
        )
    }
}
