//! Each check takes the location of an empty database.

use std::{
    collections::HashMap,
    future::{pending, ready},
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::mpsc, task::JoinSet, time::sleep};
use tower_ballast::{
    Context, Policies, ServicePolicy,
    idempotency::{Claim, Claimed, Ending, Fingerprint, Key, Store},
};
use tower_ballast_store::{
    ConsentStore, Database, ErrorKind, KeyStore, LedgerStore,
    outbox::{Message, Outbox, Relay, Transaction},
};

const BRIEF: Duration = Duration::from_millis(10);

fn policy() -> ServicePolicy {
    let text = "retry.enabled = false\nbreaker.enabled = false\ntimeout.enabled = false";
    Policies::parse("mail", text)
        .unwrap()
        .service("mail")
        .unwrap()
}

fn relay(database: &Database) -> Relay {
    Relay::new(database, "mail")
        .poll_interval(BRIEF)
        .pause(Duration::ZERO)
}

pub(crate) async fn send(database: &Database, messages: impl IntoIterator<Item = Message>) {
    let mut transaction = database.transaction().await.unwrap();
    messages
        .into_iter()
        .for_each(|message| transaction.send(message));
    transaction.commit().await.unwrap();
}

/// Waits until so many messages are undelivered, and so many of those are dead.
async fn until_left(database: &Database, all: usize, dead: usize) {
    for _ in 0..12_000 {
        let left = Outbox::new(database).list(None, 1000).await.unwrap();
        if (left.len(), left.iter().filter(|entry| entry.dead).count()) == (all, dead) {
            return;
        }
        sleep(BRIEF).await;
    }
    panic!("the outbox never came to hold {all} messages, {dead} of them dead");
}

/// Runs a statement of the user's own, and gives the number of rows that it changed.
async fn execute(transaction: &mut Transaction, statement: &'static str) -> u64 {
    match transaction.sqlite() {
        Ok(sqlite) => sqlx::query(statement)
            .execute(sqlite)
            .await
            .unwrap()
            .rows_affected(),
        Err(_) => sqlx::query(statement)
            .execute(transaction.postgres().unwrap())
            .await
            .unwrap()
            .rows_affected(),
    }
}

pub(crate) async fn rows_messages_and_the_result_commit_together(location: &str) {
    let database = Database::open(location).await.unwrap();
    let store = KeyStore::new(&database);
    let mut setup = database.transaction().await.unwrap();
    execute(&mut setup, "CREATE TABLE orders (id BIGINT)").await;
    setup.commit().await.unwrap();
    let order = async |payload: Vec<u8>| {
        let mut transaction = database.transaction().await.unwrap();
        execute(&mut transaction, "INSERT INTO orders VALUES (1)").await;
        transaction.send(Message::new("mail", "p", payload));
        transaction
    };
    let claim = |lease| {
        let mut claim = Claim::new(Key::new("orders", "", "k"), Fingerprint::of([""]));
        (claim.lease, claim.rerun) = (lease, true);
        claim
    };

    let (lost, mut heir) = (claim(Duration::ZERO), claim(Duration::from_secs(600)));
    heir.replaces = Some(lost.token);
    for claim in [&lost, &heir] {
        assert!(matches!(store.claim(claim).await.unwrap(), Claimed::Yours));
    }
    drop(order(vec![]).await);
    let fenced = order(vec![])
        .await
        .commit_with(&lost, Ending::json(&"lost"))
        .await;
    let too_long = order(vec![0; 17 << 20])
        .await
        .commit_with(&heir, Ending::json(&"too long"))
        .await;
    order(vec![])
        .await
        .commit_with(&heir, Ending::json(&"first"))
        .await
        .unwrap();
    let twice = order(vec![])
        .await
        .commit_with(&heir, Ending::json(&"second"))
        .await;
    for refused in [fenced, too_long, twice] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Invalid);
    }

    let Claimed::Taken(_, result) = store.claim(&claim(BRIEF)).await.unwrap() else {
        panic!("the key is free")
    };
    assert_eq!(result.as_deref(), Ending::json(&"first").result());
    assert_eq!(
        Outbox::new(&database).list(None, 10).await.unwrap().len(),
        1
    );
    assert_eq!(
        execute(
            &mut database.transaction().await.unwrap(),
            "DELETE FROM orders"
        )
        .await,
        1
    );
}

