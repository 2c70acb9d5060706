//! The packages, targets, features and tests that a cargo command or a manifest names.

use anyhow::{Context, Result, ensure};

use super::workspace::{self, Package, Target};

/// Options whose value names nothing in the workspace.
const OTHER_VALUES: &[&str] = &[
    "--git",
    "--path",
    "--manifest-path",
    "--profile",
    "--target",
    "--only",
];

pub(super) fn check(arguments: &[&str]) -> Result<()> {
    let mut words = arguments
        .iter()
        .copied()
        .skip_while(|word| word.starts_with('+'));
    let is_test = words.next() == Some("test");
    let (mut packages, mut wanted, mut features, mut filters) = (vec![], vec![], vec![], vec![]);
    while let Some(word) = words.next() {
        let mut value = || {
            words
                .next()
                .with_context(|| format!("{word} needs a value"))
        };
        match word {
            "--" if !is_test => break,
            "-p" | "--package" => packages.push(package(value()?)?),
            "--bench" | "--bin" | "--example" | "--test" => wanted.push((&word[2..], value()?)),
            "-F" | "--features" => features.extend(value()?.split(',')),
            _ if OTHER_VALUES.contains(&word) => drop(value()?),
            _ if is_test && !word.starts_with('-') => filters.extend(word.split("::")),
            _ => {}
        }
    }
    if packages.is_empty() {
        packages.extend(workspace::packages());
    }
    features
        .into_iter()
        .try_for_each(|name| feature(&packages, name))?;

    let mut targets: Vec<_> = packages
        .iter()
        .flat_map(|package| &package.targets)
        .collect();
    let is =
        |target: &Target, (kind, name): (&str, &str)| target.name == name && target.kind == [kind];
    for &(kind, name) in &wanted {
        ensure!(
            targets.iter().any(|target| is(target, (kind, name))),
            "no {kind} `{name}`"
        );
    }
    targets.retain(|target| wanted.is_empty() || wanted.iter().any(|&one| is(target, one)));
    for filter in filters {
        let mut files = workspace::files("rs")
            .filter(|file| targets.iter().any(|target| target.includes(file)));
        ensure!(
            files.any(|file| workspace::mentions(file, filter)),
            "no test matches `{filter}`"
        );
    }
    Ok(())
}

pub(super) fn check_dependencies(manifest: &str) -> Result<()> {
    let manifest: toml::Table = toml::from_str(manifest)?;
    let dependencies = manifest.get("dependencies").and_then(toml::Value::as_table);
    for (name, dependency) in dependencies.context("no [dependencies]")? {
        if name.contains("ballast") {
            let package = package(name)?;
            let features = dependency.get("features").and_then(toml::Value::as_array);
            for name in features.into_iter().flatten() {
                feature(&[package], name.as_str().context("a feature is a string")?)?;
            }
        }
    }
    Ok(())
}

fn package(name: &str) -> Result<&'static Package> {
    let found = workspace::packages()
        .iter()
        .find(|package| package.name == name);
    found.with_context(|| format!("no package `{name}`"))
}

fn feature(packages: &[&Package], name: &str) -> Result<()> {
    let is_found = packages
        .iter()
        .any(|package| package.features.contains_key(name));
    ensure!(is_found, "no feature `{name}`");
    Ok(())
}
