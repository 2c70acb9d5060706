//! The `[steps]` and `[retry]` of a job file.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tower_ballast::policy::{
    Problem,
    reading::{Raw, did_you_mean},
};

use super::{
    Action, Compare, MAX_ATTEMPTS, Resources, Retry, Step, StepEffect,
    fields::{Field, JobField},
    graph,
    params::Params,
};
use crate::secrets::has_literal_credential;

const DAY: Duration = Duration::from_hours(24);
/// Past this, wrong names get no suggestion, since each is compared with every right one.
const MAX_COMPARISONS: usize = 5_000;
const KEYS: &[&str] = &[
    "run",
    "call",
    "code",
    "inputs",
    "after",
    "outputs",
    "effect",
    "timeout",
    "retry",
    "compare",
    "resources",
];

struct Names<'a> {
    inputs: BTreeSet<&'a str>,
    steps: BTreeSet<&'a str>,
    /// How many names have been compared with wrong ones.
    compared: Cell<usize>,
}

/// The steps, and their order.
pub(super) fn read(
    job: &Field<'_>,
    params: &Params,
) -> Option<(BTreeMap<String, Step>, Vec<String>)> {
    let retry = retry(job, Retry::default());
    let table = job.require("steps")?;
    let fields = table.named();
    if fields.is_empty() {
        return table.refuse("a job needs at least one step");
    }
    let inputs = ["inputs", "models"]
        .iter()
        .filter_map(|key| job.get(key))
        .flat_map(|table| table.members());
    let names = Names {
        inputs: inputs.map(|input| input.name).collect(),
        steps: fields.iter().map(|step| step.name).collect(),
        compared: Cell::new(0),
    };
    let steps = fields
        .iter()
        .map(|field| (field.name.to_owned(), step(field, &names, &retry, params)))
        .collect();
    match graph::sort(&steps) {
        Ok(order) => Some((steps, order)),
        Err(cycle) => table
            .get(&cycle[0])?
            .get("after")?
            .refuse(format!("the steps form a cycle: {}", cycle.join(" -> "))),
    }
}

fn step(field: &Field<'_>, names: &Names<'_>, inherited: &Retry, params: &Params) -> Step {
    field.only(KEYS);
    if names.inputs.contains(field.name) {
        field.report(Problem::error(
            "an input has the same name, and both would appear in `in/`",
        ));
    }
    let action = match (field.get("run"), field.get("call")) {
        (Some(run), None) => command(&run, params).map(Action::Run),
        (None, Some(call)) => call.word().map(Action::Call),
        (None, None) => field.refuse("`run` is required"),
        _ => field.refuse("give `run` or `call`, not both"),
    };
    Step {
        action: action.unwrap_or(Action::Run(Vec::new())),
        code: field.set("code", code),
        inputs: field.set("inputs", |item| {
            reference(
                item,
                "input or model",
                &names.inputs,
                (&names.steps, "after"),
                &names.compared,
            )
        }),
        after: field.set("after", |item| {
            reference(
                item,
                "step",
                &names.steps,
                (&names.inputs, "inputs"),
                &names.compared,
            )
        }),
        outputs: field.set("outputs", Field::path),
        effect: effect(field).unwrap_or(StepEffect::Pure),
        timeout: field
            .get("timeout")
            .and_then(|timeout| timeout.duration(30 * DAY))
            .unwrap_or(DAY),
        retry: retry(field, inherited.clone()),
        compare: field
            .get("compare")
            .and_then(|field| compare(&field))
            .unwrap_or(Compare::Bytes),
        resources: field.get("resources").as_ref().map(Resources::read),
    }
}

fn command(field: &Field<'_>, params: &Params) -> Option<Vec<String>> {
    let command = field.command()?;
    if let Some(name) = shell_script(&command).and_then(|script| params.read_as_code(script)) {
        return field.refuse(format!(
            "the shell would read the value of `{name}` as code; pass it as an argument after the script, \
             as in [\"sh\", \"-c\", 'echo \"$1\"', \"sh\", \"{{{{{name}}}}}\"]"
        ));
    }
    let command: Vec<_> = command.iter().map(|text| params.argument(text)).collect();
    match command.iter().any(|text| has_literal_credential(text)) {
        true => field.refuse(
            "an address in it holds a password or a token, which would be recorded; \
             put that in a variable, and list the variable in `secrets`",
        ),
        false => Some(command),
    }
}

/// The argument that a shell is given with `-c`.
fn shell_script(command: &[String]) -> Option<&str> {
    let is_shell = |word: &String| {
        let program = word.rsplit('/').next();
        matches!(program, Some("sh" | "bash" | "dash" | "ksh" | "zsh"))
    };
    let mut words = command.iter().skip_while(|word| !is_shell(word)).skip(1);
    let mut has_script = false;
    while let Some(word) = words.next() {
        match word.strip_prefix('-') {
            None => return has_script.then_some(word),
            Some(flags) if flags.starts_with('-') => {}
            Some(flags) => {
                has_script |= flags.contains('c');
                // As in `-o pipefail`.
                if flags.contains('o') {
                    words.next();
                }
            }
        }
    }
    None
}

