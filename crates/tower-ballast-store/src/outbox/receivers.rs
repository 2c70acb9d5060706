//! Keeps what a relay's closure sends with the receivers that it first reached.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use tower_ballast::{BoxError, idempotency::Trail};

use super::queue::Lease;

/// The node that each service's writes may have reached. The message's row holds them as JSON.
pub(super) struct Receivers {
    lease: Arc<Lease>,
    nodes: Mutex<BTreeMap<String, String>>,
    /// What the row held in place of JSON: the one node that `Relay::post` had reached.
    posted_to: Option<String>,
    /// Keeps the row's writes in the order of the changes.
    writing: tokio::sync::Mutex<()>,
    calls: AtomicUsize,
}

impl Receivers {
    pub(super) fn of(lease: Arc<Lease>) -> Arc<Self> {
        let stored = lease.sent_to();
        let nodes = stored
            .as_deref()
            .and_then(|text| serde_json::from_str(text).ok());
        Arc::new(Self {
            lease,
            posted_to: stored.filter(|_| nodes.is_none()),
            nodes: Mutex::new(nodes.unwrap_or_default()),
            writing: tokio::sync::Mutex::default(),
            calls: AtomicUsize::new(0),
        })
    }

    /// The trail of one call to `service`.
    pub(super) fn trail(self: Arc<Self>, service: &str) -> Arc<dyn Trail> {
        self.calls.fetch_add(1, Relaxed);
        let reached = self.nodes().get(service).cloned();
        Arc::new(CallTrail {
            service: service.into(),
            pinned_to: reached.or_else(|| self.posted_to.clone()),
            has_noted: AtomicBool::new(false),
            receivers: self,
        })
    }

    /// After several calls, the failure of one does not show that nothing has arrived.
    pub(super) fn has_had_several_calls(&self) -> bool {
        self.calls.load(Relaxed) > 1
    }

    fn nodes(&self) -> MutexGuard<'_, BTreeMap<String, String>> {
        self.nodes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct CallTrail {
    receivers: Arc<Receivers>,
    service: String,
    pinned_to: Option<String>,
    has_noted: AtomicBool,
}

#[async_trait]
impl Trail for CallTrail {
    fn sent_to(&self) -> Option<String> {
        self.pinned_to.clone()
    }

    async fn sending_to(&self, node: &str) -> Result<(), BoxError> {
        let _writing = self.receivers.writing.lock().await;
        let stored = {
            let mut nodes = self.receivers.nodes();
            let noted = nodes.get(&self.service);
            if noted.is_some_and(|noted| noted != node) && !self.has_noted.load(Relaxed) {
                return Err("another call of this delivery has gone to another node".into());
            }
            // Only the call that chose the node may move on from it.
            self.has_noted.fetch_or(noted.is_none(), Relaxed);
            nodes.insert(self.service.clone(), node.into());
            serde_json::json!(*nodes).to_string()
        };
        self.receivers.lease.sending_to(&stored).await
    }
}
