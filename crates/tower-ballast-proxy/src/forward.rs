//! One request, from the caller through the stack and back.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Waker};

use http::header::CONNECTION;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use hyper::body::{Body as _, Incoming};
use hyper::upgrade::OnUpgrade;
use tower::Service;
use tower_ballast::http::ShortOfMemory;
use tower_ballast::http::{Body, Replayed, Replica, grpc_reply_type};
use tower_ballast::{Context, Effect, Error, Report};

use super::access_log::AccessLog;
use super::caller::InFlight;
use super::delivery::{Delivery, Exchange};
use super::headers::{self, ATTEMPTS, EFFECT, IDEMPOTENCY_KEY, SHOULD_RETRY};
use super::listener::Handler;
use super::refusal::Refusal;
use super::routes::{Client, Front, Route, Routes};
use super::{Limits, declaration, lock, tunnel};

/// Serves one listener's routes.
pub(crate) struct Forwarder {
    shared: Arc<Shared>,
    /// This connection's clone of the stack that it last used. One for each request would cost more
    /// than the call. Locked only to start a call.
    client: Mutex<Option<(usize, Client)>>,
}

struct Shared {
    routes: Routes,
    listener: SocketAddr,
    limits: Arc<Limits>,
    access_log: Option<AccessLog>,
}

impl Clone for Forwarder {
    fn clone(&self) -> Self {
        Forwarder {
            shared: self.shared.clone(),
            client: Mutex::default(),
        }
    }
}

impl Handler for Forwarder {
    type Body = Delivery;

    async fn handle(
        &self,
        mut request: Request<Incoming>,
        in_flight: InFlight,
    ) -> Response<Delivery> {
        let Shared {
            limits, access_log, ..
        } = &*self.shared;
        let caller = in_flight.caller();
        let grpc_type = grpc_reply_type(request.headers());
        let is_http2 = request.version() == Version::HTTP_2;
        let must_close = caller.is_excess && !is_http2;
        let mut exchange = Exchange {
            entry: access_log.as_ref().map(|log| log.begin(&request, caller)),
            slot: (!caller.is_excess)
                .then(|| limits.requests.take())
                .flatten()
                .map(Arc::new),
            stall_timeout: limits.stall_timeout,
            in_flight,
        };
        let mut upgrade = None;
        let answer = match self.prepare(&mut request, &mut exchange, &mut upgrade) {
            Ok((route, front, context)) => {
                // Pinned here, so that the scope moves a pointer and not the whole future.
                let call = pin!(async { self.send(route, request).await });
                let result = context.scope(call).await;
                if let Some(entry) = &mut exchange.entry {
                    entry.returned(&result);
                }
                let mut answer = relay(result, route, upgrade.is_some());
                if let Ok(response) = &mut answer {
                    route.map_response(response.headers_mut(), &front);
                }
                answer
            }
            Err(refusal) => {
                if let Some(entry) = &mut exchange.entry {
                    entry.unsent();
                }
                Err(refusal)
            }
        };
        let mut response = answer.unwrap_or_else(|refusal| refusal.into_response(grpc_type));
        if must_close {
            response
                .headers_mut()
                .insert(CONNECTION, HeaderValue::from_static("close"));
        }
        if let Some(entry) = &mut exchange.entry {
            entry.answered(&response);
        }
        match upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
            Some(offer) => {
                tunnel::open(offer, hyper::upgrade::on(&mut response), exchange);
                response.map(|_| Delivery::default())
            }
            None => {
                let has_grpc_status = is_http2 && headers::is_grpc(response.headers());
                response.map(|body| Delivery::new(body, exchange, has_grpc_status))
            }
        }
    }
}

impl Forwarder {
    pub(crate) fn new(
        routes: Routes,
        listener: SocketAddr,
        limits: Arc<Limits>,
        access_log: Option<AccessLog>,
    ) -> Self {
        Forwarder {
            shared: Arc::new(Shared {
                routes,
                listener,
                limits,
                access_log,
            }),
            client: Mutex::default(),
        }
    }

