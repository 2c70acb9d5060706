//! Finding the programs that each step may call, without running anything.
//!
//! A step's command is often only `sh run.sh`. So every word of its command, its code and the job's
//! variables is looked up as a program. A word that only happens to name one costs at most a rerun.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Environment, Program, python,
    words::{expanded_words, words},
};
use crate::{
    blobs::{Blob, digest_file},
    cache::{Cache, Stamp},
    inputs::Plan,
    job::Action,
};

/// How much of each file of code is searched for words.
const MAX_CODE_BYTES: u64 = 1 << 20;
/// The same for a program that is a script. It is enough for its `#!` line, or for a whole wrapper.
const MAX_SCRIPT_BYTES: u64 = 2 << 10;
/// A larger program is known by its size and time.
const MAX_HASHED_BYTES: u64 = 256 << 20;
/// What a step is told that is never the same in two runs.
const PER_RUN: [&str; 3] = ["BALLAST_RUN_ID", "BALLAST_ATTEMPT", "BALLAST_DEADLINE"];

/// Words that name programs, the folders of installations, and variables of [`PER_RUN`].
type Names = BTreeSet<String>;

/// The environment of a job, and which part of it each step uses.
pub(crate) struct Survey {
    pub(crate) environment: Arc<Environment>,
    uses: HashMap<String, Names>,
    /// For each name, the paths that change when it does, as they were.
    watched: HashMap<String, Vec<(PathBuf, Option<Stamp>)>>,
}

impl Survey {
    /// It blocks. `locate` says where a file of the job's code can be read.
    pub(crate) fn take(
        plan: &Plan,
        job_folder: &Path,
        cache: &Cache,
        locate: impl Fn(&str, &Blob) -> PathBuf,
    ) -> Self {
        let mut search = Search::new(plan, cache);
        let mut common = Names::new();
        for (_, value) in plan.env.iter().filter(|(name, _)| *name != "PATH") {
            search.add(value, &mut common);
            search.look_up(value, &mut common);
        }
        for name in &plan.job.lock_files {
            let path = job_folder.join(name);
            search.watch(name, &path);
            let found = digest_file(&path).map(|blob| (name.clone(), blob.sha256));
            search.environment.lock_files.extend(found);
            common.insert(name.clone());
        }
        let mut in_code = HashMap::new();
        for (path, frozen) in &plan.code {
            let names: &mut Names = in_code.entry(path).or_default();
            for (name, blob) in frozen.under(path) {
                search.look_up(&start_of(&locate(&name, &blob), MAX_CODE_BYTES), names);
            }
        }
        let mut uses = HashMap::new();
        for (name, step) in &plan.job.steps {
            let Action::Run(command) = &step.action else {
                continue;
            };
            let mut names = common.clone();
            names.extend(step.code.iter().flat_map(|path| in_code[path].clone()));
            for argument in command {
                // As a whole too, since a program's path may have spaces.
                search.add(argument, &mut names);
                search.look_up(argument, &mut names);
            }
            uses.insert(name.clone(), names);
        }
        Self {
            environment: Arc::new(search.environment),
            uses,
            watched: search.watched,
        }
    }

    /// What the step uses of `environment`, which is this survey's own or an earlier one.
    pub(crate) fn used_by(&self, step: &str, environment: &Environment) -> Environment {
        environment.part(self.uses.get(step).unwrap_or(&Names::new()))
    }

    /// A variable that differs in each run, and that the step's command or code names.
    pub(crate) fn per_run_variable_of(&self, step: &str) -> Option<&'static str> {
        let names = self.uses.get(step)?;
        PER_RUN.into_iter().find(|name| names.contains(*name))
    }

    /// Whether nothing that the step uses has been replaced or installed since the survey.
    pub(crate) fn still_holds_for(&self, step: &str) -> bool {
        let names = self.uses.get(step).into_iter().flatten();
        let mut watched = names.filter_map(|name| self.watched.get(name)).flatten();
        watched.all(|(path, then)| Stamp::of(path).ok() == *then)
    }
}

struct Search<'a> {
    plan: &'a Plan,
    cache: &'a Cache,
    /// The folders of `PATH` that have each name, in order.
    on_path: HashMap<String, Vec<PathBuf>>,
    /// What each word that names a file leads to directly.
    leads_to: HashMap<String, Vec<String>>,
    environment: Environment,
    watched: HashMap<String, Vec<(PathBuf, Option<Stamp>)>>,
}

