//! Rules in the Cedar policy language.

use std::sync::LazyLock;

use async_trait::async_trait;
use cedar_policy::{
    AuthorizationError, Authorizer, Context, Decision, Entities, EntityId, EntityUid, PolicyId,
    PolicySet, Request, RestrictedExpression, Schema, ValidationMode, Validator,
};
use miette::Diagnostic;

use super::rules::{ANYWHERE, REDIRECTS};
use super::{Attempt, Gate, Verdict};
use crate::outcome::BoxError;

const MAX_NESTING: usize = 32;
const MAX_OPERATORS: usize = 500;
const PARSER_STACK: usize = 64 << 20;

static VALIDATOR: LazyLock<Validator> = LazyLock::new(|| {
    let schema: Schema = include_str!("rules.cedarschema")
        .parse()
        .expect("the built-in schema is valid");
    Validator::new(schema)
});

/// A [`Gate`] made of Cedar policies: something must `permit` an attempt, and nothing `forbid` it.
///
/// A call with no subject is denied. So is one for which a policy cannot be evaluated, where Cedar
/// alone would skip that policy. Policies are checked against this schema:
///
/// ```text
#[doc = include_str!("rules.cedarschema")]
/// ```
#[derive(Clone, Debug)]
pub struct CedarRules {
    policies: PolicySet,
    name: String,
}

/// What is wrong with some rules, and on which line.
pub(crate) type Faults = Vec<(Option<usize>, String)>;

impl CedarRules {
    /// Reads and validates policies. The error has one line for each fault.
    pub fn parse(text: &str) -> Result<Self, BoxError> {
        Self::compile(text).map_err(|faults| {
            let lines = faults.into_iter().map(|(line, message)| match line {
                Some(line) => format!("line {line}: {message}"),
                None => message,
            });
            lines.collect::<Vec<_>>().join("\n").into()
        })
    }

    /// Sets the gate's [`name`](Gate::name), which tells it apart from other Cedar rules.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Self {
        let name = name.into();
        Self { name, ..self }
    }

    pub(crate) fn compile(text: &str) -> Result<Self, Faults> {
        let text = &*encoding_rs::UTF_8.decode(text.as_bytes()).0;
        check_depth(text)?;
        // Cedar's parser recurses in large frames, and a reload may run on a thread with little stack.
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(PARSER_STACK);
            let parser = thread.spawn_scoped(scope, || Self::validate(text)).ok();
            let parsed = parser.and_then(|parser| parser.join().ok());
            parsed
                .unwrap_or_else(|| Err(vec![(None, "Cedar's parser could not be run".to_owned())]))
        })
    }

    fn validate(text: &str) -> Result<Self, Faults> {
        let policies = text.parse::<PolicySet>().map_err(|errors| {
            errors
                .iter()
                .map(|error| fault(text, error))
                .collect::<Faults>()
        })?;
        let validation = VALIDATOR.validate(&policies, ValidationMode::Strict);
        let mut faults: Faults = validation
            .validation_errors()
            .map(|error| fault(text, error))
            .collect();
        if policies.templates().next().is_some() {
            faults.push((None, "holds a template, which would never apply".to_owned()));
        } else if policies
            .policies()
            .all(|policy| policy.effect() == cedar_policy::Effect::Forbid)
        {
            let message = "has no `permit`, so every call would be denied; \
                           to forbid only some, add `permit (principal, action, resource);`";
            faults.push((None, message.to_owned()));
        }
        if faults.is_empty() {
            let name = "Cedar rules".to_owned();
            Ok(Self { policies, name })
        } else {
            Err(faults)
        }
    }

    /// The policy's `@id`, or else Cedar's own name for it.
    fn rule_name(&self, id: &PolicyId) -> String {
        self.policies
            .annotation(id, "id")
            .map_or_else(|| id.to_string(), str::to_owned)
    }
}

#[async_trait]
impl Gate for CedarRules {
    async fn check(&self, attempt: &Attempt) -> Result<Verdict, BoxError> {
        let verdict = self.decide(attempt, &attempt.destination)?;
        if verdict == Verdict::Allow
            && attempt.may_be_redirected
            && self.decide(attempt, ANYWHERE)? != Verdict::Allow
        {
            let reason = format!("the rules allow only some destinations, and {REDIRECTS}");
            return Ok(Verdict::Deny(reason));
        }
        Ok(verdict)
    }

