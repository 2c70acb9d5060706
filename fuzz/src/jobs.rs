//! A job file. It is only read: nothing that it names is opened or run.

use std::path::{Component, Path};

use toml::{Table, Value};
use tower_ballast_replay::{ErrorKind, Job};

use crate::policies::assert_safe_to_print;

pub(crate) fn check(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    match Job::parse(&text, "/") {
        Ok(job) => {
            assert!(!job.name().contains('/') && stays_inside(job.name()));
            // Another reader may refuse a byte order mark or a lone carriage return.
            if let Ok(file) = text.parse::<Table>() {
                assert_sound(&file);
            }
            true
        }
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidJob);
            assert!(error.to_string().contains("error: "), "{error}");
            assert_safe_to_print(&error.to_string());
            false
        }
    }
}

/// No path leaves its folder, and the steps can be put in an order.
fn assert_sound(file: &Table) {
    let mut waiting: Vec<_> = file["steps"].as_table().unwrap().iter().collect();
    for (name, step) in &waiting {
        let paths = texts(step, "outputs").chain(texts(step, "code"));
        assert!(paths.chain([name.as_str()]).all(stays_inside));
    }
    let mut done = Vec::new();
    while !waiting.is_empty() {
        let is_ready = |step| texts(step, "after").all(|name| done.contains(&name));
        let next = waiting.iter().position(|(_, step)| is_ready(step));
        done.push(waiting.remove(next.expect("a step is ready")).0);
    }
}

fn texts<'a>(step: &'a Value, key: &str) -> impl Iterator<Item = &'a str> {
    let list = step.get(key).map(|list| list.as_array().unwrap());
    list.into_iter()
        .flatten()
        .map(|item| item.as_str().unwrap())
}

/// Whether a path names something below the folder that it starts from.
pub(crate) fn stays_inside(path: &str) -> bool {
    let depth = Path::new(path)
        .components()
        .try_fold(0_usize, |depth, part| match part {
            Component::Normal(_) => Some(depth + 1),
            Component::CurDir => Some(depth),
            Component::ParentDir => depth.checked_sub(1),
            Component::RootDir | Component::Prefix(_) => None,
        });
    depth > Some(0)
}
