//! What is installed in a Python or conda environment, read from its folders.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

use super::Installation;

const VENV: &str = "pyvenv.cfg";
const CONDA: &str = "conda-meta";
/// Past this many files in one environment, its steps are not reused.
const MAX_FILES: usize = 1_000_000;

/// The folder of the environment that has `file` in its `bin`, or of the installation whose interpreter it is.
/// `file` may also be an environment's own folder, or its `bin`.
pub(super) fn prefix_of(file: &Path) -> Option<PathBuf> {
    let above = |file: &Path| file.parent()?.parent()?.canonicalize().ok();
    let is_environment = |it: &PathBuf| it.join(VENV).is_file() || it.join(CONDA).is_dir();
    if file.is_dir() {
        let folder = if file.ends_with("bin") {
            file.parent()?
        } else {
            file
        };
        return folder.canonicalize().ok().filter(is_environment);
    }
    // As it was named first, because a virtual environment's `python` is a link to its base's.
    above(file).filter(is_environment).or_else(|| {
        let real = file.canonicalize().ok()?;
        let is_python = real.file_name()?.as_bytes().starts_with(b"python");
        above(&real).filter(|prefix| is_python || is_environment(prefix))
    })
}

/// The folders that its packages are in. Installing or removing one changes one of them.
pub(super) fn library_folders(prefix: &Path, env: &BTreeMap<String, String>) -> Vec<PathBuf> {
    let config = fs::read_to_string(prefix.join(VENV)).ok();
    let setting = |key: &str| {
        let mut settings = config.as_ref()?.lines().filter_map(|it| it.split_once('='));
        Some(settings.find(|(name, _)| name.trim() == key)?.1.trim())
    };
    let mut prefixes = vec![prefix.to_owned()];
    let sees_base =
        setting("include-system-site-packages").is_some_and(|it| it.eq_ignore_ascii_case("true"));
    if config.is_none() || sees_base {
        let base = setting("home").and_then(|bin| Path::new(bin).parent());
        let base = base.unwrap_or(prefix);
        let home = env
            .get("HOME")
            .map(PathBuf::from)
            .or_else(std::env::home_dir);
        // Debian's pip installs below /usr/local for the interpreter in /usr.
        prefixes.extend([base.to_owned(), base.join("local")]);
        prefixes.extend(home.map(|home| home.join(".local")));
    }
    let libs = prefixes
        .iter()
        .flat_map(|prefix| ["lib", "lib64"].map(|lib| prefix.join(lib)));
    let versions = libs
        .flat_map(|lib| children(&lib))
        .filter(|it| name_of(it).starts_with("python"));
    let sites =
        versions.flat_map(|it| ["site-packages", "dist-packages"].map(|site| it.join(site)));
    let given = env
        .get("PYTHONPATH")
        .into_iter()
        .flat_map(std::env::split_paths);
    let mut folders: Vec<_> = (sites.chain(given).chain([prefix.join(CONDA)]))
        .filter(|folder| folder.is_absolute())
        .filter_map(|folder| folder.canonicalize().ok())
        .collect();
    folders.sort();
    folders.dedup();
    folders
}

/// With `files`, it also notices a library that was edited or rebuilt under the same version.
pub(super) fn installed(folders: &[PathBuf], files: bool) -> Installation {
    let (mut packages, mut sources) = (BTreeMap::<String, String>::new(), Vec::new());
    for path in folders.iter().flat_map(|folder| children(folder)) {
        if let Some((name, version)) = package(&path) {
            let versions = packages.entry(name).or_default();
            *versions = format!("{versions} {version}").trim().into();
        }
        sources.extend(editable_sources(&path));
    }
    Installation {
        packages,
        files: files.then(|| digest_of_files(folders, sources)),
    }
}

/// Reads `NAME-VERSION.dist-info`, the same with `.egg-info`, and conda's `NAME-VERSION-BUILD.json`.
fn package(path: &Path) -> Option<(String, String)> {
    let stem = path.file_stem()?.to_str()?;
    let name = match path.extension()?.to_str()? {
        "dist-info" | "egg-info" => stem.split('-').next()?,
        "json" if path.parent()?.ends_with(CONDA) => stem.rsplitn(3, '-').last()?,
        _ => return None,
    };
    Some((
        name.into(),
        stem[name.len()..].trim_start_matches('-').into(),
    ))
}

/// The folders elsewhere that a `.pth` file or an editable install (PEP 610) adds.
fn editable_sources(path: &Path) -> Vec<PathBuf> {
    let editable = || {
        let origin = fs::read(path.join("direct_url.json")).ok()?;
        let origin: serde_json::Value = serde_json::from_slice(&origin).ok()?;
        let url = origin["url"]
            .as_str()
            .filter(|_| origin["dir_info"]["editable"] == true)?;
        url::Url::parse(url).ok()?.to_file_path().ok()
    };
    match path.extension().and_then(|it| it.to_str()) {
        Some("pth") => {
            let text = fs::read_to_string(path).unwrap_or_default();
            let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
            let folders = lines.map(|line| path.with_file_name(line));
            folders.filter(|folder| folder.is_dir()).collect()
        }
        Some("dist-info") => Vec::from_iter(editable()),
        _ => Vec::new(),
    }
}

/// Outside `site-packages` only modules count, since a project's folder also has its data and outputs.
fn digest_of_files(folders: &[PathBuf], sources: Vec<PathBuf>) -> String {
    let is_site = |folder: &Path| name_of(folder).ends_with("-packages") || folder.ends_with(CONDA);
    let all = folders.iter().cloned().chain(sources);
    let mut open: Vec<_> = all.map(|folder| (is_site(&folder), folder)).collect();
    let (mut digest, mut count) = (Sha256::new(), 0);
    while let Some((takes_all, folder)) = open.pop() {
        for path in children(&folder) {
            count += 1;
            if count > MAX_FILES {
                return uuid::Uuid::new_v4().to_string();
            }
            let name = name_of(&path);
            let is_module = name.ends_with(".py") || name.ends_with(".so");
            match path.symlink_metadata() {
                _ if name == "__pycache__" || name.starts_with('.') => {}
                Ok(found) if found.is_dir() && !takes_all && is_ours(&path) => {}
                Ok(found) if found.is_dir() => open.push((takes_all, path)),
                Ok(_) if takes_all || is_module => {
                    let stamp = path
                        .metadata()
                        .map(|it| (it.len(), it.mtime(), it.mtime_nsec()));
                    digest.update(format!("{path:?} {:?}\n", stamp.ok()));
                }
                _ => {}
            }
        }
    }
    hex::encode(digest.finalize())
}

/// Whether it is a jobs folder or a place of releases, which every run adds to.
fn is_ours(folder: &Path) -> bool {
    folder.join("snapshots.lock").exists() || folder.join("history/000000000001.json").exists()
}

/// In order of name.
fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn name_of(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}
