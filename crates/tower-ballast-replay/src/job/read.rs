//! The top of a job file, and its inputs and models.

use std::{collections::BTreeMap, path::Path};

use tower_ballast::credential::{self, Secrecy};
use tower_ballast::policy::{
    Problem,
    reading::{self, Problems},
};

use super::{
    Consent, Input, Model, Source, Spec, Target, Values,
    fields::{Field, JobField},
    params::Params,
    relative_path, steps,
};
use crate::blobs::is_sha256;

pub(crate) fn file(path: &Path, problems: &mut Problems) -> Option<Spec> {
    let mut spec = text(
        &reading::read(path, problems)?,
        path,
        &Values::new(),
        problems,
    )?;
    spec.file = path
        .file_name()
        .filter(|name| name.to_str().is_some())
        .map(|name| spec.folder.join(name));
    Some(spec)
}

/// The result is sound only if no error was reported.
pub(super) fn text(
    text: &str,
    path: &Path,
    given: &Values,
    problems: &mut Problems,
) -> Option<Spec> {
    reading::read_toml(path, text, problems, |job| spec(job, text, path, given))
}

fn spec(job: &Field<'_>, text: &str, path: &Path, given: &Values) -> Option<Spec> {
    job.only(&[
        "name",
        "env",
        "secrets",
        "inputs",
        "models",
        "steps",
        "retry",
        "publish",
        "consent",
        "params",
        "reuse",
        "lock_files",
    ]);
    let folder = match Path::new(".").join(path).with_file_name("").canonicalize() {
        Ok(folder) if folder.to_str().is_some() => folder,
        Ok(_) => return job.refuse("the path of its folder is not UTF-8"),
        Err(error) => return job.refuse(format!("its folder cannot be read: {error}")),
    };
    let name = job
        .require("name")
        .and_then(|field| field.word().inspect(|name| field.check_name(name)));
    let secrets = job.set("secrets", variable);
    let env = job.set("env", |field| recorded_variable(field, &secrets));
    let params = Params::read(job, given);
    let inputs = inputs(job, &params);
    let (steps, order) = steps::read(job, &params).unwrap_or_default();
    let publish = job.get("publish").and_then(|publish| {
        publish.only(&["to"]);
        params.place(&publish.require("to")?, |to| Target::parse(to, &folder))
    });
    let consent = job.get("consent").and_then(|field| consent(&field));
    let reuse = job.get("reuse").and_then(|field| field.boolean());
    let (params, missing) = params.into_parts();
    Some(Spec {
        name: name?,
        folder,
        file: None,
        text: text.into(),
        env,
        secrets,
        inputs,
        steps,
        order,
        publish,
        consent,
        reuse: reuse.unwrap_or_default(),
        params,
        lock_files: job.set("lock_files", Field::word),
        missing,
    })
}

fn variable(field: &Field<'_>) -> Option<String> {
    field.parsed(|name| match name.contains(['=', ' ']) {
        true => Err("give only the variable's name; its value comes from the environment".into()),
        false => Ok(name.to_owned()),
    })
}

fn recorded_variable(field: &Field<'_>, secrets: &[String]) -> Option<String> {
    let name = variable(field)?;
    if secrets.contains(&name) {
        return field.refuse(format!("`{name}` is also in `secrets`; list it once"));
    }
    if credential::variable(&name, b"") != Secrecy::Ordinary {
        let warning = Problem::warning(format!(
            "`{name}` may be a credential, so it is treated as a secret and not recorded"
        ));
        field.report(warning.suggesting(Some("list it in `secrets`, or else rename it")));
    }
    Some(name)
}

fn consent(field: &Field<'_>) -> Option<Consent> {
    field.only(&["subjects", "purpose"]);
    field.require("subjects")?;
    let subjects = field.set("subjects", Field::word);
    if subjects.is_empty() {
        return field.refuse("`subjects` names nobody");
    }
    Some(Consent {
        subjects,
        purpose: field.get("purpose").and_then(|purpose| purpose.word()),
    })
}

fn inputs(job: &Field<'_>, params: &Params) -> BTreeMap<String, Input> {
    let mut inputs = BTreeMap::new();
    for field in job.get("inputs").iter().flat_map(Field::named) {
        field.only(&["path", "uri", "stac", "sha256"]);
        inputs.extend(input(&field, params).map(|input| (field.name.to_owned(), input)));
    }
    for field in job.get("models").iter().flat_map(Field::named) {
        field.only(&["path", "uri", "sha256", "version", "provenance"]);
        field.require("sha256");
        let [version, provenance] = ["version", "provenance"].map(|key| field.require(key)?.word());
        let model = version.zip(provenance).map(|(version, provenance)| Model {
            version,
            provenance,
        });
        if let Some(input) = input(&field, params)
            && inputs
                .insert(field.name.to_owned(), Input { model, ..input })
                .is_some()
        {
            field.report(Problem::error("an input has the same name"));
        }
    }
    inputs
}

fn input(field: &Field<'_>, params: &Params) -> Option<Input> {
    let sha256 = field.get("sha256").and_then(|digest| {
        params.place(&digest, |text| {
            match text.trim().trim_start_matches("sha256:") {
                hex if is_sha256(hex) => Ok(hex.to_ascii_lowercase()),
                _ => Err("a SHA-256 has 64 hexadecimal digits".into()),
            }
        })
    });
    let local = |path: &str| match relative_path(path) {
        _ if path.contains("://") => Err("this is a URI; name it with `uri`".into()),
        Ok(path) => Ok(Source::Path(path)),
        Err(why) => Err(format!(
            "{why}; to read outside the job's folder, write uri = \"file:///...\""
        )),
    };
    let remote = |uri: &str| Source::from_uri(uri, field.get("sha256").is_some());
    let (source, stac) = match ["path", "uri", "stac"].map(|key| field.get(key)) {
        [Some(path), None, None] => (params.place(&path, local)?, false),
        [None, Some(uri), None] => (params.place(&uri, remote)?, false),
        [None, None, Some(item)] => (
            params.place(&item, |at| {
                if at.contains("://") {
                    remote(at)
                } else {
                    local(at)
                }
            })?,
            true,
        ),
        [None, None, None] => return field.refuse("say where it is, with `path`, `uri` or `stac`"),
        _ => return field.refuse("is ambiguous; give only one of `path`, `uri` and `stac`"),
    };
    Some(Input {
        source,
        stac,
        sha256,
        model: None,
    })
}
