//! Freezing what a run reads, and getting the same bytes back later.

mod multihash;
mod stac;

use std::{collections::BTreeMap, path::Path};

use serde::{Deserialize, Serialize};

pub(crate) use self::stac::{Identity, Item, MAX_ITEM_BYTES, without_bom};
use crate::{
    blobs::{Blob, Blobs, Contents, Originals, blocking, digest_of, timeless},
    cache::Cache,
    error::{Error, ErrorKind, Result},
    files::{CLUTTER, join, list},
    job::{Input, Source, Spec},
    remote::Remotes,
};

const ITEM_FILE: &str = "item.json";

/// A job with everything that it reads pinned by digest.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) job: Spec,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) platform: String,
    pub(crate) inputs: BTreeMap<String, Frozen>,
    /// By path in the job's folder.
    pub(crate) code: BTreeMap<String, Frozen>,
}

/// One input, model or piece of code.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Frozen {
    /// By name below the input. A lone file has the empty name.
    pub(crate) files: BTreeMap<String, Pinned>,
    pub(crate) stac: Option<Identity>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) empty_folders: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Pinned {
    pub(crate) blob: Blob,
    pub(crate) origin: Source,
}

impl Frozen {
    /// A lone file's SHA-256, or that of a listing of the files.
    pub(crate) fn digest(&self) -> String {
        match self.files.get("") {
            Some(file) => file.blob.sha256.clone(),
            None => digest_of(&timeless(&self.under("").collect())),
        }
    }

    pub(crate) fn local(source: &Source, contents: Contents) -> Self {
        let pin = |(name, blob): (String, Blob)| {
            let origin = below(source, &name);
            (name, Pinned { blob, origin })
        };
        Self {
            files: contents.files.into_iter().map(pin).collect(),
            stac: None,
            empty_folders: contents.empty_folders,
        }
    }

    pub(crate) fn contents(&self) -> Contents {
        Contents {
            files: self.under("").collect(),
            empty_folders: self.empty_folders.clone(),
        }
    }

    pub(crate) fn under(&self, base: &str) -> impl Iterator<Item = (String, Blob)> {
        self.files
            .iter()
            .map(move |(name, file)| (join(base, name), file.blob.clone()))
    }
}

impl Plan {
    /// It holds nothing of `env` but what the job records, and no signature of an address.
    pub(crate) fn new(
        job: &Spec,
        env: &BTreeMap<String, String>,
        mut inputs: BTreeMap<String, Frozen>,
        code: BTreeMap<String, Frozen>,
    ) -> Self {
        let mut env = env.clone();
        env.retain(|name, _| name == "PATH" || job.env.contains(name));
        for file in inputs.values_mut().flat_map(|it| it.files.values_mut()) {
            file.origin.redact();
        }
        Self {
            job: job.redacted(),
            env,
            platform: platform(),
            inputs,
            code,
        }
    }

    /// The inputs and code of one step, or of all, each as messages name it.
    pub(crate) fn pinned(&self, step: Option<&str>) -> Vec<(String, &Frozen)> {
        let (inputs, code): (Vec<_>, Vec<_>) = match step.map(|name| &self.job.steps[name]) {
            Some(step) => (step.inputs.iter().collect(), step.code.iter().collect()),
            None => (self.inputs.keys().collect(), self.code.keys().collect()),
        };
        let inputs = inputs
            .into_iter()
            .map(|name| (self.job.inputs[name].label(name), &self.inputs[name]));
        inputs
            .chain(
                code.into_iter()
                    .map(|path| (format!("code `{path}`"), &self.code[path])),
            )
            .collect()
    }

    pub(crate) fn code_of(&self, step: &str) -> Contents {
        let mut code = Contents::default();
        for path in &self.job.steps[step].code {
            code.add(path, &self.code[path].contents());
        }
        code
    }
}

pub(crate) fn platform() -> String {
    format!("{}-{}", std::env::consts::ARCH, std::env::consts::OS)
}

/// Moves bytes from their sources into the snapshots.
pub(crate) struct Freezer<'a> {
    pub(crate) blobs: &'a Blobs,
    pub(crate) remotes: &'a Remotes,
    pub(crate) job_folder: &'a Path,
    /// With it, local files that have not changed are not read.
    pub(crate) cache: Option<&'a Cache>,
}

