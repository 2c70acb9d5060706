//! Two transfers in opposite directions. If they deadlock, the loser is run again.
//!
//! `cargo run --example sql`, with `DATABASE_URL` naming a PostgreSQL database.

use sqlx::{PgPool, query};
use tower_ballast::{BoxError, Error, Policies, ServicePolicy};
use tower_ballast_clients::transaction;

async fn transfer(
    policy: &ServicePolicy,
    pool: &PgPool,
    from: i32,
    to: i32,
    amount: i32,
) -> Result<(), Error> {
    transaction::sql(
        policy.call().operation("transfer"),
        pool,
        |mut db| async move {
            let add = "UPDATE ballast_accounts SET balance = balance + $1 WHERE id = $2";
            query(add)
                .bind(-amount)
                .bind(from)
                .execute(&mut *db)
                .await?;
            query(add).bind(amount).bind(to).execute(&mut *db).await?;
            Ok::<_, sqlx::Error>(())
        },
    )
    .await
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let pool =
        PgPool::connect(&std::env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL")?).await?;
    let accounts = "CREATE TABLE IF NOT EXISTS ballast_accounts AS SELECT id, 100 AS balance FROM generate_series(1, 2) id";
    query(accounts).execute(&pool).await?;

    let policy = Policies::parse("bank", "retry.base_delay = '50ms'")?.service("bank")?;
    tokio::try_join!(
        transfer(&policy, &pool, 1, 2, 30),
        transfer(&policy, &pool, 2, 1, 10)
    )?;
    println!("both transfers are committed");
    Ok(())
}
