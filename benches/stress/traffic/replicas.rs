//! Three replicas, of which one goes bad two seconds into the run.

use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until};
use tower::balance::p2c::Balance;
use tower::buffer::Buffer;
use tower::discover::ServiceList;
use tower::load::{CompleteOnResponse, PeakEwmaDiscover};
use tower::{ServiceExt, service_fn};

use super::clients::ours;
use super::rig::{Client, Kind, Server, answer_after, boxed, millis, offer, plain, unavailable};
use crate::table::Table;

const CALLS: u32 = 1_500;
const WORK_MILLIS: u64 = 20;

#[derive(Clone, Copy)]
enum Subject {
    Ours,
    Haproxy,
    P2c { attempts: u32 },
}

const ALL: [(&str, Subject); 4] = [
    ("tower-ballast", Subject::Ours),
    ("HAProxy", Subject::Haproxy),
    ("tower's p2c", Subject::P2c { attempts: 1 }),
    ("p2c, with retries", Subject::P2c { attempts: 5 }),
];

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Dead,
    Failing,
    Slow,
}

pub(super) async fn print() {
    let table = Table::start("Of 1,500 calls", &ALL);
    for (label, fault) in [
        ("One is dead", Fault::Dead),
        ("One answers 503 at once", Fault::Failing),
        ("One is ten times slower", Fault::Slow),
    ] {
        table.row(label, |subject| trial(subject, fault)).await;
    }
}

async fn trial(subject: Subject, fault: Fault) -> String {
    let strikes = Instant::now() + Duration::from_secs(2);
    let replica = |fault: Option<Fault>| {
        Server::start(0, move || async move {
            match fault.filter(|_| Instant::now() >= strikes) {
                Some(Fault::Failing) => unavailable(),
                Some(Fault::Slow) => answer_after(millis(10 * WORK_MILLIS)).await,
                _ => answer_after(millis(WORK_MILLIS)).await,
            }
        })
    };
    let servers = [
        replica(Some(fault)).await,
        replica(None).await,
        replica(None).await,
    ];
    let urls = servers.each_ref().map(Server::url);
    let (client, _haproxy) = match subject {
        Subject::Ours => (
            ours(urls[0].clone(), &format!("endpoints.urls = {urls:?}")),
            None,
        ),
        Subject::P2c { attempts } => (p2c(urls, attempts), None),
        Subject::Haproxy => match Haproxy::start(&servers).await {
            Some((haproxy, url)) => (plain(url), Some(haproxy)),
            None => return "no `haproxy` on the PATH".to_owned(),
        },
    };
    let [bad, _good, _also_good] = servers;
    let strike = async {
        sleep_until(strikes).await;
        (fault != Fault::Dead).then_some(bad)
    };
    let (times, _bad) = tokio::join!(offer(&client, CALLS, 100), strike);
    let mut times = Vec::from_iter(times.into_iter().flatten());
    times.sort();
    let p99 = times[times.len() * 99 / 100].as_millis();
    format!("{} lost, p99 {p99} ms", CALLS as usize - times.len())
}

/// By peak latency, as linkerd uses it. Each attempt goes through the balancer, with no sleep.
fn p2c(urls: [String; 3], attempts: u32) -> Client {
    let replicas = ServiceList::new::<Kind>(urls.map(plain));
    let (first_guess, decay) = (millis(WORK_MILLIS), Duration::from_secs(10));
    let loads =
        PeakEwmaDiscover::new::<Kind>(replicas, first_guess, decay, CompleteOnResponse::default());
    let balancer = boxed(Buffer::new(Balance::new(loads), 1_024));
    boxed(service_fn(move |kind: Kind| {
        let balancer = balancer.clone();
        async move {
            for _ in 1..attempts {
                let result = balancer.clone().oneshot(kind).await;
                if result.as_ref().is_ok_and(|head| head.status().is_success()) {
                    return result;
                }
            }
            balancer.oneshot(kind).await
        }
    }))
}

struct Haproxy {
    process: Child,
    _config: tempfile::NamedTempFile,
}

impl Haproxy {
    /// With the attempts and time limits of the `http-api` preset, health checks, and each retry on
    /// another server.
    async fn start(servers: &[Server]) -> Option<(Self, String)> {
        let free = std::net::TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr());
        let address = free.expect("a free port");
        let servers = servers
            .iter()
            .map(|Server { port, .. }| format!("server s{port} 127.0.0.1:{port} check\n"));
        let text = format!(
            "global\n nbthread 1\n maxconn 1024
            listen proxy
            mode http
            bind {address}
            timeout connect 5s\n timeout server 5s\n timeout client 10m
            balance leastconn
            retries 4\n retry-on all-retryable-errors\n option redispatch 1
            option httpchk
            {}",
            String::from_iter(servers)
        );
        let mut config = tempfile::NamedTempFile::new().expect("a temporary file");
        config.write_all(text.as_bytes()).expect("room for it");
        let mut command = Command::new("haproxy");
        command.args(["-db", "-f"]).arg(config.path());
        let process = command.stderr(Stdio::null()).spawn().ok()?;
        let mut haproxy = Self {
            process,
            _config: config,
        };
        while TcpStream::connect(address).await.is_err() {
            assert!(
                matches!(haproxy.process.try_wait(), Ok(None)),
                "haproxy did not start"
            );
            sleep(millis(20)).await;
        }
        Some((haproxy, format!("http://{address}")))
    }
}

impl Drop for Haproxy {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
