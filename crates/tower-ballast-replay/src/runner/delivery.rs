//! Sending lineage from the outbox to `OPENLINEAGE_URL`. A server that is down never fails a run.

use std::time::Duration;

use http::{HeaderValue, Request, Uri, header::AUTHORIZATION};
use tokio::time::{Instant, sleep};
use tower::ServiceExt;
use tower_ballast::{ServicePolicy, http::Body, policy::Config};
use tower_ballast_store::outbox::{Message, Relay};

use super::Runner;
use crate::{
    error::{Error, Result},
    remote::{authorization, policy},
};

const TOPIC: &str = "openlineage";
/// How long a command waits at its end for the next event to go.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(50);

pub(super) struct Endpoint {
    url: Uri,
    authorization: Option<HeaderValue>,
    policy: ServicePolicy,
}

/// A run's events are one partition, so they arrive in order.
pub(super) fn message(run_id: &str, event: &str) -> Message {
    Message::new(TOPIC, run_id, event)
}

impl Runner {
    /// Configured by the variables that OpenLineage's own clients read.
    pub(super) fn lineage_endpoint(&self) -> Result<Option<Endpoint>> {
        let disabled = self
            .setting("OPENLINEAGE_DISABLED")
            .is_some_and(|value| value.trim().eq_ignore_ascii_case("true"));
        let Some(base) = self.setting("OPENLINEAGE_URL").filter(|_| !disabled) else {
            return Ok(None);
        };
        let path = self
            .setting("OPENLINEAGE_ENDPOINT")
            .unwrap_or("api/v1/lineage");
        let url = format!(
            "{}/{}",
            base.trim().trim_end_matches('/'),
            path.trim_start_matches('/')
        )
        .parse()
        .ok();
        let url = url.filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")));
        let config = Config::new()
            .retry(|retry| retry.max_attempts(2))
            .timeout(|timeout| timeout.total(Duration::from_secs(20)));
        Ok(Some(Endpoint {
            url: url.ok_or_else(|| Error::usage("OPENLINEAGE_URL is not an http(s) address"))?,
            authorization: self
                .setting("OPENLINEAGE_API_KEY")
                .map(|key| authorization(format!("Bearer {key}")))
                .transpose()?,
            policy: policy(TOPIC, config, &self.env)?,
        }))
    }

    pub(crate) async fn undelivered(&self, run_id: &str) -> Result<i64> {
        Ok(self.runs.backlog(TOPIC, run_id).await?.0)
    }

    /// Relays until this run's events have gone or one has failed. Earlier runs' go along with them.
    pub(super) async fn deliver_lineage(&self, run_id: &str) {
        let Ok(Some(Endpoint {
            url,
            authorization,
            policy,
        })) = self.lineage_endpoint()
        else {
            return;
        };
        let Ok((mut waiting @ 1.., failures)) = self.runs.backlog(TOPIC, run_id).await else {
            return;
        };
        let stop = async {
            let mut deadline = Instant::now() + PATIENCE;
            while let Ok((left @ 1.., failed)) = self.runs.backlog(TOPIC, run_id).await {
                if left < std::mem::replace(&mut waiting, left) {
                    deadline = Instant::now() + PATIENCE;
                }
                if failed > failures || Instant::now() > deadline {
                    tracing::warn!(
                        run.id = run_id,
                        left,
                        "lineage is not delivered; `ballast run --resume` tries again"
                    );
                    return;
                }
                sleep(POLL).await;
            }
        };
        let client = ServiceExt::<Request<Body>>::map_request(
            crate::remote::transport(&self.env),
            move |mut request: Request<Body>| {
                request
                    .headers_mut()
                    .extend(authorization.clone().map(|value| (AUTHORIZATION, value)));
                request
            },
        );
        Relay::new(&self.database, TOPIC)
            .post(&policy, client, url, stop)
            .await;
    }
}