pub(crate) async fn several_relays_keep_each_partition_in_order(location: &str) {
    let attempts = Arc::new(Mutex::new(0));
    let received = Arc::new(Mutex::new(HashMap::<String, Vec<u8>>::new()));
    let mut relays = JoinSet::new();
    for _ in 0..3 {
        let database = Database::open(location).await.unwrap();
        let (attempts, received) = (attempts.clone(), received.clone());
        let deliver = move |message: Arc<Message>| {
            let mut attempts = attempts.lock().unwrap();
            *attempts += 1;
            if *attempts % 5 == 0 {
                return ready(Err(io::Error::from(io::ErrorKind::ConnectionReset)));
            }
            received
                .lock()
                .unwrap()
                .entry(message.partition().into())
                .or_default()
                .extend(message.payload());
            ready(Ok(()))
        };
        let relay = relay(&database)
            .concurrency(2)
            .lease(Duration::from_secs(600));
        relays.spawn(async move { relay.run(&policy(), deliver, pending()).await });
    }

    let database = Database::open(location).await.unwrap();
    for number in 0..25 {
        send(
            &database,
            ["a", "b", "c", "d"].map(|partition| Message::new("mail", partition, [number])),
        )
        .await;
    }
    send(&database, [Message::new("another topic", "a", [0])]).await;
    until_left(&database, 1, 0).await;
    let received = received.lock().unwrap();
    assert_eq!(received.len(), 4);
    assert!(
        received
            .values()
            .all(|numbers| numbers.iter().copied().eq(0..25)),
        "{received:?}"
    );
}

pub(crate) async fn a_dead_message_holds_its_partition_until_dealt_with(location: &str) {
    let database = Database::open(location).await.unwrap();
    let outbox = Outbox::new(&database);
    let messages = [("a", "x"), ("a", "1"), ("b", "y"), ("b", "2"), ("c", "3")];
    send(
        &database,
        messages.map(|(partition, payload)| Message::new("mail", partition, payload)),
    )
    .await;
    let received = Arc::new(Mutex::new(String::new()));
    let deliver_all_but = |bad: &'static str| {
        let received = received.clone();
        move |message: Arc<Message>| {
            let payload = str::from_utf8(message.payload()).unwrap();
            assert!(
                !(bad.contains(payload) && payload == "y"),
                "a delivery may also panic"
            );
            let good = (!bad.contains(payload)).then(|| received.lock().unwrap().push_str(payload));
            ready(good.ok_or("no"))
        }
    };
    let relay = relay(&database).max_failures(3);
    relay
        .run(
            &policy(),
            deliver_all_but("xy"),
            until_left(&database, 4, 2),
        )
        .await;
    assert_eq!(*received.lock().unwrap(), "3");

    let dead = outbox.list_dead(Some("mail"), 10).await.unwrap();
    assert!(
        dead.iter()
            .all(|entry| entry.failures == 3 && entry.last_error.is_some()),
        "{dead:?}"
    );
    assert!(
        !outbox.resend(dead[0].id + 1).await.unwrap()
            && !outbox.discard(dead[0].id + 1).await.unwrap()
    );
    assert!(outbox.resend(dead[0].id).await.unwrap());
    relay
        .run(&policy(), deliver_all_but(""), until_left(&database, 2, 1))
        .await;
    assert!(outbox.discard(dead[1].id).await.unwrap());
    relay
        .run(&policy(), deliver_all_but(""), until_left(&database, 0, 0))
        .await;
    assert_eq!(*received.lock().unwrap(), "3x12");
}

