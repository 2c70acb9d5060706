//! Downloads of an object that changes, from a server that cuts bodies and bends the rules of ranges.

use std::fmt;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::Policies;
use tower_ballast::http::{Body, HttpClient};

use crate::promises::{Promise, Verdict};

const READERS: usize = 12;
const TOTAL: Duration = Duration::from_secs(20);
const MAX_ATTEMPTS: usize = 3;

pub(crate) const PROMISES: [Promise<Plan, Facts>; 4] = [
    (
        "a reader gets exactly one version's bytes, or an error",
        one_version,
    ),
    (
        "a download is finished where nothing stands in its way",
        finishes,
    ),
    ("no resume outlasts the total limit", ends_in_time),
    ("resumes that bring nothing come to an end", gives_up),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Server {
    Correct,
    /// As S3 does.
    IgnoresIfRange,
    IgnoresRange,
    /// The tag is weak, and the same for every version.
    WeakTag,
    /// Starts a range at the block before the byte that was asked for, and says so.
    RoundsRanges,
    /// The client below the stack has decompressed a whole response, and never a part.
    Decoded,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    seed: u64,
    server: Server,
    version_lasts: Option<Duration>,
    /// The share of bodies that are cut, end early or stall.
    cuts: f64,
    /// The share of requests that get a 503, and of cuts that come before the first byte.
    faults: f64,
    has_idle: bool,
    has_breaker: bool,
}

impl Plan {
    pub(crate) fn new(seed: u64) -> Self {
        use Server::*;
        let mut rng = SmallRng::seed_from_u64(seed);
        let odd = [IgnoresIfRange, IgnoresRange, WeakTag, RoundsRanges, Decoded];
        let odd = *odd.choose(&mut rng).unwrap();
        let lasts = Duration::from_millis(rng.random_range(50..3_000));
        Self {
            seed,
            server: if rng.random_bool(0.4) { Correct } else { odd },
            version_lasts: rng.random_bool(0.6).then_some(lasts),
            cuts: rng.random_range(0.3..0.9),
            faults: *[0.0, 0.2, 0.7].choose(&mut rng).unwrap(),
            has_idle: rng.random_bool(0.4),
            has_breaker: rng.random_bool(0.3),
        }
    }

    fn policy(&self) -> String {
        let idle = if self.has_idle { ", idle = '1s'" } else { "" };
        format!(
            "http.resume = true
             breaker.enabled = {}
             retry = {{ max_attempts = {MAX_ATTEMPTS}, base_delay = '100ms' }}
             timeout = {{ attempt = '2s', total = '{TOTAL:?}'{idle} }}",
            self.has_breaker
        )
    }
}

#[derive(Debug, Default, PartialEq)]
struct Download {
    /// What the first good head stood for.
    promised: Option<Bytes>,
    read: Vec<u8>,
    is_signed: bool,
    is_complete: bool,
    /// How much had been read at each request.
    requests: Vec<usize>,
    took: Duration,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Facts(Vec<Download>);

impl fmt::Display for Facts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.0.iter()).try_for_each(|download| writeln!(f, "{download:?}"))
    }
}

struct World {
    plan: Plan,
    started: Instant,
    rng: SmallRng,
    downloads: Vec<Download>,
}

/// Versions differ in every byte, and mostly not in length.
fn object(version: u64) -> Bytes {
    let length = 200 + version / 4 % 2 * 16;
    (0..length).map(|at| (at + version * 7) as u8).collect()
}

impl World {
    fn answer(&mut self, request: &Request<Body>) -> Response<Body> {
        let header = |name| Some(request.headers().get(name)?.to_str().unwrap());
        let download = &mut self.downloads[header("x-reader").unwrap().parse::<usize>().unwrap()];
        download.requests.push(download.read.len());
        let (plan, rng) = (&self.plan, &mut self.rng);
        if rng.random_bool(plan.faults / 2.0) {
            return Response::builder().status(503).body(Body::empty()).unwrap();
        }
        let age = self.started.elapsed();
        let version = (plan.version_lasts).map_or(0, |lasts| age.div_duration_f64(lasts) as u64);
        let etag = match plan.server {
            Server::WeakTag => "W/\"0\"".to_owned(),
            _ => format!("\"{version}\""),
        };
        let is_current = header("if-range").is_none_or(|asked| asked == etag);
        let range = header("range").filter(|_| match plan.server {
            Server::IgnoresRange => false,
            Server::IgnoresIfRange => true,
            _ => is_current,
        });
        let (mut head, mut bytes) = (Response::builder().header("etag", etag), object(version));
        if let Some((first, last)) = range.and_then(|range| range[6..].split_once('-')) {
            let block = match plan.server {
                Server::RoundsRanges => 4,
                _ => 1,
            };
            let last = last.parse::<usize>().unwrap().min(bytes.len() - 1);
            let first = first.parse::<usize>().unwrap().min(last) / block * block;
            let range = format!("bytes {first}-{last}/{}", bytes.len());
            head = head.status(206).header("content-range", range);
            bytes = bytes.slice(first..=last);
        }
        let is_decoded = plan.server == Server::Decoded && range.is_none();
        if is_decoded {
            bytes = bytes.iter().map(|byte| !byte).collect();
        } else {
            head = head.header("content-length", bytes.len());
        }
        download.promised.get_or_insert_with(|| bytes.clone());
        // Only a body that the stack watches has its length checked.
        let may_end_early = !is_decoded && plan.server != Server::WeakTag;
        head.body(body(plan, rng, bytes, may_end_early)).unwrap()
    }
}

