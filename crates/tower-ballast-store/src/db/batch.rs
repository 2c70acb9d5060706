//! Batching: the writes, or the look-ups, that arrive while one transaction is under way share the next.
//!
//! A batch begins after all of its members have arrived, so a look-up sees every change that came before it.

use std::{
    collections::VecDeque,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{conn::Conn, database::Database, limits::STATEMENT_LIMIT};
use crate::error::{Error, ErrorKind, Result};

const MAX_BATCH: usize = 256;
const MAX_WAITING: usize = 65_536;
const LONGEST_GATHERING: Duration = Duration::from_millis(1);

/// A kind of work that can share a transaction with others of its kind.
pub(crate) trait Batched: Sized + Send + Sync + 'static {
    type Output: Send + 'static;
    const ONLY_READS: bool = false;

    /// Applies `batch`, which is in order of arrival, and gives one output for each member, in that
    /// order. It may run again after a rollback. A statement costs far more than a row, so prefer
    /// one statement with `{rows}` to one for each member.
    fn apply(
        conn: &mut Conn,
        batch: &[Self],
    ) -> impl Future<Output = Result<Vec<Self::Output>>> + Send;
}

fn unavailable(why: &str) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format_args!("the database is unavailable: {why}"),
    )
}

/// Runs work in batches. Clones share one queue. Work that comes alone waits for nobody, and no task
/// runs while the queue is empty.
pub(crate) struct Batcher<W: Batched> {
    database: Database,
    queue: Arc<Mutex<Queue<W>>>,
}

type Reply<W> = oneshot::Sender<Result<<W as Batched>::Output>>;

struct Queue<W: Batched> {
    waiting: VecDeque<(Instant, (W, Reply<W>))>,
    draining: bool,
}

impl<W: Batched> Batcher<W> {
    pub(crate) fn new(database: Database) -> Self {
        Self {
            database,
            queue: Arc::new(Mutex::new(Queue {
                waiting: VecDeque::new(),
                draining: false,
            })),
        }
    }

    /// Returns once `work` is done and durable. Dropping the future does not withdraw it.
    pub(crate) async fn run(&self, work: W) -> Result<W::Output> {
        let (reply, answer) = oneshot::channel();
        let was_draining = {
            let mut queue = self.queue();
            if queue.waiting.len() >= MAX_WAITING {
                return Err(unavailable("too many calls are waiting for it"));
            }
            queue.waiting.push_back((Instant::now(), (work, reply)));
            std::mem::replace(&mut queue.draining, true)
        };
        if !was_draining {
            tokio::spawn(
                Drain {
                    batcher: self.clone(),
                    finished: false,
                }
                .run(),
            );
        }
        answer
            .await
            .unwrap_or_else(|_| Err(unavailable("its task was stopped")))
    }

    fn queue(&self) -> MutexGuard<'_, Queue<W>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self, most: usize) -> (Vec<W>, Vec<Reply<W>>) {
        let mut queue = self.queue();
        let count = queue.waiting.len().min(most);
        queue
            .waiting
            .drain(..count)
            .map(|(_, waiting)| waiting)
            .unzip()
    }

    /// When every batch waits out a lock, the end of a long queue would otherwise wait for hours.
    fn refuse_overdue(&self) {
        let is_overdue = |(since, _): &(Instant, _)| since.elapsed() > STATEMENT_LIMIT;
        let overdue = self.queue().waiting.partition_point(is_overdue);
        if overdue > 0 {
            Self::answer(
                self.take(overdue).1,
                Err(unavailable("a call waited too long for its turn")),
            );
        }
    }

    /// Lets the other tasks run for as long as they add to the queue, since a transaction costs far
    /// more than a member.
    async fn gather(&self) {
        let (started, mut seen) = (Instant::now(), 0);
        loop {
            let waiting = self.queue().waiting.len();
            if waiting == seen || waiting >= MAX_BATCH || started.elapsed() >= LONGEST_GATHERING {
                return;
            }
            seen = waiting;
            tokio::task::yield_now().await;
        }
    }

    async fn begin(&self) -> Result<Conn> {
        match W::ONLY_READS {
            true => self.database.read().await,
            false => self.database.begin().await,
        }
    }

    async fn commit_next(&self) {
        // The batch is taken last, so that it includes whatever arrived while waiting for the lock.
        let mut conn = match self.begin().await {
            Ok(conn) => conn,
            Err(error) => return Self::answer(self.take(usize::MAX).1, Err(error)),
        };
        let (batch, replies) = self.take(MAX_BATCH);
        match W::apply(&mut conn, &batch).await {
            Ok(outputs) => Self::answer(replies, conn.commit().await.map(|()| outputs)),
            // One member's fault must not fail those that happened to travel with it.
            Err(error)
                if batch.len() > 1
                    && matches!(error.kind(), ErrorKind::Statement | ErrorKind::Invalid) =>
            {
                drop(conn);
                for (work, reply) in batch.into_iter().zip(replies) {
                    Self::answer(vec![reply], self.commit_alone(work).await);
                }
            }
            Err(error) => Self::answer(replies, Err(error)),
        }
    }

    async fn commit_alone(&self, work: W) -> Result<Vec<W::Output>> {
        let mut conn = self.begin().await?;
        let outputs = W::apply(&mut conn, &[work]).await?;
        conn.commit().await.map(|()| outputs)
    }

    fn answer(replies: Vec<Reply<W>>, outputs: Result<Vec<W::Output>>) {
        match outputs {
            Ok(outputs) => replies
                .into_iter()
                .zip(outputs)
                .for_each(|(reply, output)| drop(reply.send(Ok(output)))),
            Err(error) => replies
                .into_iter()
                .for_each(|reply| drop(reply.send(Err(error.clone())))),
        }
    }
}