pub(crate) async fn a_lost_relays_message_is_sent_again_with_its_key(location: &str) {
    let database = Database::open(location).await.unwrap();
    let message = Message::new("mail", "a", "hello").with_metadata("dataset", "crops");
    send(&database, [message.clone()]).await;
    let (sender, mut received) = mpsc::unbounded_channel();

    let (relay, first) = (relay(&database).lease(BRIEF * 20), sender.clone());
    let hang = move |message| {
        first.send(message).unwrap();
        pending::<io::Result<()>>()
    };
    let policy = policy();
    let first = tokio::select! {
        () = relay.run(&policy, hang, pending()) => unreachable!(),
        first = received.recv() => first,
    };
    relay
        .run(
            &policy,
            move |message| ready(sender.send(message)),
            until_left(&database, 0, 0),
        )
        .await;
    for copy in [first.unwrap(), received.recv().await.unwrap()] {
        assert_eq!(
            (copy.key(), copy.payload(), copy.metadata()),
            (message.key(), message.payload(), message.metadata())
        );
    }
}

pub(crate) async fn a_denied_message_is_dead_at_once_but_a_failed_gate_is_asked_again(
    location: &str,
) {
    let database = Database::open(location).await.unwrap();
    let text = "governance = { require = ['consent'], timeout = '1m' }\ntimeout.enabled = false";
    let governed = Policies::parse("mail", text)
        .unwrap()
        .with_consents(ConsentStore::new(&database))
        .with_ledger(LedgerStore::new(&database))
        .service("mail")
        .unwrap();
    let message = async { Message::new("mail", "a", "hello") };
    let message = Context::current().with_subject("ann").scope(message).await;
    send(&database, [message]).await;

    let (outbox, relay) = (Outbox::new(&database), relay(&database).max_failures(2));
    let (sender, mut received) = mpsc::unbounded_channel();
    let deliver = move |message: Arc<Message>| ready(sender.send(message));
    let revive = async |failures: i64, code: &str| {
        let dead = outbox.list_dead(None, 1).await.unwrap().remove(0);
        assert!(
            dead.failures == failures && dead.last_error.as_ref().unwrap().contains(code),
            "{dead:?}"
        );
        assert!(outbox.resend(dead.id).await.unwrap());
    };
    let alter = async |statement| {
        let mut transaction = database.transaction().await.unwrap();
        execute(&mut transaction, statement).await;
        transaction.commit().await.unwrap();
    };

    relay
        .run(&governed, deliver.clone(), until_left(&database, 1, 1))
        .await;
    revive(1, "NoConsent").await;

    let (inner, send) = (governed.clone(), deliver.clone());
    let through_its_own_stack = move |message: Arc<Message>| {
        let (call, send) = (inner.call(), send.clone());
        async move { call.run(move || send(message.clone())).await }
    };
    relay
        .run(
            &policy(),
            through_its_own_stack,
            until_left(&database, 1, 1),
        )
        .await;
    revive(1, "NoConsent").await;

    ConsentStore::new(&database)
        .grant("ann", None, None)
        .await
        .unwrap();
    alter("ALTER TABLE ballast_consent RENAME TO away").await;
    relay
        .run(&governed, deliver.clone(), until_left(&database, 1, 1))
        .await;
    revive(2, "GateFailed").await;
    assert!(received.is_empty());

    alter("ALTER TABLE away RENAME TO ballast_consent").await;
    relay
        .run(&governed, deliver, until_left(&database, 0, 0))
        .await;
    assert_eq!(received.try_recv().unwrap().payload(), b"hello");
}

pub(crate) async fn a_damaged_message_stops_only_its_own_partition(location: &str) {
    let database = Database::open(location).await.unwrap();
    send(
        &database,
        ["a", "a", "b"].map(|partition| Message::new("mail", partition, "")),
    )
    .await;
    let mut transaction = database.transaction().await.unwrap();
    execute(
        &mut transaction,
        "UPDATE ballast_outbox SET metadata = 'x' WHERE id = 1",
    )
    .await;
    transaction.commit().await.unwrap();

    let deliver = |_| ready(io::Result::Ok(()));
    relay(&database)
        .run(&policy(), deliver, until_left(&database, 2, 1))
        .await;
    let left = Outbox::new(&database).list(None, 10).await.unwrap();
    assert!(left.iter().all(|entry| entry.partition == "a"), "{left:?}");
    assert!(left[0].last_error.as_ref().unwrap().contains("damaged"));
}

