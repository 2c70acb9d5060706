//! sqlx.

use std::ops::{Deref, DerefMut};

use sqlx::{Connection, Database, Pool, Transaction};
use tower_ballast::stack::Call;
use tower_ballast::{BoxError, Error, Failure};

use super::{Loan, Open, Progress, broken, rejected};

/// Runs `work` in an SQL transaction, through the stack. See the [module](super) for the rules.
///
/// A failure's code is `SQL_` and its SQLSTATE, such as `SQL_40P01`; or `SQLITE_` and the primary
/// result code.
pub async fn sql<DB: Database, T, E, F>(
    call: Call<T>,
    pool: &Pool<DB>,
    work: impl Fn(Open<Transaction<'static, DB>>) -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, E>>,
    E: From<sqlx::Error> + Into<BoxError> + 'static,
{
    let (call, progress) = Progress::track(call, classify::<DB>);
    call.run(|| attempt(pool, &work, &progress)).await
}

async fn attempt<DB: Database, T, E: From<sqlx::Error>, F: Future<Output = Result<T, E>>>(
    pool: &Pool<DB>,
    work: &impl Fn(Open<Transaction<'static, DB>>) -> F,
    progress: &Progress,
) -> Result<T, E> {
    let prepare = async {
        // It rolls back when dropped.
        let loan = Loan::new(pool.begin().await?);
        let value = work(loan.lend().await).await?;
        let mut transaction = loan.take_back().map_err(sqlx::Error::from)?;
        // The work may have ignored an error that doomed the transaction. PostgreSQL would then answer
        // the commit by rolling back, with no error. It does refuse a savepoint.
        Connection::begin(&mut *transaction).await?.commit().await?;
        Ok::<_, E>((transaction, value))
    };
    let (transaction, value) = progress
        .before_commit(prepare)
        .await
        .map_err(sqlx::Error::from)??;
    progress.start_commit();
    transaction.commit().await?;
    Ok(value)
}

impl<DB: Database> Deref for Open<Transaction<'static, DB>> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        &self.0
    }
}

impl<DB: Database> DerefMut for Open<Transaction<'static, DB>> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        &mut self.0
    }
}

fn classify<DB: Database>(error: &Error) -> Option<Failure> {
    use sqlx::Error::*;

    Some(match error.downcast_ref::<sqlx::Error>()? {
        Database(error) => {
            let code = error.code().unwrap_or_default();
            Failure::from_code(match code.parse::<u32>() {
                Ok(extended) if DB::NAME == "SQLite" => format!("SQLITE_{}", extended & 0xff),
                _ => format!("SQL_{code}"),
            })
        }
        Io(error) => broken(error),
        // The pool keeps trying a server that is down, and at last reports only this.
        PoolTimedOut => Failure::from_code("ConnectError"),
        PoolClosed => rejected("PoolClosed"),
        RowNotFound
        | ColumnNotFound(_)
        | ColumnIndexOutOfBounds { .. }
        | ColumnDecode { .. }
        | TypeNotFound { .. }
        | Encode(_)
        | Decode(_)
        | InvalidArgument(_) => rejected("InvalidValue"),
        _ => Failure::permanent("DriverError"),
    })
}
