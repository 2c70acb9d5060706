//! Keeps work that may have happened at one node away from every other, from one call to the next.

use std::sync::Arc;

use tokio::time::timeout_at;

use super::state::CallState;
use crate::idempotency::{Refusal, Trail};
use crate::outcome::{CallId, Error, ErrorKind};

impl CallState {
    /// Ties the call to the node that an earlier call may have reached, if there is one.
    #[cold]
    pub(super) fn follow_trail(&mut self, trail: Arc<dyn Trail>) {
        self.safety.keep_to_one_endpoint();
        if let Some(node) = trail.sent_to() {
            self.decider().assume_applied();
            if let Some(route) = &mut self.route {
                route.only_node = Some(node);
            }
        }
        self.trail = Some(trail);
    }

    /// Stores that the attempt in hand goes to `node`, or refuses it.
    pub(super) async fn note_destination(&mut self, node: String) -> Result<(), Error> {
        let (Some(trail), call) = (self.trail.clone(), self.link.call) else {
            return Ok(());
        };
        if let Some(earlier) = trail.sent_to().filter(|earlier| *earlier != node) {
            return Err(sent_elsewhere(call, &earlier));
        }
        let noted = match self.latest_start() {
            Some(deadline) => timeout_at(deadline, trail.sending_to(&node)).await,
            None => Ok(trail.sending_to(&node).await),
        };
        self.note_time_passed();
        let noted = noted.map_err(|_| Error::expired(call))?;
        noted.map_err(|cause| Refusal::StoreDown(cause).into_error(call))
    }
}

pub(super) fn sent_elsewhere(call: CallId, node: &str) -> Error {
    let message = format!("the work may have been applied at {node}, so it can go nowhere else");
    Error::refusal(ErrorKind::OutcomeUnknown, call, "SentElsewhere", message)
}
