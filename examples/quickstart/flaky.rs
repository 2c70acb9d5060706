//! An axum server that fails on demand.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::{Router, extract::State, http::StatusCode, routing::get};
use tower_ballast::{BoxError, Policies};

#[derive(Clone, Copy)]
pub(crate) enum Health {
    Up,
    Flaky,
    Down,
}

/// The server's health, and the requests that it has had since that was set.
type Shared = Arc<Mutex<(Health, usize)>>;

pub(crate) struct FlakyServer {
    address: SocketAddr,
    state: Shared,
}

impl FlakyServer {
    pub(crate) async fn start(policies: &Policies) -> Result<Self, BoxError> {
        let state = Arc::new(Mutex::new((Health::Up, 0)));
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

    pub(crate) fn set(&self, health: Health) {
        *self.state.lock().unwrap() = (health, 0);
    }

    pub(crate) fn requests(&self) -> usize {
        self.state.lock().unwrap().1
    }
}

async fn forecast(State(state): State<Shared>) -> Result<&'static str, StatusCode> {
    let (health, requests) = &mut *state.lock().unwrap();
    *requests += 1;
    match health {
        Health::Down => Err(StatusCode::SERVICE_UNAVAILABLE),
        Health::Flaky if requests.is_multiple_of(4) => Err(StatusCode::SERVICE_UNAVAILABLE),
        Health::Flaky | Health::Up => Ok("sunny"),
    }
}
