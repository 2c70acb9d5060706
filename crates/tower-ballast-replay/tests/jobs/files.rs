//! What survives of a file besides its content, between steps and into a release.

use std::{
    fs,
    os::unix::fs::{FileExt, PermissionsExt},
};

use tower_ballast_replay::{Cleanup, State};

use crate::site::{Site, json, says, step};

#[tokio::test]
async fn programs_empty_folders_and_times_reach_the_next_step_and_the_release_also_when_reused() {
    let site = Site::new().await;
    fs::create_dir_all(site.path("data/empty")).unwrap();
    let build = "mkdir -p out/none out/d/empty; echo exit >out/d/tool; chmod +x out/d/tool; \
                 echo >out/d/z.bam; echo >out/d/a.bai; touch -t 202001010000 out/d/z.bam";
    let check = "[ -d in/a/none -a -d in/a/d/empty -a -d in/data/empty -a -x in/a/d/tool ] && \
                 [ in/a/d/a.bai -nt in/a/d/z.bam ]";
    let job = "reuse = true\ninputs.data.path = 'data'\n".to_owned()
        + &step("a", build, "outputs = ['none', 'd']")
        + &step(
            "b",
            check,
            "after = ['a']\ninputs = ['data']\neffect = 'capture'",
        );
    let first = site.run(&job).await;
    for _ in 0..2 {
        assert_eq!(site.run(&job).await.state(), State::Complete);
    }
    assert_eq!(site.starts("a"), 1);
    let found = |name| site.path("site/current/a").join(name).metadata().unwrap();
    assert!(found("none").is_dir() && found("d/empty").is_dir());
    assert_ne!(found("d/tool").permissions().mode() & 0o100, 0);
    assert!(found("d/a.bai").modified().unwrap() > found("d/z.bam").modified().unwrap());

    site.runner.gc(Cleanup::default().keep(1)).await.unwrap();
    assert!(!site.path("site/releases").join(first.run_id()).exists());
}

#[tokio::test]
async fn a_reused_index_is_not_older_than_data_that_was_made_again() {
    let site = Site::new().await;
    let job = "reuse = true\n".to_owned()
        + &step(
            "data",
            "echo same >out/o",
            "outputs = ['o']\neffect = 'capture'",
        )
        + &step(
            "index",
            "echo i >out/o",
            "outputs = ['o']\nafter = ['data']",
        );
    site.run(&job).await;
    site.run(&job).await;
    let time = |name| site.path(name).metadata().unwrap().modified().unwrap();
    assert_eq!(site.starts("index"), 1);
    assert!(time("site/current/index/o") >= time("site/current/data/o"));
}

#[tokio::test]
async fn editing_a_large_reused_file_damages_no_other_release() {
    let site = Site::new().await;
    let large = step("a", "head -c 16777216 /dev/zero >out/o", "outputs = ['o']");
    let job = format!("reuse = true\n{large}");
    let first = site.run(&job).await;
    site.run(&job).await;
    let current = site.path("site/current/a/o");
    let edited = fs::File::options().write(true).open(current).unwrap();
    edited.write_all_at(b"x", 7).unwrap();
    assert_eq!(site.errors(&first).await, "");
}

#[tokio::test]
async fn what_outputs_does_not_list_is_named() {
    let site = Site::new().await;
    let script = "mkdir out/d out/tmp; touch out/d/f out/maps/a.shp out/maps/a.dbf out/tmp/1";
    let run = site
        .run(&step("a", script, "outputs = ['d', 'maps/a.shp']"))
        .await;
    assert_eq!(json(&run)["unlisted_outputs"]["a"], "maps/a.dbf, tmp");
    says(run, &["COMPLETE", "a: maps/a.dbf, tmp"]);
}