    /// Points the request at its upstream, and takes the call's context out of its headers.
    fn prepare(
        &self,
        request: &mut Request<Incoming>,
        exchange: &mut Exchange,
        upgrade: &mut Option<tunnel::Offer>,
    ) -> Result<(&Route, Front, Context), Refusal> {
        let Some(slot) = &exchange.slot else {
            self.shared.limits.count_refusal();
            let (code, title) = if exchange.in_flight.caller().is_excess {
                (
                    "ProxyConnectionLimit",
                    "The proxy is at its limit of connections",
                )
            } else {
                ("ProxyRequestLimit", "The proxy is at its limit of requests")
            };
            if let Ok((route, _)) = self.shared.routes.find(request, self.shared.listener) {
                route.policy.note_shed(code);
            }
            return Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, title));
        };
        let unsupported = |title| Err(Refusal::new(StatusCode::NOT_IMPLEMENTED, title));
        if request.method() == Method::CONNECT {
            return unsupported("CONNECT is not supported");
        }
        if headers::has_unknown_coding(request.headers()) {
            return unsupported("The transfer coding is not supported");
        }
        let (route, uri) = self.shared.routes.find(request, self.shared.listener)?;
        let front = route.front(request);
        *request.uri_mut() = uri;
        *request.version_mut() = Version::HTTP_11;
        let has_body = !request.body().is_end_stream();
        let mut context = declaration::take(request).map_err(Refusal::bad_request)?;
        if let Some(entry) = &mut exchange.entry {
            context = entry.routed(&route.service, request.uri(), context);
        }
        // A keyed call goes on after its caller has hung up, and is in flight until it ends.
        if request.headers().contains_key(IDEMPOTENCY_KEY) {
            request.extensions_mut().insert(slot.clone());
            // Another proxy on the same store may have another address for this service.
            request.extensions_mut().insert(Replica);
        }

        let asked = request.extensions_mut().remove::<OnUpgrade>();
        let headers = request.headers_mut();
        let asked = asked.and_then(|caller| Some((caller, headers::upgrade(headers)?)));
        headers::prepare_request(headers, has_body);
        if let Some((caller, protocols)) = asked {
            headers::set_upgrade(headers, protocols);
            let consent_ended = Box::pin(route.policy.consent_ended(request, &context));
            *upgrade = Some(tunnel::Offer {
                caller,
                consent_ended,
            });
        }
        route.address(request, &front)?;
        Ok((route, front, context))
    }

    fn send(
        &self,
        route: &Route,
        request: Request<Incoming>,
    ) -> <Client as Service<Request<Incoming>>>::Future {
        let mut last = lock(&self.client);
        last.take_if(|(id, _)| *id != route.id);
        let (_, client) = last.get_or_insert_with(|| (route.id, lock(&route.client).clone()));
        let mut cx = task::Context::from_waker(Waker::noop());
        let readiness = Service::<Request<Incoming>>::poll_ready(client, &mut cx);
        debug_assert!(
            matches!(readiness, task::Poll::Ready(Ok(()))),
            "the transport is always ready"
        );
        client.call(request)
    }
}

/// The caller's response, with the account of the call in its headers.
fn relay(
    result: Result<Response<Body>, Error>,
    route: &Route,
    may_upgrade: bool,
) -> Result<Response<Body>, Refusal> {
    let mut response = match result {
        Ok(response) => response,
        // Once sending has begun, only the caller's own body makes a request invalid.
        Err(error)
            if error.failure().code() == "InvalidRequest" && error.effect() == Effect::Unknown =>
        {
            tracing::debug!("{error:#}");
            return Err(
                Refusal::bad_request("The request is malformed or incomplete")
                    .after(error.attempts()),
            );
        }
        Err(error)
            if error.downcast_ref::<ShortOfMemory>().is_some()
                && error.effect() == Effect::NotApplied =>
        {
            let title = "The proxy's memory for request bodies is full";
            return Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, title));
        }
        Err(error) => {
            // Timeouts and refusals explain themselves. The cause of any other is only known here.
            match std::error::Error::source(&error).is_some()
                && route.may_log(error.failure().code())
            {
                true => tracing::warn!("{error:#}"),
                false => tracing::debug!("{error:#}"),
            }
            error.to_response()
        }
    };
    let report = response.extensions_mut().remove::<Report>();
    let sent = response.extensions().get::<Replayed>().is_none();
    let attempts = report.as_ref().map_or(sent.into(), Report::attempts);
    let unusable = |title| Refusal::new(StatusCode::BAD_GATEWAY, title).after(attempts);
    if headers::has_unknown_coding(response.headers()) {
        return Err(unusable("The upstream used an unsupported transfer coding"));
    }
    let switched = (response.status() == StatusCode::SWITCHING_PROTOCOLS).then(|| {
        let protocols = headers::upgrade(response.headers()).filter(|_| may_upgrade);
        protocols
            .ok_or_else(|| unusable("The upstream switched to a protocol that was not offered"))
    });

    *response.version_mut() = Version::HTTP_11;
    let failed = response.status().is_client_error() || response.status().is_server_error();
    let headers = response.headers_mut();
    headers::strip_hop_by_hop(headers);
    if let Some(protocols) = switched.transpose()? {
        headers::set_upgrade(headers, protocols);
    }
    headers.insert(
        ATTEMPTS,
        match attempts {
            1 => HeaderValue::from_static("1"),
            other => other.into(),
        },
    );
    if let Some(report) = report.filter(|report| failed || report.stop().is_some()) {
        headers.insert(EFFECT, HeaderValue::from_static(report.effect().as_str()));
        if report.failure().is_exhausted() {
            headers.insert(SHOULD_RETRY, HeaderValue::from_static("false"));
        }
    } else if failed && !sent {
        // Only work that may have been applied has a stored result.
        headers.insert(EFFECT, HeaderValue::from_static(Effect::Unknown.as_str()));
    }
    Ok(response)
}
