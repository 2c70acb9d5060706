//! What `squeue` says about jobs.

use std::{collections::HashMap, io, time::Duration};

use super::script::exit_of;
use crate::Exit;

pub(super) const COLUMNS: &str =
    "Name:0|,JobID:0|,State:0|,exit_code:0|,TimeUsed:0|,NodeList:0|,Reason:0|";

/// Jobs by their names.
#[derive(Debug)]
pub(super) struct Listing(HashMap<String, Listed>);

#[derive(Clone, Debug)]
pub(super) struct Listed {
    pub(super) id: String,
    pub(super) state: String,
    pub(super) exit: Option<Exit>,
    /// In whole seconds, without the time for which it was suspended.
    pub(super) time_used: Option<Duration>,
    pub(super) nodes: String,
    pub(super) reason: String,
}

impl Listing {
    /// The user's other jobs may have any name, so a line that cannot be read is passed over.
    pub(super) fn parse(text: &str) -> io::Result<Self> {
        let (mut jobs, mut unread) = (HashMap::new(), None);
        for line in text.lines() {
            let fields: Vec<_> = line.split('|').map(str::trim).collect();
            let [name, id, state, exit, time_used, nodes, reason, ..] = fields[..] else {
                if !line.is_empty() && !line.starts_with("CLUSTER: ") {
                    unread = Some(line);
                }
                continue;
            };
            let job = Listed {
                id: id.into(),
                state: state.into(),
                exit: parse_exit(exit),
                time_used: parse_time(time_used),
                nodes: nodes.into(),
                reason: reason.into(),
            };
            if jobs.get(name).is_none_or(Listed::is_elsewhere) {
                jobs.insert(name.to_owned(), job);
            }
        }
        match unread {
            Some(line) if jobs.is_empty() => {
                Err(io::Error::other(format!("`squeue` gave {line:?}")))
            }
            _ => Ok(Self(jobs)),
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<&Listed> {
        self.0.get(name)
    }

    pub(super) fn has_live_job(&self) -> bool {
        self.0.values().any(|job| !job.has_ended())
    }
}

impl Listed {
    pub(super) fn has_ended(&self) -> bool {
        matches!(
            self.state.as_str(),
            "COMPLETED" | "FAILED" | "CANCELLED" | "TIMEOUT" | "DEADLINE" | "OUT_OF_MEMORY"
        ) || self.is_lost()
    }

    pub(super) fn is_lost(&self) -> bool {
        matches!(self.state.as_str(), "NODE_FAIL" | "BOOT_FAIL" | "PREEMPTED")
    }

    /// Another cluster of the federation has taken it.
    pub(super) fn is_elsewhere(&self) -> bool {
        self.state == "REVOKED"
    }

    /// The code for why it is pending, such as `Priority`.
    pub(super) fn pending_for(&self) -> Option<&str> {
        let code = self.reason.split(',').next();
        code.filter(|_| self.state == "PENDING")
    }

    /// It was accepted, but breaks a limit on single jobs, which no other job's end can lift.
    pub(super) fn can_never_start(&self) -> bool {
        const CODES: [&str; 7] = [
            "PartitionConfig",
            "PartitionTimeLimit",
            "PartitionNodeLimit",
            "BadConstraints",
            "MaxMemPerLimit",
            "QOSNotAllowed",
            "AccountNotAllowed",
        ];
        self.pending_for().is_some_and(|code| {
            let is_maximum = code.starts_with("QOSMax") || code.starts_with("AssocMax");
            (is_maximum && (code.contains("PerJob") || code.contains("PerNode")))
                || code.starts_with("QOSMin")
                || CODES.contains(&code)
        })
    }
}

/// `status:signal` since Slurm 23.02, and a wait status before.
fn parse_exit(text: &str) -> Option<Exit> {
    let (status, signal) = match text.split_once(':') {
        Some((status, signal)) => (status.parse().ok()?, signal.parse().ok()?),
        None => text
            .parse()
            .ok()
            .map(|wait: i32| (wait >> 8, wait & 0x7f))?,
    };
    Some(match signal {
        0 => exit_of(status),
        signal => Exit::Signal(signal),
    })
}

/// `[[days-]hours:]minutes:seconds`
fn parse_time(text: &str) -> Option<Duration> {
    let mut parts = text.rsplit([':', '-']).zip([1, 60, 3_600, 86_400]);
    let seconds = parts.try_fold(0, |sum, (part, unit)| {
        Some(sum + unit * u64::from(part.parse::<u32>().ok()?))
    });
    seconds.map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(text: &str) -> Listed {
        Listing::parse(text).unwrap().get("a").unwrap().clone()
    }

    #[test]
    fn both_forms_of_an_exit_code_are_read() {
        for (old, new, exit) in [
            ("0", "0:0", Exit::Code(0)),
            ("19200", "75:0", Exit::Code(75)),
            ("9", "0:9", Exit::Signal(9)),
            ("35072", "137:0", Exit::Signal(9)),
        ] {
            assert_eq!(
                [parse_exit(old), parse_exit(new)],
                [Some(exit.clone()), Some(exit)]
            );
        }
        assert_eq!(parse_exit(""), None);
    }

    #[test]
    fn the_time_used_is_read() {
        let seconds = |text| parse_time(text).map(|time| time.as_secs());
        let read = ["0:07", "1:02:03", "2-00:00:01", "INVALID", ""].map(seconds);
        assert_eq!(read, [Some(7), Some(3_723), Some(172_801), None, None]);
    }

    #[test]
    fn only_a_limit_on_single_jobs_is_final() {
        let is_final = |code| job(&format!("a|1|PENDING|0|0:00||{code}|")).can_never_start();
        let never = [
            "QOSMaxWallDurationPerJobLimit",
            "AssocMaxGRESPerJob",
            "QOSMaxMemoryPerNode",
            "QOSMinGRES",
        ];
        let later = [
            "Priority",
            "QOSMaxNodePerUserLimit",
            "QOSMaxJobsPerUserLimit",
            "AssocGrpCpuLimit",
        ];
        assert_eq!(
            (never.map(is_final), later.map(is_final)),
            ([true; 4], [false; 4])
        );
    }

    #[test]
    fn the_cluster_that_took_a_job_speaks_for_it() {
        let (origin, sibling) = ("a|1|REVOKED|0|0:00||None|", "a|1|RUNNING|0|0:01|n|None|");
        for text in [
            format!("{origin}\n{sibling}"),
            format!("CLUSTER: b\n{sibling}\n\n{origin}"),
        ] {
            assert_eq!(job(&text).state, "RUNNING");
        }
    }

    #[test]
    fn nonsense_does_not_pass_for_an_empty_queue() {
        assert!(Listing::parse("").is_ok() && Listing::parse("down for maintenance").is_err());
    }
}
