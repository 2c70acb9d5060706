use std::collections::BTreeSet;

use tokio::task::JoinSet;
use tower_ballast::governance::{Digest, Entry, Ledger};
use tower_ballast_store::ledger::{Fault, Record};
use tower_ballast_store::{ErrorKind, LedgerStore};

use crate::{Place, on_both};

on_both!(
    concurrent_writers_make_one_chain_and_lose_nothing,
    verify_names_the_first_damaged_entry,
    a_newer_format_is_refused_and_an_oversized_entry_fails_alone,
);

async fn concurrent_writers_make_one_chain_and_lose_nothing(place: Place) {
    let mut appends = JoinSet::new();
    for writer in 0..3 {
        let ledger = LedgerStore::new(&place.open().await);
        for task in 0..100 {
            let ledger = ledger.clone();
            appends.spawn(async move {
                for n in 0..8 {
                    ledger
                        .append(Entry::new(format!("{writer}'\0{task} {n}")))
                        .await
                        .unwrap();
                }
            });
        }
    }
    appends.join_all().await;

    let ledger = LedgerStore::new(&place.open().await);
    assert_eq!(ledger.verify(None).await.unwrap().unwrap().entries(), 2400);
    let mut events = BTreeSet::new();
    for after in [0, 1000, 2000] {
        events.extend(
            ledger
                .page(after)
                .await
                .unwrap()
                .into_iter()
                .map(|record| record.entry.event),
        );
    }
    assert_eq!(events.len(), 2400);
}

/// SQL that stores a changed record with a hash that fits it.
fn forge(record: &Record, field: &str, value: serde_json::Value) -> String {
    let mut body = serde_json::to_value(record).unwrap();
    body[field] = value;
    body.as_object_mut().unwrap().remove("hash");
    let hash = Digest::of(body.to_string());
    format!(
        "UPDATE ballast_ledger SET body = '{body}', hash = '{hash}' WHERE seq = {}",
        record.seq
    )
}

async fn verify_names_the_first_damaged_entry(place: Place) {
    let ledger = LedgerStore::new(&place.open().await);
    for _ in 0..5 {
        ledger.append(Entry::new("denied")).await.unwrap();
    }
    let head = ledger.verify(None).await.unwrap().unwrap();
    let records = ledger.page(0).await.unwrap();
    place
        .sql("CREATE TABLE original AS SELECT * FROM ballast_ledger")
        .await;

    let set =
        |change: &str, seq: i64| format!("UPDATE ballast_ledger SET {change} WHERE seq = {seq};");
    let delete = |rows: &str| format!("DELETE FROM ballast_ledger WHERE {rows};");
    for (tampering, seq, fault) in [
        (
            set("body = replace(body, 'denied', 'retry')", 3),
            3,
            Fault::Changed,
        ),
        (set("body = 'junk'", 5), 5, Fault::Changed),
        (set("hash = 'junk'", 1), 1, Fault::Changed),
        (
            forge(&records[2], "event", "retry".into()),
            3,
            Fault::Changed,
        ),
        (
            forge(&records[4], "event", "retry".into()),
            5,
            Fault::Rewritten,
        ),
        (delete("seq = 1"), 1, Fault::Removed),
        (delete("seq IN (2, 4)"), 2, Fault::Removed),
        (
            delete("seq = 3") + &set("seq = 3", 4) + &set("seq = 4", 5),
            3,
            Fault::Removed,
        ),
        (
            set("seq = 9", 2) + &set("seq = 2", 4) + &set("seq = 4", 9),
            2,
            Fault::Reordered,
        ),
        (set("seq = 9", 3), 3, Fault::Reordered),
        (set("seq = 0", 5), 1, Fault::Reordered),
        (delete("seq > 3"), 4, Fault::Cut),
        (delete("seq > 0"), 1, Fault::Cut),
    ] {
        place.sql(&tampering).await;
        let damage = ledger.verify(Some(&head)).await.unwrap().unwrap_err();
        assert_eq!((damage.seq, damage.fault), (seq, fault), "{tampering}");
        let needs_head = matches!(fault, Fault::Cut | Fault::Rewritten);
        assert_eq!(
            ledger.verify(None).await.unwrap().is_ok(),
            needs_head,
            "{tampering}"
        );
        place
            .sql("DELETE FROM ballast_ledger; INSERT INTO ballast_ledger SELECT * FROM original")
            .await;
    }

    ledger.append(Entry::new("retry")).await.unwrap();
    assert_eq!(
        ledger.verify(Some(&head)).await.unwrap().unwrap().entries(),
        6
    );

    // New entries after a cut do not hide it.
    place.sql(&delete("seq > 4")).await;
    ledger.append(Entry::new("retry")).await.unwrap();
    assert_eq!(
        ledger.verify(Some(&head)).await.unwrap().unwrap_err().fault,
        Fault::Rewritten
    );
}

async fn a_newer_format_is_refused_and_an_oversized_entry_fails_alone(place: Place) {
    let ledger = LedgerStore::new(&place.open().await);
    let (large, small) = tokio::join!(
        ledger.append(Entry::new("x".repeat(70_000))),
        ledger.append(Entry::new("retry"))
    );
    assert!(large.unwrap_err().to_string().contains("64 KiB"));
    small.unwrap();

    place
        .sql(&forge(
            &ledger.page(0).await.unwrap()[0],
            "version",
            2.into(),
        ))
        .await;
    assert_eq!(
        ledger.verify(None).await.unwrap_err().kind(),
        ErrorKind::NewerFormat
    );
    assert_eq!(
        ledger.page(0).await.unwrap_err().kind(),
        ErrorKind::NewerFormat
    );
}
