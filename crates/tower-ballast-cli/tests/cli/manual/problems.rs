use anyhow::{Result, bail};
use tower_ballast::policy::Problem;

/// `[inject]` is warned of even when it is right, and the manual has to show it.
pub(super) fn none_of(problems: &[Problem]) -> Result<()> {
    problems
        .iter()
        .find(|problem| problem.key() != Some("inject"))
        .map_or(Ok(()), |problem| bail!("{problem}"))
}