fn body(plan: &Plan, rng: &mut SmallRng, mut bytes: Bytes, may_end_early: bool) -> Body {
    let mut ending = stream::empty().boxed();
    if rng.random_bool(plan.cuts) {
        let sent = rng.random_range(1..=bytes.len());
        let sent = if rng.random_bool(plan.faults) {
            0
        } else {
            sent
        };
        if sent < bytes.len() {
            bytes.truncate(sent);
            ending = match rng.random_range(0..4) {
                0 => stream::pending().boxed(),
                1 if may_end_early => ending,
                _ => stream::iter([Err(io::Error::from(io::ErrorKind::ConnectionReset))]).boxed(),
            };
        }
    }
    let pieces = bytes.chunks(rng.random_range(8..64));
    let pieces: Vec<_> = pieces.map(Bytes::copy_from_slice).collect();
    let gap = Duration::from_millis(rng.random_range(1..30));
    let frames = stream::iter(pieces).then(move |piece| async move {
        sleep(gap).await;
        Ok(Frame::data(piece))
    });
    Body::new(StreamBody::new(frames.chain(ending)))
}

type Backend = tower::util::BoxCloneService<Request<Body>, Response<Body>, io::Error>;

async fn read(client: HttpClient<Backend>, world: &Mutex<World>, reader: usize) {
    let (wait, range, is_signed): (u64, Option<Range<usize>>, bool) = {
        let rng = &mut world.lock().unwrap().rng;
        let range = rng.random_range(0..50)..rng.random_range(100..250);
        let range = rng.random_bool(0.4).then_some(range);
        (rng.random_range(0..5_000), range, rng.random_bool(0.3))
    };
    sleep(Duration::from_millis(wait)).await;
    let mut request = Request::get("http://node/object").header("x-reader", reader);
    if let Some(range) = range {
        request = request.header("range", format!("bytes={}-{}", range.start, range.end));
        if is_signed {
            request = request.header("authorization", "SignedHeaders=host;range");
            world.lock().unwrap().downloads[reader].is_signed = true;
        }
    }
    let started = Instant::now();
    let response = client.oneshot(request.body(Body::empty()).unwrap()).await;
    let mut is_complete = false;
    if let Some(mut response) = response.ok().filter(|head| head.status().is_success()) {
        is_complete = loop {
            match response.frame().await {
                None => break true,
                Some(Err(_)) => break false,
                Some(Ok(frame)) => {
                    let read = &mut world.lock().unwrap().downloads[reader].read;
                    read.extend(frame.into_data().unwrap());
                }
            }
        };
    }
    let download = &mut world.lock().unwrap().downloads[reader];
    (download.is_complete, download.took) = (is_complete, started.elapsed());
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
pub(crate) async fn run(plan: &Plan) -> Facts {
    let world = Arc::new(Mutex::new(World {
        plan: plan.clone(),
        started: Instant::now(),
        rng: SmallRng::seed_from_u64(!plan.seed),
        downloads: (0..READERS).map(|_| Download::default()).collect(),
    }));
    let served = world.clone();
    let backend = Backend::new(service_fn(move |request| {
        std::future::ready(Ok(served.lock().unwrap().answer(&request)))
    }));
    let policies = Policies::parse("files", &plan.policy()).unwrap();
    let service = policies.with_seed(plan.seed).service("files").unwrap();
    let client = service.http_client().layer(backend);
    let readers = (0..READERS).map(|reader| read(client.clone(), &world, reader));
    futures_util::future::join_all(readers).await;
    let downloads = std::mem::take(&mut world.lock().unwrap().downloads);
    Facts(downloads)
}

fn one_version(_: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    for download in &facts.0 {
        let promised = download.promised.as_deref().unwrap_or_default();
        let holds = match download.is_complete {
            true => download.read == promised,
            false => promised.starts_with(&download.read),
        };
        case!(cases, holds, "{download:?}");
    }
    Ok(cases)
}

fn finishes(plan: &Plan, facts: &Facts) -> Verdict {
    let is_clear = matches!(plan.server, Server::Correct | Server::IgnoresIfRange)
        && (plan.version_lasts, plan.faults, plan.has_breaker) == (None, 0.0, false);
    let mut cases = 0;
    for download in facts.0.iter().filter(|_| is_clear) {
        // A signed range starts again, and may be cut before it brings anything new.
        if !download.is_signed && download.took < TOTAL {
            case!(cases, download.is_complete, "{download:?}");
        }
    }
    Ok(cases)
}

fn ends_in_time(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    for download in facts.0.iter().filter(|_| !plan.has_idle) {
        case!(cases, download.took <= TOTAL, "{download:?}");
    }
    Ok(cases)
}

/// The last resume may start with one attempt left, and is then retried like any call.
fn gives_up(_: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    for download in &facts.0 {
        for fruitless in download.requests.chunk_by(|a, b| a == b) {
            case!(cases, fruitless.len() < 2 * MAX_ATTEMPTS, "{download:?}");
        }
    }
    Ok(cases)
}