    fn name(&self) -> &str {
        &self.name
    }
}

impl CedarRules {
    fn decide(&self, attempt: &Attempt, destination: &str) -> Result<Verdict, BoxError> {
        let Some(subject) = &attempt.subject else {
            return Ok(Verdict::Deny("the call names no subject".to_owned()));
        };
        let request = Request::new(
            entity("Subject", subject)?,
            entity("Action", "send")?,
            entity("Destination", &destination.to_ascii_lowercase())?,
            context(attempt)?,
            None,
        )?;
        let response =
            Authorizer::new().is_authorized(&request, &self.policies, &Entities::empty());
        // Not a failure of the gate: the same attempt would meet the same error.
        if let Some(error) = response.diagnostics().errors().next() {
            let AuthorizationError::PolicyEvaluationError(error) = error;
            let rule = self.rule_name(error.policy_id());
            return Ok(Verdict::Deny(format!(
                "the rule {rule:?} cannot be evaluated"
            )));
        }
        if response.decision() == Decision::Allow {
            return Ok(Verdict::Allow);
        }
        let rule = response
            .diagnostics()
            .reason()
            .map(|id| self.rule_name(id))
            .min();
        Ok(Verdict::Deny(match rule {
            Some(rule) => format!("the rule {rule:?} forbids it"),
            None => "no rule permits it".to_owned(),
        }))
    }
}

/// Refuses an expression so deep that it would overflow the stack, which aborts the process.
fn check_depth(text: &str) -> Result<(), Faults> {
    let (mut line, mut nesting, mut operators) = (1, 0_usize, 0);
    let (mut in_string, mut in_comment, mut previous) = (false, false, ' ');
    for c in text.chars() {
        line += usize::from(c == '\n');
        match (std::mem::replace(&mut previous, c), c) {
            (_, '\n' | '\r') => in_comment = false,
            _ if in_comment => {}
            ('\\', _) if in_string => previous = ' ',
            (_, '"') => in_string = !in_string,
            _ if in_string => {}
            ('/', '/') => in_comment = true,
            (_, '(' | '[' | '{') => (nesting, operators) = (nesting + 1, operators + 1),
            (_, ')' | ']' | '}') => nesting = nesting.saturating_sub(1),
            ('&', '&') | ('|', '|') | ('i', 'f') | (_, '.' | '+' | '-' | '*') => operators += 1,
            (_, ';') => operators = 0,
            _ => {}
        }
        if nesting > MAX_NESTING || operators > MAX_OPERATORS {
            let message = format!(
                "a policy may nest {MAX_NESTING} deep and have {MAX_OPERATORS} operators and brackets; \
                 split it, or use `[...].contains(...)` for a long list"
            );
            return Err(vec![(Some(line), message)]);
        }
    }
    Ok(())
}

fn entity(kind: &str, name: &str) -> Result<EntityUid, BoxError> {
    Ok(EntityUid::from_type_name_and_id(
        kind.parse()?,
        EntityId::new(name),
    ))
}

fn context(attempt: &Attempt) -> Result<Context, BoxError> {
    let text = |text: &str| RestrictedExpression::new_string(text.to_owned());
    let facts = [
        ("service", text(&attempt.service)),
        ("operation", text(&attempt.operation)),
        ("purpose", text(&attempt.purpose)),
        (
            "dataset",
            text(attempt.dataset.as_deref().unwrap_or_default()),
        ),
        (
            "run_id",
            text(attempt.run_id.as_deref().unwrap_or_default()),
        ),
        (
            "attempt",
            RestrictedExpression::new_long(attempt.number.into()),
        ),
        ("erasure", RestrictedExpression::new_bool(attempt.erasure)),
    ];
    Ok(Context::from_pairs(
        facts.map(|(name, value)| (name.to_owned(), value)),
    )?)
}

fn fault(text: &str, error: &impl Diagnostic) -> (Option<usize>, String) {
    let start = error
        .labels()
        .and_then(|mut labels| labels.next())
        .map(|label| label.offset());
    let line = start
        .and_then(|start| text.get(..start))
        .map(|before| before.split('\n').count());
    let help = error
        .help()
        .map(|help| format!(" ({help})"))
        .unwrap_or_default();
    (line, format!("{error}{help}"))
}
