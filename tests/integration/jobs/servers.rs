//! S3 versions on MinIO, and run records on PostgreSQL.

use ballast_tests::{Minio, Postgres};
use tower_ballast_replay::{Cleanup, ErrorKind, Outcome};

use crate::site::{Site, output, published};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MinIO"]
async fn an_s3_version_stays_frozen_until_it_is_deleted() {
    let minio = Minio::start();
    minio.enable_versioning();
    let put = |content| {
        let head = minio
            .s3("/rain.csv", &["-i", "-X", "PUT", "-d", content])
            .unwrap()
            .to_lowercase();
        head.lines()
            .find_map(|line| line.strip_prefix("x-amz-version-id: "))
            .unwrap()
            .trim()
            .to_owned()
    };
    let version = put("first");
    put("second");
    let site = Site::new(None, &minio.env()).await;
    let input = format!(
        "inputs.x.uri = 's3://{}/rain.csv?versionId={version}'",
        Minio::BUCKET
    );
    let run = site.run(&input, "cat in/x in/x >out/o").await.unwrap();
    assert_eq!(output(&run), "firstfirst");

    site.forget("first");
    assert_eq!(site.replay(&run).await.delta_ok(), Some(true));

    site.forget("first");
    minio
        .s3(&format!("/rain.csv?versionId={version}"), &["-X", "DELETE"])
        .unwrap();
    let refused = site.replay(&run).await.to_string();
    assert!(
        refused.contains("input `x`") && refused.contains("no such object or version"),
        "{refused}"
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MinIO"]
async fn a_job_publishes_to_s3_replays_beside_it_and_rolls_back() {
    let minio = Minio::start();
    let site = Site::new(None, &minio.env()).await;
    let to = format!("publish.to = 's3://{}/maps'", Minio::BUCKET);
    let first = site.run(&to, "echo 1 >out/o").await.unwrap();
    let second = site.run(&to, "echo 2 >out/o").await.unwrap();
    let own = || {
        minio
            .keys()
            .into_iter()
            .filter(|key| key.starts_with("maps/"))
            .collect::<Vec<_>>()
    };
    let before = own();

    let replayed = published(&site.replay(&second).await);
    let key = replayed
        .strip_prefix(&format!("s3://{}", Minio::BUCKET))
        .unwrap();
    assert_eq!(
        (minio.s3(&format!("{key}/a/o"), &[]).unwrap().trim(), own()),
        ("2", before)
    );

    assert_eq!(site.roll_back(&second).await.outcome(), Outcome::RolledBack);
    let pointer = own()
        .into_iter()
        .rfind(|key| key.starts_with("maps/history/"))
        .unwrap();
    let pointer: serde_json::Value =
        serde_json::from_str(&minio.s3(&format!("/{pointer}"), &[]).unwrap()).unwrap();
    assert_eq!(pointer["release"], first.run_id());

    minio
        .s3("/maps/notes", &["-X", "PUT", "-d", "theirs"])
        .unwrap();
    site.runner.gc(Cleanup::default().keep(0)).await.unwrap();
    let mut left = minio.keys();
    left.retain(|key| !key.ends_with(".json"));
    assert_eq!(
        left,
        [
            "maps/notes".into(),
            format!("maps/releases/{}/a/o", first.run_id())
        ]
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn runs_live_in_postgres_and_one_machine_owns_each() {
    let postgres = Postgres::start();
    let (here, there) = (
        Site::new(Some(&postgres.url()), &[]).await,
        Site::new(Some(&postgres.url()), &[]).await,
    );
    let (started, go) = (
        here.folder.path().join("started"),
        here.folder.path().join("go"),
    );
    let script = format!(
        "touch {} out/o; until [ -e {} ]; do sleep 0.01; done",
        started.display(),
        go.display()
    );
    let to = "publish.to = 'site'";
    here.run(to, "touch out/o").await.unwrap();
    let intrude = async {
        while !started.exists() {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        assert_eq!(
            there.runner.resume("last").await.unwrap_err().kind(),
            ErrorKind::Busy
        );
        std::fs::write(&go, "").unwrap();
    };
    let run = tokio::join!(here.run(to, &script), intrude).0.unwrap();
    assert_eq!(here.replay(&run).await.delta_ok(), Some(true));
    assert_eq!(there.roll_back(&run).await.outcome(), Outcome::RolledBack);
}
