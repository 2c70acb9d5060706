//! The policies of one folder, file, text or program.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::config::Config;
use super::environment::Environment;
use super::files;
use super::overlay::Overlay;
use super::problem::{PolicyError, Problem, Problems, excerpt};
use super::resolve::{Policy, Resolver};
use super::suggest::did_you_mean;

/// The checked policies of some services, with everything inherited. It holds no running state.
#[derive(Clone, Debug)]
pub struct PolicySet {
    policies: BTreeMap<String, Policy>,
    warnings: Vec<Problem>,
    /// `None` for a set that came from no file.
    pub(crate) origin: Option<Origin>,
}

/// Where a set was loaded from.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub(crate) path: PathBuf,
    pub(super) environment: Environment,
}

impl PolicySet {
    /// Checks each service's [`Config`], and applies this process's environment. The one named
    /// `defaults` is inherited by the others, like `defaults.toml`.
    pub fn new(
        services: impl IntoIterator<Item = (impl Into<String>, Config)>,
    ) -> Result<Self, PolicyError> {
        Self::new_with(services, &Environment::process())
    }

    /// [`new`](Self::new), with the given environment in place of the process's.
    pub fn new_with(
        services: impl IntoIterator<Item = (impl Into<String>, Config)>,
        environment: &Environment,
    ) -> Result<Self, PolicyError> {
        let configs = services.into_iter().map(|(name, it)| (name.into(), it));
        Self::of_configs(configs.collect(), environment, Problems::default())
    }

    pub(super) fn of_configs(
        configs: Vec<(String, Config)>,
        environment: &Environment,
        mut problems: Problems,
    ) -> Result<Self, PolicyError> {
        let mut defaults = Overlay::default();
        let mut services = Vec::new();
        let mut names = BTreeSet::new();
        for (name, config) in configs {
            if !names.insert(name.to_ascii_lowercase()) {
                let message = format!("there are two policies for `{}`", excerpt(&name));
                problems.push(Problem::error(message));
            }
            let overlay = Overlay::of_config(&name, &config, &mut problems);
            if name.eq_ignore_ascii_case(files::DEFAULTS) {
                defaults = overlay;
            } else {
                services.push((name, overlay));
            }
        }
        Self::resolve(&defaults, services, environment, problems)
    }

    /// Loads a folder, or one file with the `defaults.toml` beside it, and applies this process's
    /// environment. Each service is named after its file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, PolicyError> {
        Self::load_with(path, &Environment::process())
    }

    /// [`load`](Self::load), with the given environment in place of the process's.
    pub fn load_with(
        path: impl AsRef<Path>,
        environment: &Environment,
    ) -> Result<Self, PolicyError> {
        let path = path.as_ref();
        let metadata = path.metadata().map_err(|e| files::unreadable(path, &e))?;
        let is_folder = metadata.is_dir();
        let paths = if is_folder {
            folder_paths(path)?
        } else {
            files::with_defaults(path)
        };

        let mut problems = Problems::default();
        let mut defaults = Overlay::default();
        let mut services = Vec::new();
        for (index, path) in paths.iter().enumerate() {
            let name = files::service_name(path);
            let same_name =
                |other: &&PathBuf| files::service_name(other).eq_ignore_ascii_case(&name);
            if let Some(other) = paths[..index].iter().find(same_name) {
                let message = format!("has the same name as {}; keep one of them", other.display());
                problems.push(Problem::error(message).in_file(path, None));
            }
            let overlay = files::read(path, &mut problems)
                .map(|text| Overlay::parse(path, &text, &mut problems))
                .unwrap_or_default();
            if files::is_defaults(path) {
                defaults = overlay;
            } else {
                services.push((name, overlay));
            }
        }
        if is_folder {
            let names = services.iter().map(|(name, _)| name.as_str());
            environment.check_services(names, &mut problems);
        }
        let mut set = Self::resolve(&defaults, services, environment, problems)?;
        set.origin = Some(Origin {
            path: path.to_owned(),
            environment: environment.clone(),
        });
        Ok(set)
    }

    /// Reads the policy of the service `name` from TOML text, and applies this process's environment.
    pub fn parse(name: &str, toml: &str) -> Result<Self, PolicyError> {
        Self::parse_with(name, toml, &Environment::process())
    }

    /// [`parse`](Self::parse), with the given environment in place of the process's.
    pub fn parse_with(
        name: &str,
        toml: &str,
        environment: &Environment,
    ) -> Result<Self, PolicyError> {
        let path = Overlay::path_of(name);
        if toml.len() > files::MAX_FILE_BYTES {
            return Err(files::too_large(&path).into());
        }
        let mut problems = Problems::default();
        let service = (name.to_owned(), Overlay::parse(&path, toml, &mut problems));
        Self::resolve(&Overlay::default(), vec![service], environment, problems)
    }

    fn resolve(
        defaults: &Overlay,
        services: Vec<(String, Overlay)>,
        environment: &Environment,
        mut problems: Problems,
    ) -> Result<Self, PolicyError> {
        let resolver = Resolver::new(defaults, environment, &mut problems);
        let policies = services
            .into_iter()
            .filter_map(|(name, file)| {
                Some((name.clone(), resolver.resolve(name, file, &mut problems)?))
            })
            .collect();
        Ok(PolicySet {
            policies,
            warnings: problems.finish()?,
            origin: None,
        })
    }

    /// The policy of one service. The error for an unknown name lists the known ones.
    pub fn get(&self, name: &str) -> Result<&Policy, PolicyError> {
        self.policies.get(name).ok_or_else(|| {
            let known: Vec<_> = self.policies.keys().map(String::as_str).collect();
            let message = format!("there is no policy for the service `{}`", excerpt(name));
            Problem::error(message)
                .allowing(known.join(", "))
                .suggesting(did_you_mean(name, known))
                .into()
        })
    }

    /// Every policy, by name.
    pub fn iter(&self) -> impl Iterator<Item = &Policy> {
        self.policies.values()
    }

    /// What loaded, but is probably not what its author meant.
    pub fn warnings(&self) -> &[Problem] {
        &self.warnings
    }

    /// The files in `folder` that [`load`](Self::load) reads, by name.
    #[doc(hidden)]
    pub fn files_in(folder: impl AsRef<Path>) -> Result<Vec<PathBuf>, PolicyError> {
        let folder = folder.as_ref();
        files::list(folder).map_err(|error| files::unreadable(folder, &error).into())
    }
}

fn folder_paths(folder: &Path) -> Result<Vec<PathBuf>, PolicyError> {
    let paths = PolicySet::files_in(folder)?;
    if paths.iter().all(|path| files::is_defaults(path)) {
        let problem =
            Problem::error("holds no policy").suggesting(Some("add NAME.toml for each service"));
        return Err(problem.in_file(folder, None).into());
    }
    Ok(paths)
}