/// A step with no outputs can only be there for its effect, and no default is safe for that.
fn effect(step: &Field<'_>) -> Option<StepEffect> {
    let is_empty = |outputs: Field<'_>| matches!(outputs.raw, Raw::List(all) if all.is_empty());
    match step.get("effect") {
        Some(effect) => effect.parsed(parse_effect),
        None if matches!(step.raw, Raw::Table(_)) && step.get("outputs").is_none_or(is_empty) => {
            let advice = "write effect = \"pure\" if it only checks, \"repeatable\" if it may \
                          run twice, or \"irreversible\" if it must not";
            let problem = Problem::error("a step with no `outputs` must state its `effect`");
            step.report(problem.suggesting(Some(advice)));
            None
        }
        None => None,
    }
}

fn code(field: &Field<'_>) -> Option<String> {
    let path = field.path()?;
    match path.split('/').next() {
        Some("in" | "out") => field.refuse(format!(
            "`{path}` would lie in the step's own `in/` or `out/`; move it"
        )),
        _ => Some(path),
    }
}

/// A name among `known`. One among `others` belongs under `their_key`.
fn reference(
    field: &Field<'_>,
    what: &str,
    known: &BTreeSet<&str>,
    (others, their_key): (&BTreeSet<&str>, &str),
    compared: &Cell<usize>,
) -> Option<String> {
    let name = field.text()?;
    if known.contains(name) {
        return Some(name.into());
    }
    let suggestion = match others.contains(name) {
        true => Some(format!("list `{name}` in `{their_key}`")),
        false if compared.get() > MAX_COMPARISONS => None,
        false => {
            compared.update(|count| count + known.len());
            did_you_mean(name, known.iter().copied())
        }
    };
    field.report(
        Problem::error(format!("there is no {what} named {}", field.raw)).suggesting(suggestion),
    );
    None
}

fn parse_effect(text: &str) -> Result<StepEffect, String> {
    [
        StepEffect::Pure,
        StepEffect::Capture,
        StepEffect::Repeatable,
        StepEffect::Irreversible,
    ]
    .into_iter()
    .find(|effect| effect.to_string().eq_ignore_ascii_case(text.trim()))
    .ok_or_else(|| {
        format!("{text:?} is none of \"pure\", \"capture\", \"repeatable\" and \"irreversible\"")
    })
}

fn retry(parent: &Field<'_>, mut retry: Retry) -> Retry {
    let Some(field) = parent.get("retry") else {
        return retry;
    };
    field.only(&["max_attempts", "base_delay", "max_delay", "exit_codes"]);
    if let Some(attempts) = field
        .get("max_attempts")
        .and_then(|n| n.integer(1..=MAX_ATTEMPTS.cast_signed()))
    {
        retry.max_attempts = attempts.cast_unsigned();
    }
    for (key, delay) in [
        ("base_delay", &mut retry.base_delay),
        ("max_delay", &mut retry.max_delay),
    ] {
        *delay = field
            .get(key)
            .and_then(|time| time.duration(DAY))
            .unwrap_or(*delay);
    }
    if retry.base_delay > retry.max_delay {
        let Retry {
            base_delay,
            max_delay,
            ..
        } = retry;
        field.report(Problem::error(format!(
            "`base_delay` ({base_delay:?}) is longer than `max_delay` ({max_delay:?})"
        )));
    }
    if let Some(codes) = field.get("exit_codes") {
        retry.exit_codes = codes.list(|code| code.integer(1..=255));
    }
    retry
}

fn compare(field: &Field<'_>) -> Option<Compare> {
    const FORMS: &str =
        "expected \"bytes\", \"json\", { json = { ignore = [...] } } or { command = [...] }";
    match field.raw {
        Raw::Text(word) if word.eq_ignore_ascii_case("bytes") => return Some(Compare::Bytes),
        Raw::Text(word) if word.eq_ignore_ascii_case("json") => {
            return Some(Compare::Json { ignore: Vec::new() });
        }
        Raw::Table(members) if members.len() == 1 => field.only(&["json", "command"]),
        _ => return field.refuse(FORMS),
    }
    if let Some(command) = field.get("command") {
        return command.command().map(Compare::Command);
    }
    let json = field.get("json")?;
    json.only(&["ignore"]);
    let pointer = |text: &str| match text.starts_with('/') {
        true => Ok(text.to_owned()),
        false => Err(format!("{text:?} is not a JSON pointer; write \"/{text}\"")),
    };
    Some(Compare::Json {
        ignore: json.set("ignore", |item| item.parsed(pointer)),
    })
}
