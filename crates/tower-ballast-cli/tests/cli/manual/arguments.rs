//! `ballast` command lines, through the real parser.

use anyhow::{Result, bail};
use clap::Command;
use clap::error::ErrorKind;

/// `variables` are those that the snippet has set. A mention in a sentence need not be `whole`.
pub(super) fn check(words: &[&str], variables: &[String], whole: bool) -> Result<()> {
    // A synopsis puts what is optional in brackets.
    let words = words.iter().map(|word| word.trim_matches(['[', ']']));
    let mut parser = with_only(variables, tower_ballast_cli::command());
    if words.clone().any(is_placeholder) {
        parser = with_any_values(parser);
    }
    let Err(error) = parser.try_get_matches_from(words) else {
        return Ok(());
    };
    match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => Ok(()),
        ErrorKind::MissingRequiredArgument
        | ErrorKind::MissingSubcommand
        | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
            if !whole =>
        {
            Ok(())
        }
        _ => bail!("{}", error.to_string().split("\n\n").next().unwrap()),
    }
}

/// Hides this process's environment from the parser, and lets `variables` stand for their options.
fn with_only(variables: &[String], command: Command) -> Command {
    command
        .mut_args(|argument| {
            let is_set = |name| variables.iter().any(|set| name == set.as_str());
            let is_required = argument.is_required_set() && !argument.get_env().is_some_and(is_set);
            argument.required(is_required).env(None)
        })
        .mut_subcommands(|command| with_only(variables, command))
}

/// Such as `ADDR` or `N:HASH`.
fn is_placeholder(word: &str) -> bool {
    word.chars().all(|c| c.is_ascii_uppercase() || c == ':')
}

/// Options with a fixed list of values keep it.
fn with_any_values(command: Command) -> Command {
    command
        .mut_args(|argument| {
            if argument.get_action().takes_values() && argument.get_possible_values().is_empty() {
                argument.value_parser(clap::value_parser!(String))
            } else {
                argument
            }
        })
        .mut_subcommands(with_any_values)
}
