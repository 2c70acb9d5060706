//! An axum server with a fault.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::{Router, extract::State, http::StatusCode, routing::get};
use tokio::time::Instant;
use tower_ballast::{BoxError, Policies};

#[derive(Clone, Copy)]
pub(crate) enum Fault {
    EveryFourth,
    DownForTwoSeconds,
    TwentyEachSecond,
}

struct Server {
    fault: Fault,
    started: Instant,
    /// For each request so far, the second in which it came.
    requests: Vec<u64>,
}

type Shared = Arc<Mutex<Server>>;

pub(crate) struct FlakyServer {
    address: SocketAddr,
    state: Shared,
}

impl FlakyServer {
    pub(crate) async fn start(policies: &Policies, fault: Fault) -> Result<Self, BoxError> {
        let state = Arc::new(Mutex::new(Server {
            fault,
            started: Instant::now(),
            requests: Vec::new(),
        }));
        let app = Router::new()
            .route("/forecast", get(forecast))
            .layer(policies.service("quickstart-server")?.http_server())
            .with_state(state.clone());

        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        tokio::spawn(async { axum::serve(listener, app).await });
        Ok(Self { address, state })
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}/forecast", self.address)
    }

    pub(crate) fn requests(&self) -> usize {
        self.state.lock().unwrap().requests.len()
    }
}

async fn forecast(State(state): State<Shared>) -> Result<&'static str, StatusCode> {
    let mut server = state.lock().unwrap();
    let second = server.started.elapsed().as_secs();
    server.requests.push(second);
    let this_second = server.requests.iter().filter(|at| **at == second).count();
    match server.fault {
        Fault::EveryFourth if server.requests.len().is_multiple_of(4) => {
            Err(StatusCode::SERVICE_UNAVAILABLE)
        }
        Fault::DownForTwoSeconds if second < 2 => Err(StatusCode::SERVICE_UNAVAILABLE),
        Fault::TwentyEachSecond if this_second > 20 => Err(StatusCode::TOO_MANY_REQUESTS),
        _ => Ok("sunny"),
    }
}