pub(crate) async fn a_withdrawal_stops_and_purges_the_subjects_messages(location: &str) {
    let database = Database::open(location).await.unwrap();
    let of = |subject, payload: &'static str| {
        Context::current()
            .with_subject(subject)
            .scope(async move { Message::new("mail", "p", payload) })
    };
    let messages = [
        of("ann", "hangs").await.with_metadata("purpose", "ads"),
        of("ann", "offer").await.with_metadata("purpose", "ads"),
        of("bob", "bob's").await,
        of("ann", "refund").await,
        of("ann", "bill").await.with_metadata("purpose", "billing"),
    ];
    send(&database, messages).await;

    let (seen, mut inbox) = mpsc::unbounded_channel();
    let deliver = move |message: Arc<Message>| {
        let sent = seen.send(String::from_utf8_lossy(message.payload()).into_owned());
        async move {
            if message.payload() == b"hangs" {
                pending::<()>().await;
            }
            sent
        }
    };
    let consents = ConsentStore::new(&database);
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    // The relay returns only once the hanging delivery is stopped, which so long a lease never does.
    let (relay, policy) = (
        relay(&database).lease(Duration::from_secs(36_000)),
        policy(),
    );
    let relaying = relay.run(&policy, deliver, async { drop(stopped.await) });
    let withdrawing = async {
        assert_eq!(inbox.recv().await.unwrap(), "hangs");
        assert_eq!(
            consents
                .withdraw("ann", Some("ads"))
                .await
                .unwrap()
                .messages,
            2
        );
        let late = of("ann", "late offer")
            .await
            .with_metadata("purpose", "ads");
        send(&database, [late, of("ann", "last").await]).await;
        for payload in ["bob's", "refund", "bill", "last"] {
            assert_eq!(inbox.recv().await.unwrap(), payload);
        }
        drop(stop);
    };
    let both = async { tokio::join!(relaying, withdrawing) };
    tokio::time::timeout(Duration::from_secs(120), both)
        .await
        .unwrap();

    let forget = of("ann", "forget")
        .await
        .with_metadata("purpose", "erasure");
    let bill = of("ann", "bill").await.with_metadata("purpose", "billing");
    send(&database, [bill, of("ann", "plain").await, forget.clone()]).await;
    assert_eq!(consents.withdraw("ann", None).await.unwrap().messages, 2);
    let left = Outbox::new(&database).list(None, 10).await.unwrap();
    assert_eq!(
        Vec::from_iter(left.iter().map(|entry| &entry.key)),
        [forget.key()]
    );
}

pub(crate) async fn pruning_deletes_old_messages_and_their_partitions_move_on(location: &str) {
    let database = Database::open(location).await.unwrap();
    let (outbox, day) = (Outbox::new(&database), Duration::from_secs(86_400));
    let unread = (0..250).map(|_| Message::new("unread", "p", ""));
    let mail = ["p", "p", "young"].map(|partition| Message::new("mail", partition, ""));
    send(&database, unread.chain(mail)).await;
    let mut transaction = database.transaction().await.unwrap();
    for change in [
        "UPDATE ballast_outbox SET dead = 1, due_at = NULL WHERE topic = 'mail' AND due_at IS NOT NULL",
        "UPDATE ballast_outbox SET created_at = created_at - 172800000 WHERE part = 'p'",
    ] {
        execute(&mut transaction, change).await;
    }
    transaction.commit().await.unwrap();

    assert_eq!(outbox.prune_dead(None, day).await.unwrap(), 1);
    assert_eq!(
        outbox.prune_undelivered(Some("unread"), day).await.unwrap(),
        250
    );
    let (relay, policy) = (relay(&database), policy());
    let delivered = until_left(&database, 1, 1);
    relay
        .run(&policy, |_| ready(io::Result::Ok(())), delivered)
        .await;
}
