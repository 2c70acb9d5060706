//! The outbox's promises on SQLite. The same checks run on PostgreSQL with the server tests.

mod promises;
#[cfg(feature = "http")]
mod receivers;

use crate::scratch_path;

macro_rules! on_sqlite {
    ($($promise:ident),*) => {$(
        #[tokio::test(flavor = "multi_thread")]
        async fn $promise() {
            let (_folder, path) = scratch_path();
            promises::$promise(&path).await;
        }
    )*};
}

on_sqlite!(
    rows_messages_and_the_result_commit_together,
    several_relays_keep_each_partition_in_order,
    a_dead_message_holds_its_partition_until_dealt_with,
    a_denied_message_is_dead_at_once_but_a_failed_gate_is_asked_again,
    a_damaged_message_stops_only_its_own_partition,
    a_lost_relays_message_is_sent_again_with_its_key,
    a_withdrawal_stops_and_purges_the_subjects_messages,
    pruning_deletes_old_messages_and_their_partitions_move_on
);

#[tokio::test]
async fn a_transaction_that_sqlite_has_rolled_back_sends_nothing() {
    use tower_ballast_store::Database;
    use tower_ballast_store::outbox::{Message, Outbox};

    let (_folder, path) = scratch_path();
    let database = Database::open(&path).await.unwrap();
    let mut transaction = database.transaction().await.unwrap();
    let conflict = "CREATE TABLE t (id UNIQUE); INSERT OR ROLLBACK INTO t VALUES (1), (1)";
    let ignored = sqlx::raw_sql(conflict).execute(transaction.sqlite().unwrap());
    ignored.await.unwrap_err();
    transaction.send(Message::new("mail", "p", "lost row"));
    let error = transaction.commit().await.unwrap_err();
    assert!(error.to_string().contains("rolled back"), "{error}");

    promises::send(&database, [Message::new("mail", "next", "")]).await;
    let left = Outbox::new(&database).list(None, 10).await.unwrap();
    assert_eq!(
        Vec::from_iter(left.iter().map(|it| &it.partition)),
        ["next"]
    );
}

#[cfg(feature = "http")]
#[tokio::test]
async fn a_post_carries_one_key_and_the_lineage_through_retries() {
    use tower_ballast::{Context, Policies, http::Body};
    use tower_ballast_store::Database;
    use tower_ballast_store::outbox::{Message, Outbox, Relay};

    let (_folder, path) = scratch_path();
    let database = Database::open(&path).await.unwrap();
    let message =
        async { Message::new("mail", "a b", "{}").with_metadata("dataset", "crops,2026\r\n") };
    let message = Context::current()
        .with_run_id("nightly")
        .scope(message)
        .await;
    promises::send(&database, [message.clone()]).await;

    let (seen, mut requests) = tokio::sync::mpsc::unbounded_channel();
    // A retry, then a redirect and an earlier copy still in flight, which are no deliveries.
    let statuses = std::sync::Arc::new(std::sync::Mutex::new(vec![204, 409, 302, 500]));
    let client = tower::service_fn(move |request: http::Request<Body>| {
        seen.send(request.headers().clone()).unwrap();
        let status = statuses.lock().unwrap().pop().unwrap();
        std::future::ready(http::Response::builder().status(status).body(Body::empty()))
    });
    let policy = Policies::parse("mail", "retry.base_delay = '1ms'")
        .unwrap()
        .service("mail")
        .unwrap();
    let four_requests = async {
        for _ in 0..4 {
            let headers = requests.recv().await.unwrap();
            assert_eq!(headers["idempotency-key"], message.key());
            assert_eq!(
                headers["baggage"],
                "ballast.partition=a%20b,ballast.run_id=nightly,dataset=crops%2C2026%0D%0A"
            );
        }
    };
    let relay = Relay::new(&database, "mail").pause(std::time::Duration::ZERO);
    relay
        .post(&policy, client, "/mail".parse().unwrap(), four_requests)
        .await;
    assert!(
        Outbox::new(&database)
            .list(None, 10)
            .await
            .unwrap()
            .is_empty()
    );
}