/// The one task that empties a queue. If it is cut short, the waiting calls fail rather than hang.
struct Drain<W: Batched> {
    batcher: Batcher<W>,
    finished: bool,
}

impl<W: Batched> Drain<W> {
    async fn run(mut self) {
        while !self.finished {
            self.batcher.gather().await;
            self.batcher.commit_next().await;
            self.batcher.refuse_overdue();
            let mut queue = self.batcher.queue();
            self.finished = queue.waiting.is_empty();
            queue.draining = !self.finished;
        }
    }
}

impl<W: Batched> Drop for Drain<W> {
    fn drop(&mut self) {
        if !self.finished {
            let mut queue = self.batcher.queue();
            queue.waiting.clear();
            queue.draining = false;
        }
    }
}

impl<W: Batched> Clone for Batcher<W> {
    fn clone(&self) -> Self {
        Self {
            database: self.database.clone(),
            queue: self.queue.clone(),
        }
    }
}

impl<W: Batched> fmt::Debug for Batcher<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Batcher").field(&self.database).finish()
    }
}

#[cfg(test)]
mod tests {
    use tokio::task::JoinSet;

    use super::*;
    use crate::db::sql;

    /// Inserts a number, and answers with the size of the batch that it was in.
    struct Insert(i64);

    impl Batched for Insert {
        type Output = usize;

        async fn apply(conn: &mut Conn, batch: &[Self]) -> Result<Vec<usize>> {
            let insert = sql("INSERT INTO numbers (n, square) VALUES {rows}");
            batch
                .iter()
                .fold(insert, |insert, Self(n)| {
                    insert.row([(*n).into(), (n * n).into()])
                })
                .execute(conn)
                .await?;
            Ok(vec![batch.len(); batch.len()])
        }
    }

    async fn insert_at_once(numbers: impl Iterator<Item = i64>) -> (Vec<Result<usize>>, i64) {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::open(folder.path().join("state.db").to_str().unwrap())
            .await
            .unwrap();
        let mut conn = database.begin().await.unwrap();
        conn.script("CREATE TABLE numbers (n BIGINT CHECK (n >= 0), square BIGINT)")
            .await
            .unwrap();
        conn.commit().await.unwrap();

        let writer = Batcher::new(database.clone());
        let writes = numbers
            .map(|n| (writer.clone(), n))
            .map(|(writer, n)| async move { writer.run(Insert(n)).await });
        let results = writes.collect::<JoinSet<_>>().join_all().await;
        let count = sql("SELECT count(*) AS n FROM numbers WHERE square = n * n");
        (
            results,
            count
                .one(&mut database.read().await.unwrap())
                .await
                .unwrap()
                .get("n")
                .unwrap(),
        )
    }

    #[tokio::test]
    async fn concurrent_writes_share_a_commit() {
        let (results, stored) = insert_at_once(0..64).await;
        assert_eq!(stored, 64);
        assert!(results.iter().all(|batch| *batch.as_ref().unwrap() == 64));
    }

    #[tokio::test]
    async fn only_writes_that_have_waited_too_long_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.db");
        let writer = Batcher::new(Database::open(path.to_str().unwrap()).await.unwrap());
        let [mut old, mut new] =
            [Instant::now() - 2 * STATEMENT_LIMIT, Instant::now()].map(|since| {
                let (reply, answer) = oneshot::channel();
                writer
                    .queue()
                    .waiting
                    .push_back((since, (Insert(1), reply)));
                answer
            });
        writer.refuse_overdue();
        assert_eq!(
            old.try_recv().unwrap().unwrap_err().kind(),
            ErrorKind::Unavailable
        );
        assert_eq!(
            new.try_recv().unwrap_err(),
            oneshot::error::TryRecvError::Empty
        );
    }

    #[tokio::test]
    async fn a_bad_write_fails_alone() {
        let (results, stored) = insert_at_once(-1..9).await;
        assert_eq!(stored, 9);
        assert_eq!(results.iter().filter(|result| result.is_err()).count(), 1);
    }
}
