//! One payment: charge the card, then commit the row, the receipt and the answer together.

use axum::extract::State;
use axum::http::{Request, StatusCode, Uri, header::CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use serde::{Deserialize, Serialize};
use tower::ServiceExt;
use tower_ballast::http::{Body, HttpClient};
use tower_ballast::idempotency::{Claim, Ending};
use tower_ballast::{BoxError, Effect, Report};
use tower_ballast_store::{Database, outbox::Message};

#[derive(Clone)]
pub(crate) struct Payments {
    pub(crate) database: Database,
    pub(crate) bank: HttpClient<Client<HttpConnector, Body>>,
    pub(crate) bank_url: Uri,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Payment {
    customer: String,
    cents: u32,
}

pub(crate) async fn pay(
    State(payments): State<Payments>,
    Json(payment): Json<Payment>,
) -> Response {
    let Some(claim) = Claim::current() else {
        return (
            StatusCode::BAD_REQUEST,
            "a payment needs an Idempotency-Key",
        )
            .into_response();
    };
    if !(1..=64).contains(&payment.customer.len()) || payment.customer.contains(char::is_control) {
        // Nothing has happened, so the caller may correct the request and keep the key.
        return (
            StatusCode::BAD_REQUEST,
            Extension(Effect::NotApplied),
            "bad customer",
        )
            .into_response();
    }
    payments
        .charge(&claim, &payment)
        .await
        .unwrap_or_else(|error| {
            // The card may have been charged. `ballast keys list` shows the key until someone resolves it.
            eprintln!("a payment's outcome is unknown: {error}");
            (
                StatusCode::BAD_GATEWAY,
                Extension(Effect::Unknown),
                "the outcome is unknown",
            )
                .into_response()
        })
}

impl Payments {
    async fn charge(self, claim: &Claim, payment: &Payment) -> Result<Response, BoxError> {
        // The same on every run, so it is also what to look for at the bank when reconciling.
        let id = claim.key.derive("charge");
        let document =
            serde_json::json!({ "id": id, "customer": payment.customer, "cents": payment.cents })
                .to_string();

        let request = Request::post(self.bank_url)
            .header("idempotency-key", &id)
            .header(CONTENT_TYPE, "application/json");
        let nothing_charged = |report: Option<&Report>| {
            report.is_some_and(|report| report.effect() == Effect::NotApplied)
        };
        let try_later = (
            StatusCode::SERVICE_UNAVAILABLE,
            Extension(Effect::NotApplied),
            "the bank is unavailable",
        );
        match self
            .bank
            .oneshot(request.body(Body::from(document.clone()))?)
            .await
        {
            Ok(reply) if reply.status().is_success() => {}
            Ok(reply) if reply.status() == StatusCode::PAYMENT_REQUIRED => {
                return Ok((reply.status(), "the card was declined").into_response());
            }
            Ok(reply) if nothing_charged(reply.extensions().get()) => {
                return Ok(try_later.into_response());
            }
            Err(error) if nothing_charged(Some(error.report())) => {
                return Ok(try_later.into_response());
            }
            Ok(reply) => return Err(format!("the bank answered {}", reply.status()).into()),
            Err(error) => return Err(error.into()),
        }

        const INSERT: &str = "INSERT INTO payments (id, customer, cents) VALUES ($1, $2, $3)";
        let (customer, cents) = (&payment.customer, i64::from(payment.cents));
        let mut transaction = self.database.transaction().await?;
        // A real service has one kind of database, and so one of these two branches.
        if let Ok(sqlite) = transaction.sqlite() {
            sqlx::query(INSERT)
                .bind(&id)
                .bind(customer)
                .bind(cents)
                .execute(sqlite)
                .await?;
        } else {
            sqlx::query(INSERT)
                .bind(&id)
                .bind(customer)
                .bind(cents)
                .execute(transaction.postgres()?)
                .await?;
        }
        transaction.send(
            Message::new("receipts", customer, document.clone())
                .with_metadata("merchant", claim.key.scope()),
        );
        let response = Response::builder()
            .status(StatusCode::CREATED)
            .header(CONTENT_TYPE, "application/json")
            .body(document)?;
        transaction
            .commit_with(claim, Ending::response(&response))
            .await?;
        Ok(response.into_response())
    }
}

pub(crate) async fn create_table(database: &Database) -> Result<(), BoxError> {
    const CREATE: &str =
        "CREATE TABLE IF NOT EXISTS payments (id TEXT PRIMARY KEY, customer TEXT, cents BIGINT)";
    let mut transaction = database.transaction().await?;
    if let Ok(sqlite) = transaction.sqlite() {
        sqlx::query(CREATE).execute(sqlite).await?;
    } else {
        sqlx::query(CREATE).execute(transaction.postgres()?).await?;
    }
    Ok(transaction.commit().await?)
}
