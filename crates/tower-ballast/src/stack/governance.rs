//! From `[governance]` and the backends that were supplied to the rules that calls are checked by.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::governance::{Attempt, Consents, Gate, GovernancePlan, Ledger, Verdict};
use crate::outcome::BoxError;
use crate::policy::{self, Audit, GovernanceSettings, Policy, PolicyError, Problem, Requirement};
use crate::telemetry::Events;

/// What a program has supplied for its governed services.
#[derive(Clone)]
pub(super) struct Backends {
    /// Tells these policies' rule files from those of others in the process, through every reload.
    id: u64,
    pub(super) ledger: Option<Arc<dyn Ledger>>,
    pub(super) consents: Option<Arc<dyn Consents>>,
    pub(super) gates: Vec<Arc<dyn Gate>>,
}

impl Default for Backends {
    fn default() -> Self {
        Self {
            id: rand::random(),
            ledger: None,
            consents: None,
            gates: Vec::new(),
        }
    }
}

/// The rule files of one `[governance]` as one gate. Its name is the section's, so it stays the same
/// when files are moved, added or replaced.
struct SectionRules {
    name: String,
    files: Vec<Arc<dyn Gate>>,
}

#[async_trait::async_trait]
impl Gate for SectionRules {
    async fn check(&self, attempt: &Attempt) -> Result<Verdict, BoxError> {
        for file in &self.files {
            let verdict = file.check(attempt).await?;
            if verdict != Verdict::Allow {
                return Ok(verdict);
            }
        }
        Ok(Verdict::Allow)
    }

    fn name(&self) -> &str {
        &self.name
    }
}

type RuleFiles<'a> = BTreeMap<&'a Path, Arc<dyn Gate>>;

/// The service's own rules, then each operation's. `None` is for calls that are not governed.
pub(super) type Rules = Vec<Option<Arc<GovernancePlan>>>;

impl Backends {
    pub(super) fn rules(&self, policy: &Policy, events: &Events) -> Result<Rules, PolicyError> {
        let files = load_rules(policy)?;
        let operations = policy.operations.iter().map(|it| &*it.name);
        let sections = [""]
            .into_iter()
            .chain(operations)
            .zip(policy.all_settings());
        let plans = sections.map(|(operation, settings)| {
            let compile = |section| self.compile(section, operation, &files, events);
            Ok(settings
                .governance
                .as_ref()
                .map(compile)
                .transpose()?
                .map(Arc::new))
        });
        plans.collect()
    }

    fn compile(
        &self,
        section: &GovernanceSettings,
        operation: &str,
        rules: &RuleFiles<'_>,
        events: &Events,
    ) -> Result<GovernancePlan, PolicyError> {
        let missing = |key: &str, what: &str, method: &str| {
            let message = format!(
                "the service `{}` needs {what}, and none was supplied",
                events.service()
            );
            let help = format!("call `Policies::{method}` before `Policies::service`");
            PolicyError::from(Problem::error(message).for_key(key).suggesting(Some(help)))
        };
        let requires = |what| section.require.contains(&what);
        let ledger = (section.audit != Audit::None).then(|| {
            self.ledger
                .clone()
                .ok_or_else(|| missing("governance.audit", "a ledger", "with_ledger"))
        });
        let consents = requires(Requirement::Consent).then(|| {
            self.consents
                .clone()
                .ok_or_else(|| missing("governance.require", "consent records", "with_consents"))
        });
        if requires(Requirement::Gate) && self.gates.is_empty() {
            return Err(missing("governance.require", "a gate", "with_gate"));
        }
        let files = section.rules.iter().filter_map(|path| rules.get(&**path));
        let own_rules = (!section.rules.is_empty()).then(|| {
            let name = format!("the rules of {}/{operation}", events.service());
            let files = files.cloned().collect();
            Arc::new(SectionRules { name, files }) as Arc<dyn Gate>
        });
        let plan = GovernancePlan {
            settings: section.clone(),
            ledger: ledger.transpose()?,
            consents: consents.transpose()?,
            gates: own_rules.iter().chain(&self.gates).cloned().collect(),
            events: events.clone(),
            follows_redirects: false,
        };
        if let Some(gate) = &own_rules {
            plan.list_version(gate, self.id);
        }
        plan.list_backends();
        Ok(plan)
    }
}

impl Policy {
    /// Whether the service or any of its operations needs a ledger or consent records.
    #[doc(hidden)]
    pub fn uses_ledger_or_consents(&self) -> bool {
        self.governance_sections().any(|section| {
            section.audit != Audit::None || section.require.contains(&Requirement::Consent)
        })
    }

    /// Reads and validates the Cedar files that this policy names, as building its stack will.
    #[doc(hidden)]
    pub fn check_rules(&self) -> Result<(), PolicyError> {
        load_rules(self).map(drop)
    }

    fn governance_sections(&self) -> impl Iterator<Item = &GovernanceSettings> {
        self.all_settings()
            .filter_map(|settings| settings.governance.as_ref())
    }
}

fn load_rules(policy: &Policy) -> Result<RuleFiles<'_>, PolicyError> {
    let mut problems = policy::Problems::default();
    let mut files = RuleFiles::new();
    for path in policy
        .governance_sections()
        .flat_map(|section| section.rules.iter().map(|path| &**path))
    {
        if !files.contains_key(path) {
            files.extend(read_rules(path, &mut problems).map(|rules| (path, rules)));
        }
    }
    problems.finish().map(|_| files)
}

#[cfg(feature = "cedar")]
fn read_rules(path: &Path, problems: &mut policy::Problems) -> Option<Arc<dyn Gate>> {
    match crate::governance::CedarRules::compile(&policy::read_file(path, problems)?) {
        Ok(rules) => Some(Arc::new(rules)),
        Err(faults) => {
            for (line, message) in faults {
                problems.push(Problem::error(message).in_file(path, line));
            }
            None
        }
    }
}

#[cfg(not(feature = "cedar"))]
fn read_rules(path: &Path, problems: &mut policy::Problems) -> Option<Arc<dyn Gate>> {
    let problem = Problem::error("this build cannot read Cedar rules");
    problems.push(
        problem
            .in_file(path, None)
            .suggesting(Some("turn on tower-ballast's `cedar` feature")),
    );
    None
}

impl fmt::Debug for Backends {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backends").finish_non_exhaustive()
    }
}
