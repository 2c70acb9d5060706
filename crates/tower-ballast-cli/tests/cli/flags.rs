//! Holds the command line to the listing in `api.txt`.

use clap::{Arg, Command};

#[test]
fn the_command_line_is_as_listed() {
    let mut command = tower_ballast_cli::command().disable_help_subcommand(true);
    command.build();
    let mut lines = Vec::new();
    list(&command, "", &mut lines);

    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/api.txt");
    if std::env::var_os("BALLAST_UPDATE_API").is_some() {
        std::fs::write(path, lines.join("\n") + "\n").unwrap();
    }
    let listed = std::fs::read_to_string(path).unwrap();
    let hint = "if the change is meant, run tests/api/run --update";
    for (number, (listed, actual)) in listed.lines().zip(&lines).enumerate() {
        assert_eq!(listed, actual, "api.txt:{}: {hint}", number + 1);
    }
    assert_eq!(listed.lines().count(), lines.len(), "{hint}");
}

fn list(command: &Command, parents: &str, lines: &mut Vec<String>) {
    let name = format!("{parents}{}", command.get_name());
    lines.push(name.clone());
    let arguments = command.get_arguments().filter(|arg| arg.get_id() != "help");
    lines.extend(arguments.map(describe));
    for subcommand in command.get_subcommands() {
        list(subcommand, &format!("{name} "), lines);
    }
}

fn describe(arg: &Arg) -> String {
    let mut facts = vec![format!("  {arg}")];
    facts.extend(arg.get_short().map(|short| format!("-{short}")));
    facts.extend(arg.is_required_set().then(|| "required".to_owned()));
    facts.extend(arg.get_env().map(|name| format!("${}", name.display())));
    if arg.get_action().takes_values() {
        let defaults = arg.get_default_values().iter();
        facts.extend(defaults.map(|value| format!("default {}", value.display())));
        let choices = arg.get_possible_values();
        let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
        facts.extend((!choices.is_empty()).then(|| choices.join("|")));
    }
    facts.join(", ")
}