impl Freezer<'_> {
    pub(crate) async fn plan(&self, job: &Spec, env: &BTreeMap<String, String>) -> Result<Plan> {
        let (mut inputs, mut code) = (BTreeMap::new(), BTreeMap::new());
        for (name, input) in &job.inputs {
            inputs.insert(
                name.clone(),
                self.input(input)
                    .await
                    .map_err(|error| error.about(input.label(name)))?,
            );
        }
        for path in job.steps.values().flat_map(|step| &step.code) {
            if !code.contains_key(path) {
                let frozen = self.files(&Source::Path(path.clone()), CLUTTER).await;
                code.insert(
                    path.clone(),
                    frozen.map_err(|error| error.about(format_args!("code `{path}`")))?,
                );
            }
        }
        Ok(Plan::new(job, env, inputs, code))
    }

    async fn input(&self, input: &Input) -> Result<Frozen> {
        let frozen = if input.stac {
            self.item(&input.source).await?
        } else {
            self.files(&input.source, &[]).await?
        };
        let found = frozen
            .files
            .get(ITEM_FILE)
            .filter(|_| input.stac)
            .map_or_else(|| frozen.digest(), |item| item.blob.sha256.clone());
        match &input.sha256 {
            Some(wanted) if *wanted != found => Err(changed(&input.source, &found, wanted)),
            _ => Ok(frozen),
        }
    }

    async fn files(&self, source: &Source, skip: &'static [&str]) -> Result<Frozen> {
        if let Some(local) = self.local_files(source, skip).await? {
            return Ok(Frozen::local(source, local));
        }
        let listed = Box::pin(self.remotes.list(source)).await?;
        let mut frozen = Frozen::default();
        for (name, origin) in listed {
            frozen.files.insert(
                name,
                Pinned {
                    blob: self.fetch(&origin).await?,
                    origin,
                },
            );
        }
        Ok(frozen)
    }

    async fn item(&self, source: &Source) -> Result<Frozen> {
        let file = Pinned {
            blob: self.fetch(source).await?,
            origin: source.clone(),
        };
        let item = self.read_item(&file).await?;
        let mut files = BTreeMap::from([(ITEM_FILE.to_owned(), file)]);
        for (key, asset) in item.assets {
            let about = |error: Error| error.about(format_args!("asset `{key}`"));
            let blob = self.fetch(&asset.source).await.map_err(about)?;
            let (fetched, path) = (blob.clone(), self.blobs.path(&blob));
            if !blocking(move || asset.checksum.matches(&fetched, &path)).await? {
                return Err(about(Error::refused(format_args!(
                    "{} has changed: it does not match its `file:checksum`; restore it, or issue a new version of the item",
                    asset.source
                ))));
            }
            files.insert(
                join("assets", &key),
                Pinned {
                    blob,
                    origin: asset.source,
                },
            );
        }
        Ok(Frozen {
            files,
            stac: Some(item.identity),
            empty_folders: Vec::new(),
        })
    }

    async fn read_item(&self, file: &Pinned) -> Result<Item> {
        Item::check_size(file.blob.size)?;
        let (blobs, file) = (self.blobs.clone(), file.clone());
        blocking(move || {
            Item::parse(&blobs.read(&file.blob)?, &file.origin).map_err(Error::refused)
        })
        .await
    }

    /// Applies today's rules for STAC items to a frozen input.
    pub(crate) async fn validate(&self, frozen: &Frozen) -> Result<()> {
        match frozen
            .files
            .get(ITEM_FILE)
            .filter(|_| frozen.stac.is_some())
        {
            Some(file) => self.read_item(file).await.map(drop),
            None => Ok(()),
        }
    }

    /// Snapshots all that is at a source, if it is local.
    async fn local_files(
        &self,
        source: &Source,
        skip: &'static [&str],
    ) -> Result<Option<Contents>> {
        let Some((top, within)) = source.place(self.job_folder) else {
            return Ok(None);
        };
        let (blobs, cache, within) = (self.blobs.clone(), self.cache.cloned(), within.to_owned());
        blocking(move || {
            let contents = list(&top, &within, skip)?.hashed(|paths| match cache {
                Some(cache) => cache.put_files(&top, paths),
                None => blobs.put_files(paths, Originals::Stay),
            });
            contents.map(Some)
        })
        .await
    }

    async fn fetch(&self, source: &Source) -> Result<Blob> {
        match self.local_files(source, &[]).await? {
            Some(mut local) => (local.files)
                .remove("")
                .ok_or_else(|| Error::refused(format_args!("{source} is a folder, not a file"))),
            None => Box::pin(self.remotes.fetch(source, self.blobs)).await,
        }
    }

    /// Verifies the snapshots of an input, and fetches any that is damaged from where it came.
    /// With `anew`, remote files are fetched whatever the state of their snapshots.
    pub(crate) async fn restore(&self, frozen: &Frozen, anew: bool) -> Result<()> {
        for Pinned { blob, origin } in frozen.files.values() {
            let (blobs, wanted) = (self.blobs.clone(), blob.clone());
            let damage = match blocking(move || blobs.verify(&wanted)).await {
                Ok(()) if origin.is_local() || origin.is_redacted() || !anew => continue,
                Ok(()) => String::new(),
                Err(error) => format!("{error}, and "),
            };
            let fetched = match origin.is_redacted() {
                true => Err(Error::refused("its address's signature was not recorded")),
                false => self.fetch(origin).await,
            };
            let problem = match fetched {
                Ok(found) if found.sha256 == blob.sha256 => continue,
                Ok(_) => format!("{origin} has changed since the run"),
                Err(error) if error.kind() == ErrorKind::Refused => error.to_string(),
                Err(error) => return Err(error),
            };
            return Err(Error::refused(format_args!(
                "{damage}{problem}; put back the content with SHA-256 {}, or start a new run",
                blob.sha256
            )));
        }
        Ok(())
    }
}

pub(crate) fn changed(source: &Source, found: &str, wanted: &str) -> Error {
    Error::refused(format_args!(
        "{source} has changed: its SHA-256 is {found}, not {wanted}; restore it, or pin the new digest"
    ))
}

fn below(source: &Source, name: &str) -> Source {
    match source {
        Source::Path(path) => Source::Path(join(path, name)),
        Source::File(path) if !name.is_empty() => Source::File(path.join(name)),
        other => other.clone(),
    }
}