impl<'a> Search<'a> {
    fn new(plan: &'a Plan, cache: &'a Cache) -> Self {
        let mut on_path = HashMap::<_, Vec<_>>::new();
        // Without a PATH, the C library and the shell look here.
        let folders = plan
            .env
            .get("PATH")
            .map_or("/usr/local/bin:/usr/bin:/bin", String::as_str);
        // A relative folder is in the attempt's own, where all is frozen.
        for folder in std::env::split_paths(folders).filter(|folder| folder.is_absolute()) {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                if let Ok(name) = entry.file_name().into_string() {
                    on_path.entry(name).or_default().push(entry.path());
                }
            }
        }
        Self {
            plan,
            cache,
            on_path,
            leads_to: HashMap::new(),
            environment: Environment::default(),
            watched: HashMap::new(),
        }
    }

    fn look_up(&mut self, text: &str, names: &mut Names) {
        words(text).for_each(|word| self.add(word, names));
        for word in expanded_words(text, &self.plan.env) {
            self.add(&word, names);
        }
        let per_run = PER_RUN.into_iter().filter(|name| text.contains(*name));
        names.extend(per_run.map(String::from));
    }

    /// Adds the program that `word` names, if any, and all that it leads to.
    fn add(&mut self, word: &str, names: &mut Names) {
        if !self.may_name_a_file(word) {
            return;
        }
        let mut open = vec![word.to_owned()];
        while let Some(word) = open.pop() {
            if !self.leads_to.contains_key(&word) {
                let next = self.examine(&word);
                self.leads_to.insert(word.clone(), next);
            }
            let is_known = self.watched.contains_key(&word);
            if (is_known || !self.leads_to[&word].is_empty()) && names.insert(word.clone()) {
                open.extend_from_slice(&self.leads_to[&word]);
            }
        }
    }

    fn may_name_a_file(&self, word: &str) -> bool {
        // What follows a URL's scheme starts with two slashes.
        (word.starts_with('/') && !word.starts_with("//")) || self.on_path.contains_key(word)
    }

    /// Records what `word` names. Gives its installation, and the words of a script.
    fn examine(&mut self, word: &str) -> Vec<String> {
        let is_program = |path: &&PathBuf| {
            fs::metadata(path).is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0)
        };
        let places = (self.on_path.get(word).cloned()).unwrap_or_else(|| vec![word.into()]);
        let Some(path) = places.iter().find(is_program) else {
            // It may be an environment's folder, its `bin`, or its `bin/activate`.
            let path = Some(Path::new(word)).filter(|path| path.is_absolute() && path.exists());
            return Vec::from_iter(path.and_then(|path| self.installation_of(path)));
        };
        self.watch(word, path);
        let real = path.canonicalize().unwrap_or_else(|_| path.clone());
        let program = Program {
            path: real.to_string_lossy().into(),
            digest: self.digest(&real),
        };
        self.environment.programs.insert(word.into(), program);
        let script = Some(start_of(&real, MAX_SCRIPT_BYTES)).filter(|it| it.starts_with("#!"));
        let script = script.unwrap_or_default();
        let code = script
            .lines()
            .filter(|line| line.starts_with("#!") || !line.trim_start().starts_with('#'));
        let mut next: Vec<_> = code
            .flat_map(|line| {
                words(line)
                    .map(String::from)
                    .chain(expanded_words(line, &self.plan.env))
            })
            .filter(|word| self.may_name_a_file(word))
            .collect();
        next.extend(self.installation_of(path));
        next
    }

    fn digest(&self, program: &Path) -> String {
        let Ok(found) = fs::metadata(program) else {
            return String::new();
        };
        let is_hashed = found.len() <= MAX_HASHED_BYTES && program.to_str().is_some();
        let hashed = is_hashed.then(|| self.cache.digest_program(program).ok());
        hashed.flatten().unwrap_or_else(|| {
            format!(
                "{} bytes at {}.{:09}",
                found.len(),
                found.mtime(),
                found.mtime_nsec()
            )
        })
    }

    /// Records the Python or conda environment that `path` belongs to, and gives its folder.
    fn installation_of(&mut self, path: &Path) -> Option<String> {
        let prefix = python::prefix_of(path)?;
        let name = prefix.to_string_lossy().into_owned();
        if !self.environment.installations.contains_key(&name) {
            let folders = python::library_folders(&prefix, &self.plan.env);
            for folder in &folders {
                self.watch(&name, folder);
            }
            let installation = python::installed(&folders, self.plan.job.reuse);
            self.watched.entry(name.clone()).or_default();
            self.environment
                .installations
                .insert(name.clone(), Arc::new(installation));
        }
        Some(name)
    }

    fn watch(&mut self, name: &str, path: &Path) {
        let watched = self.watched.entry(name.into()).or_default();
        watched.push((path.into(), Stamp::of(path).ok()));
    }
}

/// The start of a text file, and nothing of any other.
fn start_of(path: &Path, limit: u64) -> String {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes)) {
        Ok(_) if !bytes.contains(&0) => String::from_utf8_lossy(&bytes).into_owned(),
        _ => String::new(),
    }
}
