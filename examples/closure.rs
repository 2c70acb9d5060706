//! The whole stack around an async closure, and what it does when it cannot know what happened.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use tower_ballast::{BoxError, Failure, Policies, Repeat};

/// Stands for a database whose connection breaks on the first two calls.
async fn query(calls: &AtomicU32) -> io::Result<u32> {
    match calls.fetch_add(1, Ordering::Relaxed) {
        0 | 1 => Err(io::ErrorKind::ConnectionReset.into()),
        _ => Ok(42),
    }
}

/// Stands for a client whose methods take `&mut self`.
struct Cursor {
    rows_left: u32,
}

impl Cursor {
    async fn next(&mut self) -> io::Result<u32> {
        let row = self.rows_left.checked_sub(1);
        self.rows_left = row.ok_or(io::ErrorKind::NotFound)?;
        Ok(self.rows_left)
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let policies = Policies::parse("warehouse", "retry.base_delay = '50ms'")?;
    let warehouse = policies.service("warehouse")?;

    let calls = AtomicU32::new(0);
    let read = warehouse.call().operation("read").repeat(Repeat::Safe);
    let rows = read.run(|| query(&calls)).await?;
    println!("read {rows} rows in {calls:?} attempts");

    // Nothing says that this one is safe to repeat, and the reset may have come after the write.
    let calls = AtomicU32::new(0);
    match warehouse
        .call()
        .operation("append")
        .run(|| query(&calls))
        .await
    {
        Err(error) if error.is_outcome_unknown() => {
            println!("check before trying again: {error:#}")
        }
        other => println!("append: {other:?}"),
    }

    let mut cursor = Cursor { rows_left: 1 };
    for _ in 0..2 {
        let next = warehouse.call().classifier(|result| {
            let error = result.err()?.downcast_ref::<io::Error>()?;
            (error.kind() == io::ErrorKind::NotFound).then(|| Failure::rejected("NotFound"))
        });
        let row = next.run_with(&mut cursor, |mut cursor| async move { cursor.next().await });
        match row.await {
            Ok(row) => println!("row {row}"),
            Err(error) => println!("no row: {}", error.failure().code()),
        }
    }
    Ok(())
}
