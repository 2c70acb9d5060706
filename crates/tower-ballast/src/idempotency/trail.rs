use async_trait::async_trait;

use crate::outcome::BoxError;

/// A durable note of where one piece of work was sent.
///
/// A key prevents a second effect only at the node that has seen it. So work that may have happened
/// is repeated at that node or nowhere, even after a crash or a reload. A claim keeps its trail in its
/// record, and the outbox in its message. Over HTTP, give one as an `Arc<dyn Trail>` among the
/// request's extensions.
#[async_trait]
pub trait Trail: Send + Sync + 'static {
    /// The node at which an earlier call may have applied the work. This call may go only there.
    fn sent_to(&self) -> Option<String>;

    /// Notes that an attempt is about to go to `node`, and returns once that is durable. After an
    /// error the attempt is not sent.
    async fn sending_to(&self, node: &str) -> Result<(), BoxError>;
}
