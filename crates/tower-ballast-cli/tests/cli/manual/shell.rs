//! Shell commands. None is run.

use anyhow::{Context, Result, bail, ensure};
use tower_ballast::policy::{Environment, PolicySet};

use super::page::Page;
use super::problems::none_of;
use super::workspace::{self, root};
use super::{arguments, cargo};

/// Other people's programs, whose arguments are not ours to check.
const OTHER_PROGRAMS: &[&str] = &[
    "cd", "curl", "docker", "git", "jq", "mkdir", "mv", "python3", "rustup",
];

pub(super) fn check(script: &str, page: &Page) -> Result<()> {
    let mut variables = Vec::new();
    for line in script.replace("\\\n", " ").lines() {
        check_line(line, page, &mut variables, true).with_context(|| format!("`{line}`"))?;
    }
    Ok(())
}

/// Code within a sentence, if it is one command and not a list of alternatives.
pub(super) fn check_mention(span: &str, page: &Page) -> Result<()> {
    let is_command = span.starts_with("ballast ") || span.starts_with("cargo ");
    if !is_command || span.contains(['|', '…']) {
        return Ok(());
    }
    check_line(span, page, &mut Vec::new(), false).with_context(|| format!("`{span}`"))
}

fn check_line(line: &str, page: &Page, variables: &mut Vec<String>, whole: bool) -> Result<()> {
    let words = shlex::split(line).context("a quote is not closed")?;
    for command in words.split(|word| ["&", "&&", "|", "||"].contains(&word.as_str())) {
        let words = command.iter().map(String::as_str);
        let mut words = words
            .skip_while(|&word| word == "export")
            .take_while(|&word| word != ">")
            .peekable();
        while let Some((name, value)) = words.peek().and_then(|word| word.split_once('=')) {
            check_variable(name, value)?;
            variables.push(name.to_owned());
            words.next();
        }
        let words: Vec<_> = words.collect();
        words.iter().try_for_each(|word| check_path(word, page))?;
        match words[..] {
            [] => {}
            ["ballast", ..] => arguments::check(&words, variables, whole)?,
            ["cargo", ..] => cargo::check(&words[1..])?,
            ["tests/servers/run", ..] => cargo::check(&[&["test"], &words[1..]].concat())?,
            [program, ..]
                if OTHER_PROGRAMS.contains(&program) || root().join(program).is_file() => {}
            [program, ..] => bail!("`{program}` is not a known program"),
        }
    }
    Ok(())
}

fn check_variable(name: &str, value: &str) -> Result<()> {
    if !name.starts_with("BALLAST_") {
        return Ok(());
    }
    if name.contains("__") {
        let environment: Environment = [(name, value)].into_iter().collect();
        return none_of(PolicySet::load_with(root().join("config"), &environment)?.warnings());
    }
    let mut code = ["rs", "py", ""].into_iter().flat_map(workspace::files);
    ensure!(
        code.any(|file| workspace::mentions(file, name)),
        "nothing reads {name}"
    );
    Ok(())
}

/// A path into the checkout must exist, unless the page shows that file under a `# PATH` comment.
fn check_path(word: &str, page: &Page) -> Result<()> {
    let Some((folder, _)) = word.split_once('/') else {
        return Ok(());
    };
    let is_ours =
        !["", ".", "..", ".ballast", "target"].contains(&folder) && root().join(folder).is_dir();
    let is_shown = page
        .blocks
        .iter()
        .any(|(_, block)| block.code.starts_with(&format!("# {word}\n")));
    ensure!(
        !is_ours || is_shown || word.contains('*') || root().join(word).exists(),
        "{word} does not exist"
    );
    Ok(())
}
