//! Programs, packages and lock files: what reuse and a replay make of them.

use std::{fs, os::unix::fs::PermissionsExt};

use tower_ballast_replay::{ReplayOptions, Runner};

use crate::site::{Site, env, json, says, step};

const PACKAGES: &str = "venv/lib/python3.13/site-packages";

fn program(site: &Site, name: &str, script: &str) {
    site.write(name, format!("#!/bin/sh\n{script}\n"));
    fs::set_permissions(site.path(name), fs::Permissions::from_mode(0o755)).unwrap();
}

fn with_path(site: &Site, folders: &[&str]) -> Runner {
    let folders = folders
        .iter()
        .map(|name| site.path(name).display().to_string());
    let path = folders.chain([std::env::var("PATH").unwrap()]);
    site.runner
        .clone()
        .environment([("PATH", Vec::from_iter(path).join(":"))])
}

/// The layout of a virtual environment, whose interpreter is a stand-in that prints its one library.
fn venv(site: &Site) -> Runner {
    site.write("venv/pyvenv.cfg", "include-system-site-packages = false");
    site.write(&format!("{PACKAGES}/lib-1.0.dist-info/METADATA"), "");
    site.write(&format!("{PACKAGES}/lib.py"), "one");
    program(
        site,
        "venv/bin/python",
        &format!("cat '{}'/lib.py", site.path(PACKAGES).display()),
    );
    with_path(site, &["venv/bin"])
}

fn upgrade(site: &Site) {
    let info = |version| site.path(&format!("{PACKAGES}/lib-{version}.dist-info"));
    fs::rename(info("1.0"), info("2.0")).unwrap();
    site.write(&format!("{PACKAGES}/lib.py"), "two");
}

#[tokio::test]
async fn reuse_goes_by_the_programs_that_a_script_finds_and_not_by_the_text_of_path() {
    let site = Site::new().await;
    program(&site, "one/our-tool", "echo one");
    program(&site, "two/our-tool", "echo two");
    program(&site, "other/unrelated", "true");
    site.write("run.sh", "our-tool >out/o");
    let job = step("a", "sh run.sh", "code = ['run.sh']\noutputs = ['o']");
    let job = site.job(&format!("reuse = true\n{job}"));
    let run = async |path: &[&str]| {
        with_path(&site, path).run(&job).await.unwrap();
        (site.starts("a"), site.read("site/current/a/o"))
    };
    assert_eq!(run(&["one"]).await, (1, "one\n".into()));
    assert_eq!(run(&["other", "one", "two"]).await, (1, "one\n".into()));
    assert_eq!(run(&["two", "one"]).await, (2, "two\n".into()));
    program(&site, "two/our-tool", "echo TWO");
    assert_eq!(run(&["two"]).await, (3, "TWO\n".into()));
}

#[tokio::test]
async fn a_library_that_is_upgraded_or_edited_runs_again_only_the_steps_that_use_it() {
    let site = Site::new().await;
    let runner = venv(&site);
    site.write("source/mine.py", "1");
    site.write(
        &format!("{PACKAGES}/mine.pth"),
        site.path("source").to_str().unwrap(),
    );
    let steps = step("a", "python >out/o", "outputs = ['o']") + &step("b", "true", "");
    let job = site.job(&format!("reuse = true\n{steps}"));
    let run = async || {
        runner.run(&job).await.unwrap();
        (site.starts("a"), site.starts("b"))
    };
    assert_eq!(run().await, (1, 1));
    site.write(&format!("{PACKAGES}/__pycache__/lib.pyc"), "");
    site.write("source/notes.txt", "");
    assert_eq!(run().await, (1, 1));
    upgrade(&site);
    assert_eq!(run().await, (2, 1));
    site.write(&format!("{PACKAGES}/lib.py"), "patched");
    assert_eq!(
        (run().await, &*site.read("site/current/a/o")),
        ((3, 1), "patched")
    );
    site.write("source/mine.py", "edited");
    assert_eq!(run().await, (4, 1));
}

