//! From a caller's request to the claim that it asks for.

use std::sync::Arc;

use super::{Claim, ClaimRequest, Codec, Field, Fingerprint, Key, KeyPlan, Lease, Refusal, Scope};
use crate::context::Context;
use crate::credential::{self, Secrecy};
use crate::outcome::{Repeat, RepeatFacts};
use crate::policy::OnUnknown;
use crate::protocol::{Declaration, Protocol};
use crate::support::clip;

impl KeyPlan {
    /// The claim to ask for, all but its fingerprint, or `None` for a request that goes without a key.
    pub(super) fn claim_request<Req, Res>(
        self: &Arc<Self>,
        protocol: &impl Protocol<Req, Res>,
        codec: &impl Codec<Req, Res>,
        request: &Req,
        is_routed: bool,
    ) -> Option<Result<ClaimRequest, Refusal>> {
        Some(match codec.key(request) {
            Ok(Some(name)) => self.bid_for(&name, protocol, codec, request, is_routed),
            Ok(None) if self.needs_key(protocol, request) => Err(Refusal::Missing),
            Ok(None) => return None,
            Err(why) => Err(Refusal::Malformed(why)),
        })
    }

    fn bid_for<Req, Res>(
        self: &Arc<Self>,
        name: &str,
        protocol: &impl Protocol<Req, Res>,
        codec: &impl Codec<Req, Res>,
        request: &Req,
        is_routed: bool,
    ) -> Result<ClaimRequest, Refusal> {
        check(name).map_err(Refusal::Malformed)?;
        let (settings, mut fields) = (&self.settings, codec.fields(request));
        fields.extend(
            protocol
                .declaration(request)
                .into_iter()
                .flat_map(declared_fields),
        );
        let key = Key::new(
            self.service.clone(),
            self.scope_of(codec, request, &fields)?,
            name,
        );
        let (has_scope, sends_key) = (!key.scope().is_empty(), protocol.key(request).is_some());
        let is_scoped_by_code = has_scope && !matches!(settings.scope, Scope::Header(_));

        let facts = RepeatFacts {
            marked: protocol.marked(request),
            by_nature: protocol.repeat(request),
            has_key: sends_key,
        };
        let stated = self.policy.repeat.stated();
        let may_move = facts.is_safe(stated) || settings.on_unknown == OnUnknown::Rerun;
        let scope = facts.scope(stated, self.policy.retry.upstream_honors_key);
        // A second run among endpoints might go to one that has never seen the key.
        let is_honored = scope.for_new_call(is_routed) == Repeat::Safe;
        let context = Context::current();
        // A path may name the subject, and withdrawing consent would not remove it.
        let path = codec.path(request).filter(|_| context.subject().is_none());
        Ok(ClaimRequest {
            plan: self.clone(),
            fields,
            compares_credentials: settings.same_credentials && !is_scoped_by_code,
            upstream_key: (has_scope && sends_key && codec.may_replace_key(request))
                .then(|| key.for_upstream()),
            node: (!is_routed).then(|| protocol.names(request).node.to_owned()),
            path: path.map(|path| clip(&path).to_owned()),
            run_id: context.run_id().map(|id| clip(id).to_owned()),
            may_move,
            outer: Lease::current(),
            claim: Claim {
                rerun: may_move || is_honored,
                subject: context.subject().map(Arc::from),
                lease: settings.lease,
                ttl: settings.ttl,
                max_result: settings.max_result,
                ..Claim::new(key, Fingerprint::from([0; 32]))
            },
        })
    }

    /// A scope is stored as it is, so it may not be a credential, by its name or by its value.
    fn scope_of<Req, Res>(
        &self,
        codec: &impl Codec<Req, Res>,
        request: &Req,
        fields: &[Field],
    ) -> Result<String, Refusal> {
        let header = match &self.settings.scope {
            Scope::Header(header) => Some(header.as_str()),
            Scope::None | Scope::Code => None,
        };
        let scope = codec.scope(request, header);
        let value = scope.as_deref().unwrap_or_default();
        let secrecy = credential::header(header.unwrap_or_default(), value.as_bytes());
        if secrecy == Secrecy::Credential || fields.iter().any(|field| field.is_secret(value)) {
            return Err(Refusal::Setup(
                "the idempotency scope is a credential: make it the caller's account",
            ));
        }
        if secrecy == Secrecy::Unclear && !self.settings.public_scope {
            return Err(Refusal::Setup(
                "the idempotency scope may be a credential: if it is none, set `public_scope`",
            ));
        }
        match scope {
            Some(scope) if check(&scope).is_ok() => Ok(scope),
            None if self.settings.scope == Scope::None => Ok(String::new()),
            _ => Err(Refusal::NoScope(header.map(str::to_owned))),
        }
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

/// A repeat is governed by what it declares itself, so that must be what the first call declared.
fn declared_fields(declared: &Declaration) -> impl Iterator<Item = Field> {
    let facts = [
        ("declared purpose", declared.purpose.as_deref()),
        ("declared dataset", declared.dataset.as_deref()),
        ("declared erasure", declared.erasure.then_some("")),
    ];
    (facts.into_iter()).filter_map(|(name, value)| Some(Field::new(name, value?)))
}
