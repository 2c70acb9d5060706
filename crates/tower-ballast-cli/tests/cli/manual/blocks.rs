//! Code blocks, by the kind that their fence names.

use std::fs;

use anyhow::{Result, anyhow, bail, ensure};
use tower_ballast::governance::CedarRules;
use tower_ballast::policy::{Environment, PolicySet};

use super::page::{Block, Page};
use super::problems::none_of;
use super::{cargo, shell, workspace};

pub(super) fn check(Block { kind, code }: &Block, page: &Page) -> Result<()> {
    match kind.as_str() {
        "rust" => excerpt(code, page),
        "toml" => {
            none_of(PolicySet::parse_with("example", code, &Environment::default())?.warnings())
        }
        "toml job" => Ok(tower_ballast_replay::Job::parse(code, workspace::root()).map(drop)?),
        "toml scenario" => {
            let file = tempfile::NamedTempFile::new()?;
            fs::write(&file, code)?;
            none_of(&tower_ballast_cli::check_scenario(file.path()))
        }
        "toml cargo" => cargo::check_dependencies(code),
        "cedar" => CedarRules::parse(code)
            .map(drop)
            .map_err(|error| anyhow!(error)),
        "sh" => shell::check(code, page),
        "text" => {
            let commands: Vec<_> = code
                .lines()
                .filter_map(|line| line.strip_prefix("$ "))
                .collect();
            shell::check(&commands.join("\n"), page)
        }
        _ => bail!("a block of the kind `{kind}` is not checked. Mark plain output as `text`"),
    }
}

fn excerpt(code: &str, page: &Page) -> Result<()> {
    let unindented = |text: &str| -> String {
        text.lines()
            .flat_map(|line| ["\n", line.trim()])
            .chain(["\n"])
            .collect()
    };
    let is_found = page
        .links
        .iter()
        .filter_map(|(_, link)| page.resolve(link).canonicalize().ok())
        .filter(|file| workspace::is_compiled(file))
        .any(|file| unindented(&fs::read_to_string(file).unwrap()).contains(&unindented(code)));
    ensure!(
        is_found,
        "not an excerpt of a compiled file that this page links to"
    );
    Ok(())
}
