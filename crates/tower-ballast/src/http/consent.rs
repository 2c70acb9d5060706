//! Follows the consent of a connection that outlives its call, such as a WebSocket.

use std::time::Duration;

use http::Request;

use super::labels;
use crate::context::Context;
use crate::governance::Declaration;
use crate::stack::ServicePolicy;

/// Another process may withdraw consent, so it has to be looked up again and again.
const LOOK_UP_EVERY: Duration = Duration::from_secs(1);

impl ServicePolicy {
    /// A future that ends once `request` would be denied for lack of consent. Close its upgraded
    /// connection then, as the proxy does.
    ///
    /// The subject is that of `context`. Consent is looked up once a second, under the
    /// policy then in force, and a look-up that fails counts as a withdrawal.
    pub fn consent_ended<B>(
        &self,
        request: &Request<B>,
        context: &Context,
    ) -> impl Future<Output = ()> + Send + use<B> {
        let mut head = Request::new(());
        *head.method_mut() = request.method().clone();
        *head.uri_mut() = request.uri().clone();
        *head.extensions_mut() = request.extensions().clone();
        let subject = context.subject().map(str::to_owned);
        follow(self.clone(), head, subject)
    }
}

async fn follow(service: ServicePolicy, mut head: Request<()>, subject: Option<String>) {
    let declared = head.extensions_mut().remove::<Declaration>();
    let declared = declared.unwrap_or_default();
    loop {
        tokio::time::sleep(LOOK_UP_EVERY).await;
        let rules = {
            let current = service.current();
            labels::match_served_operation(&current, &mut head);
            current.operation(labels::operation(&head)).governance()
        };
        if let Some(rules) = rules
            && !rules.has_consent(subject.as_deref(), &declared).await
        {
            return;
        }
    }
}
