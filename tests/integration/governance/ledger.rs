use std::collections::BTreeSet;
use std::time::Duration;

use tokio::task::JoinSet;
use tower_ballast::governance::{Digest, Entry, Ledger};
use tower_ballast_store::ledger::{Fault, Record};
use tower_ballast_store::{ErrorKind, LedgerStore};

use crate::{Place, on_both};

on_both!(
    concurrent_writers_make_one_chain_and_lose_nothing,
    verify_names_the_first_damaged_entry,
    a_newer_format_is_refused_and_an_oversized_entry_fails_alone,
    a_pruned_ledger_verifies_and_still_shows_tampering,
    pruning_appending_and_verifying_may_overlap,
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

async fn a_pruned_ledger_verifies_and_still_shows_tampering(place: Place) {
    let ledger = LedgerStore::new(&place.open().await);
    let grow = async |count| {
        let appends = (0..count).map(|_| ledger.append(Entry::new("retry")));
        futures_util::future::try_join_all(appends).await.unwrap();
        ledger.verify(None).await.unwrap().unwrap()
    };
    let (early, last) = (grow(2).await, grow(1100).await);
    let prune = async |seconds| {
        ledger
            .prune(Duration::from_secs(seconds), Some(&last))
            .await
            .unwrap()
    };
    assert_eq!(prune(86_400).await, Ok(0));
    assert_eq!(prune(0).await, Ok(1102));
    let head = grow(2).await;
    assert_eq!(ledger.pruned().await.unwrap().as_ref(), Some(&last));
    assert_eq!(
        ledger.verify(Some(&last)).await.unwrap().as_ref(),
        Ok(&head)
    );
    let records = ledger.page(0).await.unwrap();
    let kept = Vec::from_iter(
        records
            .iter()
            .map(|record| (record.seq, &*record.entry.event)),
    );
    assert_eq!(
        kept,
        [(1103, "ledger-pruned"), (1104, "retry"), (1105, "retry")]
    );

    let other = format!("1102:{}", Digest::of("")).parse().unwrap();
    for (earlier, fault) in [(early, Fault::Pruned), (other, Fault::Rewritten)] {
        assert_eq!(
            ledger
                .verify(Some(&earlier))
                .await
                .unwrap()
                .unwrap_err()
                .fault,
            fault
        );
    }

    place
        .sql("CREATE TABLE original AS SELECT * FROM ballast_ledger")
        .await;
    let delete = |seq| format!("DELETE FROM ballast_ledger WHERE seq = {seq};");
    let moved_on = format!("1103:{}", records[0].hash);
    let move_marker = format!(
        "UPDATE ballast_ledger SET body = replace(body, '{last}', '{moved_on}') WHERE seq = 0"
    );
    for (tampering, seq) in [
        (delete(0), 1),
        (delete(1103), 1103),
        (delete(1103) + &move_marker, 1),
    ] {
        place.sql(&tampering).await;
        let damage = prune(0).await.unwrap_err();
        assert_eq!(
            ledger.page(1103).await.unwrap().len(),
            2,
            "damage is not pruned away"
        );
        let found = ledger.verify(Some(&head)).await.unwrap().unwrap_err();
        assert_eq!(
            (found.seq, found.fault),
            (seq, Fault::Removed),
            "{tampering}: {damage}"
        );
        place
            .sql("DELETE FROM ballast_ledger; INSERT INTO ballast_ledger SELECT * FROM original")
            .await;
    }

    assert_eq!(prune(0).await, Ok(3));
    assert_eq!(
        ledger.verify(Some(&head)).await.unwrap().unwrap().entries(),
        1106
    );
}

async fn pruning_appending_and_verifying_may_overlap(place: Place) {
    let mut workers = JoinSet::new();
    for _ in 0..3 {
        let ledger = LedgerStore::new(&place.open().await);
        workers.spawn(async move {
            let mut pruned = 0;
            for _ in 0..10 {
                ledger.append(Entry::new("retry")).await.unwrap();
                ledger.verify(None).await.unwrap().unwrap();
                pruned += ledger.prune(Duration::ZERO, None).await.unwrap().unwrap();
            }
            pruned
        });
    }
    let pruned: u64 = workers.join_all().await.iter().sum();
    let ledger = LedgerStore::new(&place.open().await);
    let entries = ledger.verify(None).await.unwrap().unwrap().entries() as u64;
    assert!(pruned >= 30);
    assert_eq!(pruned + ledger.page(0).await.unwrap().len() as u64, entries);
}
