//! From a request to the claim that it makes.

use std::sync::Arc;

use super::{Claim, Codec, Fingerprint, Key, KeyPlan, Refusal, Scope};
use crate::context::Context;
use crate::credential::{self, Secrecy};
use crate::outcome::Repeat;
use crate::policy::OnUnknown;
use crate::protocol::Protocol;

impl KeyPlan {
    /// The claim, all but its fingerprint, or `None` for a request that goes without a key.
    pub(super) fn claim<Req, Res>(
        &self,
        protocol: &impl Protocol<Req, Res>,
        codec: &impl Codec<Req, Res>,
        request: &Req,
        is_routed: bool,
    ) -> Option<Result<Claim, Refusal>> {
        let key = match codec.key(request) {
            Ok(Some(name)) => full_key(self, codec, request, &name),
            Ok(None) if self.needs_key(protocol, request) => Err(Refusal::Missing),
            Ok(None) => return None,
            Err(why) => Err(Refusal::Malformed(why)),
        };
        Some(key.map(|key| claim(self, key, protocol, request, is_routed)))
    }

    pub(crate) fn refusal_without_codec<Req, Res>(
        &self,
        protocol: &impl Protocol<Req, Res>,
        request: &Req,
    ) -> Option<Refusal> {
        let why = "the policy has [idempotency], and this call cannot claim a key: \
                   give the stack a `codec`, or use `run_once` or `failover_once`";
        (protocol.key(request).is_some() || self.needs_key(protocol, request))
            .then_some(Refusal::Setup(why))
    }

    /// A request that is safe to repeat never needs a key.
    fn needs_key<Req, Res>(&self, protocol: &impl Protocol<Req, Res>, request: &Req) -> bool {
        let repeat = || {
            protocol
                .marked(request)
                .unwrap_or_else(|| protocol.repeat(request))
        };
        self.settings.required && repeat() == Repeat::Never
    }
}

fn full_key<Req, Res>(
    plan: &KeyPlan,
    codec: &impl Codec<Req, Res>,
    request: &Req,
    name: &str,
) -> Result<Key, Refusal> {
    check(name).map_err(Refusal::Malformed)?;
    let header = match &plan.settings.scope {
        Scope::Header(header) if credential::header(header, b"") == Secrecy::Credential => {
            return Err(Refusal::Setup(
                "the idempotency scope is a credential: name a header that holds the account",
            ));
        }
        Scope::Header(header) => Some(header),
        Scope::None | Scope::Code => None,
    };
    let scope = match codec.scope(request, header.map(String::as_str)) {
        Some(scope) if check(&scope).is_ok() => scope,
        None if plan.settings.scope == Scope::None => String::new(),
        _ => return Err(Refusal::NoScope(header.cloned())),
    };
    Ok(Key::new(plan.service.clone(), scope, name))
}

fn check(part: &str) -> Result<(), &'static str> {
    if part.is_empty() {
        Err("is empty")
    } else if part.chars().count() > Key::MAX_LEN {
        Err("is longer than 255 characters")
    } else if part.contains(char::is_control) {
        Err("has a control character")
    } else {
        Ok(())
    }
}

fn claim<P: Protocol<Req, Res>, Req, Res>(
    plan: &KeyPlan,
    key: Key,
    protocol: &P,
    request: &Req,
    is_routed: bool,
) -> Claim {
    let settings = &plan.settings;
    let stated = Repeat::stated(protocol.marked(request), plan.policy.repeat.stated());
    // A second run might go to an endpoint that has never seen the key.
    let honored =
        plan.policy.retry.upstream_honors_key && !is_routed && protocol.key(request).is_some();
    let repeat = stated.unwrap_or_else(|| {
        if honored {
            Repeat::Safe
        } else {
            protocol.repeat(request)
        }
    });
    Claim {
        rerun: repeat == Repeat::Safe || settings.on_unknown == OnUnknown::Rerun,
        subject: Context::current().subject().map(Arc::from),
        lease: settings.lease,
        ttl: settings.ttl,
        max_result: settings.max_result,
        ..Claim::new(key, Fingerprint::from([0; 32]))
    }
}
