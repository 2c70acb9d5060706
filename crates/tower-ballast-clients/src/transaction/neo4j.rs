//! neo4rs.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use neo4rs::{Graph, Txn};
use tokio::runtime::Handle;
use tower_ballast::stack::Call;
use tower_ballast::{BoxError, Error, Failure};

use super::{Loan, Open, Progress, broken, rejected};

/// How long a rollback may hold on to its pooled connection.
const ROLLBACK_PATIENCE: Duration = Duration::from_secs(10);

/// Runs `work` in a Neo4j transaction, through the stack. See the [module](super) for the rules.
///
/// Use the transaction for every query: `Graph::run` and `Graph::execute` retry by themselves for
/// a minute. Failure codes are Neo4j's own, such as `Neo.TransientError.Transaction.DeadlockDetected`.
pub async fn neo4j<T, E, F>(
    call: Call<T>,
    graph: &Graph,
    work: impl Fn(Open<Txn>) -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, E>>,
    E: From<neo4rs::Error> + Into<BoxError> + 'static,
{
    let (call, progress) = Progress::track(call, classify);
    call.run(|| attempt(graph, &work, &progress)).await
}

async fn attempt<T, E: From<neo4rs::Error>, F: Future<Output = Result<T, E>>>(
    graph: &Graph,
    work: &impl Fn(Open<Txn>) -> F,
    progress: &Progress,
) -> Result<T, E> {
    let mut open = RollBackOnDrop(None);
    let prepare = async {
        let loan = open.0.insert(Loan::new(graph.start_txn().await?));
        work(loan.lend().await).await
    };
    let value = progress
        .before_commit(prepare)
        .await
        .map_err(neo4rs::Error::from)??;
    if let Some(loan) = open.0.take() {
        let txn = loan.take_back().map_err(neo4rs::Error::from)?;
        progress.start_commit();
        txn.commit().await?;
    }
    Ok(value)
}

impl Deref for Open<Txn> {
    type Target = Txn;

    fn deref(&self) -> &Txn {
        &self.0
    }
}

impl DerefMut for Open<Txn> {
    fn deref_mut(&mut self) -> &mut Txn {
        &mut self.0
    }
}

/// neo4rs leaves a dropped transaction open, locks and all, until its connection is next used.
struct RollBackOnDrop(Option<Loan<Txn>>);

impl Drop for RollBackOnDrop {
    fn drop(&mut self) {
        if let (Some(Ok(txn)), Ok(runtime)) =
            (self.0.take().map(Loan::take_back), Handle::try_current())
        {
            runtime.spawn(async { tokio::time::timeout(ROLLBACK_PATIENCE, txn.rollback()).await });
        }
    }
}

fn classify(error: &Error) -> Option<Failure> {
    use neo4rs::Error::*;

    Some(match error.downcast_ref::<neo4rs::Error>()? {
        Neo4j(error) => Failure::from_code(error.code().to_owned()),
        IOError { detail } => broken(detail),
        ConnectionTimedOut => Failure::from_code("ReadTimeoutError"),
        ConnectionError | ServerUnavailableError(_) | RoutingTableRefreshFailed(_) => {
            Failure::from_code("ConnectionResetError")
        }
        AuthenticationError(_) => rejected("Neo.ClientError.Security.Unauthorized"),
        DeserializationError(_)
        | ConversionError
        | NoMoreRows
        | NotSingleResult
        | StringTooLong
        | MapTooBig
        | BytesTooBig
        | ListTooLong => rejected("InvalidValue"),
        _ => Failure::permanent("DriverError"),
    })
}
