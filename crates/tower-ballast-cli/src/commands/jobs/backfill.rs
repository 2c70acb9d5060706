//! `ballast backfill`

use std::{num::NonZeroUsize, path::PathBuf, process::ExitCode};

use jiff::{ToSpan, civil::Date};
use serde_json::json;

use super::{Common, Starting, display::Display, runner::Working};
use crate::output;

const MAX_VALUES: usize = 100_000;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A job file
    job: PathBuf,
    /// A parameter and its values: a list with commas, and inclusive ranges of dates or integers as FIRST..LAST
    #[arg(long, value_name = "NAME=VALUES", value_parser = each)]
    each: Each,
    /// The most values at a time
    #[arg(long, value_name = "N", default_value = "1")]
    jobs: NonZeroUsize,
    #[command(flatten)]
    starting: Starting,
    #[command(flatten)]
    working: Working,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, Clone)]
struct Each {
    name: String,
    values: Vec<String>,
}

pub(super) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Each { name, values } = &args.each;
    if args.starting.params.iter().any(|(given, _)| given == name) {
        return Err(output::WrongCall(format!("`{name}` is in both --each and --param")).into());
    }
    let Some(job) = args.starting.load(&args.job)? else {
        return Ok(ExitCode::FAILURE);
    };
    args.common.place.check_fits(&job).await?;
    let display = Display::of_partitions(name, values.len());
    let runner = args.starting.apply_to(args.common.place.create().await?);
    let backfill = async |runner: &tower_ballast_replay::Runner| {
        let done = |_: &_| display.partition_ended();
        runner.backfill(&job, name, values, args.jobs, done).await
    };
    let partitions = args.working.work(runner, &display, backfill).await?;
    let failed = partitions.iter().filter(|it| it.error().is_some()).count();
    if args.common.json {
        output::print_json(&json!({ "param": name, "partitions": partitions }))?;
    } else {
        partitions.iter().try_for_each(output::print)?;
        let skipped = partitions.iter().filter(|it| it.skipped()).count();
        let published = partitions.len() - skipped - failed;
        output::print(format_args!(
            "published: {published}, skipped: {skipped}, failed: {failed}"
        ))?;
    }
    Ok(ExitCode::from(u8::from(failed > 0)))
}

fn each(text: &str) -> Result<Each, String> {
    let (name, list) = super::assignment(text)?;
    let mut values = Vec::new();
    for item in list.split(',').map(str::trim) {
        match item.split_once("..") {
            Some((first, last)) => values.extend(range(first.trim(), last.trim())?),
            None if item.is_empty() => return Err("a value is empty".into()),
            None => values.push(item.into()),
        }
        if values.len() > MAX_VALUES {
            return Err(format!("a backfill has at most {MAX_VALUES} values"));
        }
    }
    Ok(Each { name, values })
}

/// One more than the limit, at most. Integers that start with a zero keep their width.
fn range(first: &str, last: &str) -> Result<Vec<String>, String> {
    let date = |text| Date::strptime("%Y-%m-%d", text).ok();
    let values: Box<dyn Iterator<Item = String>> = match (first.parse::<i64>(), last.parse::<i64>())
    {
        (Ok(from), Ok(to)) => {
            let width = if first.starts_with('0') {
                first.len()
            } else {
                0
            };
            Box::new((from..=to).map(move |number| format!("{number:0width$}")))
        }
        _ => {
            let (from, to) = date(first).zip(date(last)).ok_or_else(|| {
                format!("`{first}..{last}` is a range neither of integers nor of real dates such as 2024-02-27")
            })?;
            let days = from.series(1.day()).take_while(move |day| *day <= to);
            Box::new(days.map(|day| day.to_string()))
        }
    };
    let values: Vec<_> = values.take(MAX_VALUES + 1).collect();
    match values.is_empty() {
        true => Err(format!("`{first}..{last}` ends before it starts")),
        false => Ok(values),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn values_are_listed_or_counted_out_and_nonsense_is_named() {
        for (text, values) in [
            (
                "d=2024-02-28..2024-03-01",
                "2024-02-28 2024-02-29 2024-03-01",
            ),
            ("n=-1..1, 9..10", "-1 0 1 9 10"),
            ("month=08..10", "08 09 10"),
            ("region=north,a=b", "north a=b"),
        ] {
            assert_eq!(super::each(text).unwrap().values.join(" "), values);
        }
        for (text, why) in [
            ("d=2023-02-28..2023-02-29", "real dates"),
            ("n=2..1", "ends before"),
            ("n=1..999999999999", "at most"),
            ("n=1,,2", "empty"),
            ("1..2", "NAME="),
        ] {
            assert!(super::each(text).unwrap_err().contains(why), "{text}");
        }
    }
}
