//! What the checkout holds.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde::Deserialize;

#[derive(Deserialize)]
struct Metadata {
    workspace_root: PathBuf,
    packages: Vec<Package>,
}

#[derive(Deserialize)]
pub(super) struct Package {
    pub(super) name: String,
    pub(super) features: serde_json::Map<String, serde_json::Value>,
    pub(super) targets: Vec<Target>,
}

#[derive(Deserialize)]
pub(super) struct Target {
    pub(super) name: String,
    pub(super) kind: Vec<String>,
    src_path: PathBuf,
}

static METADATA: LazyLock<Metadata> = LazyLock::new(|| {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--no-deps", "--offline", "--format-version=1"])
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
});

static FILES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let (mut folders, mut files) = (vec![root().to_owned()], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            let (name, path) = (entry.file_name(), entry.path());
            let is_hidden = name.to_string_lossy().starts_with('.') && name != ".ci";
            if !entry.file_type().unwrap().is_dir() {
                files.push(path);
            } else if !is_hidden && name != "target" && !path.join("CACHEDIR.TAG").exists() {
                folders.push(path);
            }
        }
    }
    files.sort();
    files
});

pub(super) fn root() -> &'static Path {
    &METADATA.workspace_root
}

pub(super) fn packages() -> &'static [Package] {
    &METADATA.packages
}

/// Scripts have the extension `""`.
pub(super) fn files(extension: &str) -> impl Iterator<Item = &'static Path> {
    let files = FILES.iter().map(PathBuf::as_path);
    files.filter(move |file| file.extension().unwrap_or_default() == extension)
}

/// Leaves out this check, whose own test names things that do not exist.
pub(super) fn mentions(file: &Path, word: &str) -> bool {
    !file.parent().unwrap().ends_with("cli/manual")
        && fs::read_to_string(file).is_ok_and(|text| text.contains(word))
}

pub(super) fn is_compiled(file: &Path) -> bool {
    let mut targets = packages().iter().flat_map(|package| &package.targets);
    targets.any(|target| target.includes(file))
}

impl Target {
    /// A target that has a folder to itself is taken to include every Rust file there.
    pub(super) fn includes(&self, file: &Path) -> bool {
        let has_folder = self.src_path.ends_with("main.rs") || self.src_path.ends_with("lib.rs");
        let is_rust = file.extension().is_some_and(|extension| extension == "rs");
        file == self.src_path
            || (has_folder && is_rust && file.starts_with(self.src_path.parent().unwrap()))
    }
}
