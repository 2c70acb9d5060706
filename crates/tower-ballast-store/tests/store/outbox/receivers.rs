//! A message that may have reached one receiver goes to no other.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response};
use tower::{Layer, ServiceExt};
use tower_ballast::{Policies, http::Body};
use tower_ballast_store::Database;
use tower_ballast_store::outbox::{Message, Outbox, Relay};

use super::promises::send;
use crate::scratch_path;

const FALLBACK: &str = "[[fallback]]\nurls = ['http://b']";

/// Relays to `url` until the message is delivered or dead, and gives the hosts that were tried. The
/// receivers answer with `statuses` in turn.
async fn relay(database: &Database, policy: &str, url: &str, statuses: &[u16]) -> String {
    relay_with(Relay::new(database, "pay"), database, policy, url, statuses).await
}

async fn relay_with(
    relay: Relay,
    database: &Database,
    policy: &str,
    url: &str,
    statuses: &[u16],
) -> String {
    let (hosts, statuses) = (Arc::new(Mutex::new(String::new())), statuses.to_vec());
    let tried = hosts.clone();
    let client = tower::service_fn(move |request: Request<Body>| {
        let mut tried = tried.lock().unwrap();
        let status = statuses[tried.len()];
        tried.push_str(request.uri().host().unwrap());
        std::future::ready(Response::builder().status(status).body(Body::empty()))
    });
    let retries = "retry = { max_attempts = 2, base_delay = '1ms' }\nbreaker.enabled = false";
    let policies = Policies::parse("pay", &format!("{retries}\n{policy}")).unwrap();
    let (brief, outbox) = (Duration::from_millis(5), Outbox::new(database));
    // In a task, because a relay's `stop` cannot use the database.
    let settled = tokio::spawn(async move {
        while outbox
            .list(None, 1)
            .await
            .unwrap()
            .iter()
            .any(|it| !it.dead)
        {
            tokio::time::sleep(brief).await;
        }
    });
    let relay = relay.max_failures(1).poll_interval(brief);
    let (service, stop) = (policies.service("pay").unwrap(), async {
        settled.await.unwrap()
    });
    relay
        .post(&service, client, url.parse().unwrap(), stop)
        .await;
    hosts.lock().unwrap().clone()
}

async fn with_one_message(path: &str) -> (Database, Outbox, i64) {
    let database = Database::open(path).await.unwrap();
    send(&database, [Message::new("pay", "ann", "5")]).await;
    let outbox = Outbox::new(&database);
    let id = outbox.list(None, 1).await.unwrap()[0].id;
    (database, outbox, id)
}

#[tokio::test]
async fn a_message_stays_with_its_receiver_through_retries_and_later_deliveries() {
    let (_folder, path) = scratch_path();
    let (database, outbox, id) = with_one_message(&path).await;
    // The first receiver turns it away, and the fallback may have taken it.
    assert_eq!(
        relay(&database, FALLBACK, "http://a", &[429, 500, 500]).await[..2],
        *"ab"
    );
    for (policy, tried) in [
        (FALLBACK, "bb"),
        ("", ""),
        ("[endpoints]\nurls = ['http://c']", ""),
    ] {
        assert!(outbox.resend(id).await.unwrap());
        assert_eq!(
            relay(&database, policy, "http://a", &[429, 429]).await,
            tried
        );
    }
    let dead = outbox.list_dead(None, 1).await.unwrap().remove(0);
    let (node, why) = (dead.sent_to.unwrap(), dead.last_error.unwrap());
    assert!(
        node.starts_with('b') && why.contains(&format!("at {node}")),
        "{why}"
    );

    assert!(outbox.resend_anywhere(id).await.unwrap());
    assert_eq!(relay(&database, "", "http://a", &[200]).await, "a");
}

#[tokio::test]
async fn a_message_that_was_only_turned_away_may_go_anywhere() {
    let (_folder, path) = scratch_path();
    let (database, outbox, id) = with_one_message(&path).await;
    assert_eq!(relay(&database, "", "http://a", &[429, 429]).await, "aa");
    assert!(outbox.resend(id).await.unwrap());
    assert_eq!(relay(&database, "", "http://c", &[200]).await, "c");
}

#[tokio::test]
async fn a_copy_goes_to_a_fallback_only_if_the_receivers_share_their_keys() {
    for (are_shared, tried) in [(false, "aa"), (true, "ab")] {
        let (_folder, path) = scratch_path();
        let (database, ..) = with_one_message(&path).await;
        let relay = Relay::new(&database, "pay").shared_keys(are_shared);
        assert_eq!(
            relay_with(relay, &database, FALLBACK, "http://a", &[500, 200]).await,
            tried
        );
    }
}

#[tokio::test]
async fn what_a_closure_sends_stays_with_each_services_receiver_in_later_deliveries() {
    let (_folder, path) = scratch_path();
    let (database, ..) = with_one_message(&path).await;
    let (tried, mut hosts) = tokio::sync::mpsc::unbounded_channel();
    // `a` turns the first payment away, and its fallback may have taken it.
    let is_busy = Arc::new(Mutex::new(true));
    let client = tower::service_fn(move |request: Request<Body>| {
        let host = request.uri().host().unwrap().to_owned();
        let status = match &*host {
            "a" if std::mem::take(&mut *is_busy.lock().unwrap()) => 429,
            "b" => 500,
            _ => 200,
        };
        tried.send(host).unwrap();
        std::future::ready(Response::builder().status(status).body(Body::empty()))
    });
    let service = |name, toml| Policies::parse(name, toml).unwrap().service(name).unwrap();
    let log = service("log", "endpoints.urls = ['http://c']")
        .http_client()
        .layer(client.clone());
    let pay = service("pay", FALLBACK).http_client().layer(client);
    let deliver = move |_| {
        let (log, pay) = (log.clone(), pay.clone());
        let post = || Request::post("http://a").body(Body::empty()).unwrap();
        async move {
            log.oneshot(post()).await?;
            pay.oneshot(post()).await?;
            Err::<(), tower_ballast::BoxError>("not delivered".into())
        }
    };
    let (brief, mut seen) = (Duration::from_millis(5), String::new());
    let stop = async {
        while seen.len() < 5 {
            seen += &hosts.recv().await.unwrap();
        }
    };
    let relay = Relay::new(&database, "pay")
        .pause(brief)
        .poll_interval(brief);
    relay.run(&service("relay", ""), deliver, stop).await;
    assert_eq!(seen, "cabcb");
}
