//! Group commit: writes that arrive while one commit is under way share the next.

use std::{
    collections::VecDeque,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use tokio::sync::oneshot;

use super::{conn::Conn, database::Database, limits::STATEMENT_LIMIT};
use crate::error::{Error, ErrorKind, Result};

const MAX_BATCH: usize = 256;
const MAX_WAITING: usize = 65_536;

/// A kind of write that can share a transaction with others of its kind.
pub(crate) trait Write: Sized + Send + Sync + 'static {
    type Output: Send + 'static;

    /// Applies `batch`, which is in order of arrival, and gives one output for each write, in that
    /// order. It may run again after a rollback. A statement costs far more than a row, so prefer
    /// one statement with `{rows}` to one for each write.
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

/// Commits writes in groups. Clones share one queue. A lone write waits for nobody, and no task
/// runs while the queue is empty.
pub(crate) struct GroupWriter<W: Write> {
    database: Database,
    queue: Arc<Mutex<Queue<W>>>,
}

type Reply<W> = oneshot::Sender<Result<<W as Write>::Output>>;

struct Queue<W: Write> {
    waiting: VecDeque<(Instant, (W, Reply<W>))>,
    draining: bool,
}

impl<W: Write> GroupWriter<W> {
    pub(crate) fn new(database: Database) -> Self {
        Self {
            database,
            queue: Arc::new(Mutex::new(Queue {
                waiting: VecDeque::new(),
                draining: false,
            })),
        }
    }

    /// Returns once `write` is durable. Dropping the future does not withdraw the write.
    pub(crate) async fn write(&self, write: W) -> Result<W::Output> {
        let (reply, answer) = oneshot::channel();
        let was_draining = {
            let mut queue = self.queue();
            if queue.waiting.len() >= MAX_WAITING {
                return Err(unavailable("too many writes are waiting"));
            }
            queue.waiting.push_back((Instant::now(), (write, reply)));
            std::mem::replace(&mut queue.draining, true)
        };
        if !was_draining {
            tokio::spawn(
                Drain {
                    writer: self.clone(),
                    finished: false,
                }
                .run(),
            );
        }
        answer
            .await
            .unwrap_or_else(|_| Err(unavailable("its writer was stopped")))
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
                Err(unavailable("a write waited too long for its turn")),
            );
        }
    }

    async fn commit_next(&self) {
        // The batch is taken last, so that it includes whatever arrived while waiting for the lock.
        let mut conn = match self.database.begin().await {
            Ok(conn) => conn,
            Err(error) => return Self::answer(self.take(usize::MAX).1, Err(error)),
        };
        let (batch, replies) = self.take(MAX_BATCH);
        match W::apply(&mut conn, &batch).await {
            Ok(outputs) => Self::answer(replies, conn.commit().await.map(|()| outputs)),
            // One write's fault must not fail the writes that happened to travel with it.
            Err(error)
                if batch.len() > 1
                    && matches!(error.kind(), ErrorKind::Statement | ErrorKind::Invalid) =>
            {
                drop(conn);
                for (write, reply) in batch.into_iter().zip(replies) {
                    Self::answer(vec![reply], self.commit_alone(write).await);
                }
            }
            Err(error) => Self::answer(replies, Err(error)),
        }
    }

    async fn commit_alone(&self, write: W) -> Result<Vec<W::Output>> {
        let mut conn = self.database.begin().await?;
        let outputs = W::apply(&mut conn, &[write]).await?;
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

/// The one task that empties a queue. If it is cut short, the waiting writes fail rather than hang.
struct Drain<W: Write> {
    writer: GroupWriter<W>,
    finished: bool,
}

impl<W: Write> Drain<W> {
    async fn run(mut self) {
        while !self.finished {
            self.writer.commit_next().await;
            self.writer.refuse_overdue();
            let mut queue = self.writer.queue();
            self.finished = queue.waiting.is_empty();
            queue.draining = !self.finished;
        }
    }
}

impl<W: Write> Drop for Drain<W> {
    fn drop(&mut self) {
        if !self.finished {
            let mut queue = self.writer.queue();
            queue.waiting.clear();
            queue.draining = false;
        }
    }
}

impl<W: Write> Clone for GroupWriter<W> {
    fn clone(&self) -> Self {
        Self {
            database: self.database.clone(),
            queue: self.queue.clone(),
        }
    }
}

impl<W: Write> fmt::Debug for GroupWriter<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GroupWriter").field(&self.database).finish()
    }
}

#[cfg(test)]
mod tests {
    use tokio::task::JoinSet;

    use super::*;
    use crate::db::sql;

    /// Inserts a number, and answers with the size of the batch that it was in.
    struct Insert(i64);

    impl Write for Insert {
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

        let writer = GroupWriter::new(database.clone());
        let writes = numbers
            .map(|n| (writer.clone(), n))
            .map(|(writer, n)| async move { writer.write(Insert(n)).await });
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
        let writer = GroupWriter::new(Database::open(path.to_str().unwrap()).await.unwrap());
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
