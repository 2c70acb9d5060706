//! A payments API that never charges twice: idempotency keys, an outbox and graceful shutdown.
//!
//! ```sh
//! cargo run -p ballast-examples --example payments
//! curl -i 127.0.0.1:3000/payments -H 'x-merchant: m1' -H 'Idempotency-Key: order-17' \
//!     --json '{"customer": "ada", "cents": 950}'
//! ```
//!
//! Send it again, even after a restart, and the first answer comes back with no second charge.
//! `LISTEN`, `BALLAST_STORE`, `BANK_URL` and `MAIL_URL` change where things are; by default the bank
//! and the mail service are stand-ins that print what they are sent.

mod handler;

use std::time::Duration;

use axum::{Router, routing::post};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::{net::TcpListener, sync::oneshot};
use tower::Layer;
use tower_ballast::{BoxError, Policies};
use tower_ballast_store::{Database, KeyStore, LedgerStore, outbox::Relay};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let setting = |name, default: &str| std::env::var(name).unwrap_or_else(|_| default.into());
    let database = Database::open(&setting("BALLAST_STORE", ".ballast/state.db")).await?;
    handler::create_table(&database).await?;
    let policies = Policies::load(concat!(env!("CARGO_MANIFEST_DIR"), "/payments/config"))?
        .with_store(KeyStore::new(&database))
        .with_ledger(LedgerStore::new(&database));

    let stand_ins = start_stand_ins().await?;
    let client = Client::builder(TokioExecutor::new()).build_http();
    let state = handler::Payments {
        database: database.clone(),
        bank: policies
            .service("bank")?
            .http_client()
            .layer(client.clone()),
        bank_url: setting("BANK_URL", &format!("{stand_ins}/bank")).parse()?,
    };
    let app = Router::new()
        .route("/payments", post(handler::pay))
        .layer(policies.service("payments")?.http_server())
        .with_state(state);

    let (stop_relay, relay_stopped) = oneshot::channel::<()>();
    let (mail, mail_url) = (
        policies.service("mail")?,
        setting("MAIL_URL", &format!("{stand_ins}/mail")).parse()?,
    );
    let relay = Relay::new(&database, "receipts")
        .lease(Duration::from_secs(5))
        .poll_interval(Duration::from_millis(50));
    let relay = tokio::spawn(async move {
        relay
            .post(&mail, client, mail_url, async { drop(relay_stopped.await) })
            .await;
    });

    let stop = stop_signal()?;
    let listener = TcpListener::bind(setting("LISTEN", "127.0.0.1:3000")).await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app)
        .with_graceful_shutdown(stop)
        .await?;

    // The connections have ended, but a payment whose caller hung up may still be running.
    println!("draining");
    policies.shutdown().await;
    drop(stop_relay);
    relay.await?;
    database.close().await;
    Ok(())
}

/// Ready at Ctrl-C or SIGTERM.
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_shutdown()?;
    Ok(async move {
        tokio::select! {
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
    })
}

async fn start_stand_ins() -> std::io::Result<String> {
    let print = |who| post(move |body: String| async move { println!("{who}: {body}") });
    let app = Router::new()
        .route("/bank", print("the bank charges"))
        .route("/mail", print("a receipt goes out"));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(url)
}