#[tokio::test]
async fn what_is_made_while_the_environment_changes_is_not_offered() {
    let site = Site::new().await;
    program(&site, "bin/our-tool", "echo old");
    let install =
        "[ $n != 1 ] || { cp $SITE/bin/our-tool $SITE/old; echo echo new >>$SITE/bin/our-tool; }";
    let steps = step("install", install, "effect = 'repeatable'")
        + &step(
            "a",
            "our-tool >out/o",
            "after = ['install']\noutputs = ['o']",
        );
    let job = site.job(&format!("reuse = true\n{steps}"));
    with_path(&site, &["bin"]).run(&job).await.unwrap();
    program(&site, "bin/our-tool", "echo old");
    with_path(&site, &["bin"]).run(&job).await.unwrap();
    assert_eq!(site.read("site/current/a/o"), "old\n");
}

#[tokio::test]
async fn a_replay_names_the_packages_programs_and_lock_files_that_differ() {
    let site = Site::new().await;
    let runner = venv(&site);
    site.write("venv/conda-meta/r-base-4.4.1-h1_0.json", "{}");
    let job =
        "lock_files = ['uv.lock']\n".to_owned() + &step("a", "python >out/o", "outputs = ['o']");
    let job = site.job(&job);
    says(
        runner.run(&job).await.unwrap_err(),
        &["lock file `uv.lock` is missing"],
    );
    site.write("uv.lock", "1");
    let run = runner.run(&job).await.unwrap();
    let told = json(&runner.story(run.run_id()).await.unwrap());
    assert!(
        told["steps"][0]["program"]
            .as_str()
            .unwrap()
            .ends_with("sh")
    );
    let replay = async || {
        runner
            .replay(run.run_id(), ReplayOptions::new("audit"))
            .await
            .unwrap()
    };
    assert_eq!(json(&replay().await)["environment_changes"], json(&[0; 0]));

    upgrade(&site);
    site.write("uv.lock", "2");
    fs::remove_dir_all(site.path("venv/conda-meta")).unwrap();
    program(&site, "venv/bin/python", "echo other");
    says(
        replay().await,
        &[
            "venv/bin/python has changed",
            "package `lib`",
            "1.0 -> 2.0",
            "package `r-base`",
            "4.4.1-h1_0 -> missing",
            "lock file `uv.lock` has changed",
        ],
    );
}

#[tokio::test]
async fn another_lock_file_runs_every_step_again() {
    let site = Site::new().await;
    let job = format!(
        "reuse = true\nlock_files = ['renv.lock']\n{}",
        step("a", "true", "")
    );
    for version in ["1", "1", "2"] {
        site.write("renv.lock", version);
        site.run(&job).await;
    }
    assert_eq!(site.starts("a"), 2);
}

#[tokio::test]
async fn an_environment_that_is_reached_through_a_variable_counts() {
    for (variable, folder, script) in [
        ("VIRTUAL_ENV", "venv", "$VIRTUAL_ENV/bin/python"),
        (
            "CONDA_PREFIX",
            "venv",
            "$(printenv CONDA_PREFIX)/bin/python",
        ),
        ("HOME", "", "\"$HOME\"/venv/bin/python"),
        ("HOME", "", "${HOME:?}/venv/bin/python"),
        ("HOME", "", "~/venv/bin/python"),
        ("HOME", "", "PATH=$HOME/venv/bin:$PATH; ${P:-pyth}on"),
        ("HOME", "", "$HOME/wrapper"),
    ] {
        let site = Site::new().await;
        venv(&site);
        program(&site, "wrapper", "exec $HOME/venv/bin/python");
        let value = site.path(folder).display().to_string();
        let runner = site.runner.clone().environment(env(&[(variable, &value)]));
        let step = step("a", &format!("{script} >out/o"), "outputs = ['o']");
        let job = site.job(&format!("reuse = true\nenv = ['{variable}']\n{step}"));
        let run = async || {
            runner.run(&job).await.unwrap();
            (site.starts("a"), site.read("site/current/a/o"))
        };
        run().await;
        assert_eq!(run().await, (1, "one".into()), "{script}");
        upgrade(&site);
        assert_eq!(run().await, (2, "two".into()), "{script}");
    }
}
