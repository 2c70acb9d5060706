//! Publishing to a local folder.
#![cfg(unix)]

use std::fs;
use std::path::Path;
use std::task::Poll;

use tower_ballast::governance::{Attempt, Declaration, Gate, Verdict};
use tower_ballast::{BoxError, Policies};
use tower_ballast_clients::publish::{ErrorKind, Publisher, Release};

/// Two files, which both hold the id.
fn release(id: &str) -> Release {
    let content = || id.to_owned();
    Release::new(id)
        .bytes("a/one", content())
        .bytes("b/two", content())
}

/// What a plain reader sees.
fn visible(folder: &Path) -> Option<String> {
    let current = folder.join("current").canonicalize().ok()?;
    let [one, two] = ["a/one", "b/two"].map(|name| fs::read_to_string(current.join(name)).unwrap());
    assert_eq!(one, two);
    Some(one)
}

async fn history(publisher: &Publisher) -> Vec<String> {
    let pointers = publisher.history().await.unwrap();
    pointers
        .iter()
        .map(|pointer| pointer.release().to_owned())
        .collect()
}

async fn folder_with(ids: &[&str]) -> (tempfile::TempDir, Publisher) {
    let folder = tempfile::tempdir().unwrap();
    let publisher = Publisher::folder(&folder).unwrap();
    for id in ids {
        publisher.publish(&release(id)).await.unwrap();
    }
    (folder, publisher)
}

#[tokio::test]
async fn a_late_retry_does_not_publish_again() {
    let (folder, publisher) = folder_with(&["v1", "v2"]).await;
    assert_eq!(publisher.publish(&release("v1")).await.unwrap().number(), 1);
    assert_eq!(history(&publisher).await, ["v1", "v2"]);
    assert_eq!(visible(folder.path()).unwrap(), "v2");
}

#[tokio::test]
async fn wherever_it_stops_readers_see_all_or_none_and_a_retry_publishes_once() {
    for waits in 0.. {
        let (folder, publisher) = folder_with(&["old"]).await;
        let new = release("new");
        let mut attempt = Box::pin(publisher.publish(&new));
        let mut left = waits;
        let finished = std::future::poll_fn(|cx| match attempt.as_mut().poll(cx) {
            Poll::Ready(result) => Poll::Ready(result.map(|_| true).unwrap()),
            Poll::Pending if left == 0 => Poll::Ready(false),
            Poll::Pending => {
                left -= 1;
                Poll::Pending
            }
        })
        .await;
        drop(attempt);
        assert!(visible(folder.path()).is_some());
        let current = publisher.current().await.unwrap().unwrap();
        publisher.verify(current.release()).await.unwrap();

        publisher.publish(&new).await.unwrap();
        assert_eq!(history(&publisher).await, ["old", "new"]);
        assert_eq!(visible(folder.path()).unwrap(), "new");
        if finished {
            break;
        }
    }
}

#[tokio::test]
async fn the_part_of_a_file_that_a_killed_writer_left_is_not_published() {
    let (folder, publisher) = folder_with(&[]).await;
    let staged = folder.path().join("releases/v1/a");
    fs::create_dir_all(&staged).unwrap();
    fs::write(staged.join("one#1"), "v").unwrap();
    let release = release("v1")
        .bytes("a/mine#b#1", "x")
        .bytes("a/mine#b", "y");
    publisher.publish(&release).await.unwrap();
    let entries = fs::read_dir(folder.path().join("current/a")).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["mine#b", "mine#b#1", "one"]);
    publisher.verify("v1").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_writers_each_publish_once_and_the_link_follows_the_last() {
    let (folder, publisher) = folder_with(&[]).await;
    let writers = ["a", "b", "c", "d", "a", "b", "c", "d"].map(|id| {
        let publisher = publisher.clone();
        tokio::spawn(async move { publisher.publish(&release(id)).await })
    });
    for writer in writers {
        writer.await.unwrap().unwrap();
    }
    let mut history = history(&publisher).await;
    assert_eq!(visible(folder.path()).as_ref(), history.last());
    history.sort();
    assert_eq!(history, ["a", "b", "c", "d"]);
}

#[tokio::test]
async fn an_id_keeps_its_content() {
    let (folder, publisher) = folder_with(&["v1"]).await;
    let error = publisher
        .publish(&Release::new("v1").bytes("a/one", "other"))
        .await;
    assert_eq!(error.unwrap_err().kind(), ErrorKind::IdTaken);
    assert_eq!(visible(folder.path()).unwrap(), "v1");
}

#[tokio::test]
async fn rollback_moves_once_and_only_from_the_named_release() {
    let (folder, publisher) = folder_with(&["v1", "v2", "v3"]).await;
    let stale = publisher.rollback("v2", "v1").await;
    assert_eq!(stale.unwrap_err().kind(), ErrorKind::Conflict);
    for _ in 0..2 {
        let publisher = publisher.clone();
        let pointer = tokio::spawn(async move { publisher.rollback("v3", "v1").await });
        let pointer = pointer.await.unwrap().unwrap();
        assert_eq!(
            (pointer.number(), pointer.previous(), pointer.is_rollback()),
            (4, Some("v3"), true)
        );
    }
    assert_eq!(visible(folder.path()).unwrap(), "v1");
}

#[tokio::test]
async fn rollback_refuses_a_damaged_or_unpublished_release() {
    let (folder, publisher) = folder_with(&["v1", "v2", "v3", "v4"]).await;
    let path = |name| folder.path().join(name);
    fs::write(path("releases/v1/a/one"), "v9").unwrap();
    fs::remove_file(path("releases/v2/b/two")).unwrap();
    let manifest = fs::read_to_string(path("manifests/v3.json")).unwrap();
    fs::write(
        path("manifests/v3.json"),
        manifest.replace("a/one", "b/two"),
    )
    .unwrap();
    for (to, problem) in [
        ("v1", "a/one has SHA-256"),
        ("v2", "b/two is missing"),
        ("v3", "has changed"),
        ("v0", "never been published"),
    ] {
        let error = publisher.rollback("v4", to).await.unwrap_err().to_string();
        assert!(error.contains(problem), "{error}");
    }
    assert_eq!(visible(folder.path()).unwrap(), "v4");
}

#[tokio::test]
async fn a_bad_release_is_refused_before_anything_is_written() {
    let (folder, publisher) = folder_with(&[]).await;
    let named = |name: &str| Release::new("v1").bytes(name, "x");
    let mut bad = Vec::from(["", "../x", "/x", "a//b", "x/", "a\nb"].map(named));
    bad.extend(["", "..", "a/b"].map(release));
    bad.extend([
        Release::new("empty"),
        named("a").bytes("a", "y"),
        named("a").bytes("a/b", "y"),
        named("a").file("b", "no/such/file"),
    ]);
    for release in bad {
        assert!(publisher.publish(&release).await.is_err(), "{release:?}");
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[tokio::test]
async fn large_empty_and_oddly_named_files_arrive_as_they_are() {
    let (folder, publisher) = folder_with(&[]).await;
    let large: Vec<u8> = (0..251).collect::<Vec<u8>>().repeat(25_000);
    let source = folder.path().join("source");
    fs::write(&source, &large).unwrap();
    let odd = "pluie été/100%20 [a]#?.csv";
    let release = Release::new("v1").file("large", source).bytes(odd, "");
    publisher.publish(&release).await.unwrap();
    assert!(fs::read(folder.path().join("current/large")).unwrap() == large);
    assert_eq!(
        fs::read(folder.path().join("current").join(odd)).unwrap(),
        b""
    );
}

#[tokio::test]
async fn a_newer_format_is_refused_by_name() {
    let (folder, publisher) = folder_with(&["v1"]).await;
    fs::write(
        folder.path().join("history/000000000002.json"),
        r#"{"format":2}"#,
    )
    .unwrap();
    let error = publisher.publish(&release("v2")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NewerFormat);
    assert!(error.to_string().contains("is in format 2"), "{error}");
}

/// Denies one operation.
struct Forbids(&'static str);

#[async_trait::async_trait]
impl Gate for Forbids {
    async fn check(&self, attempt: &Attempt) -> Result<Verdict, BoxError> {
        Ok(if attempt.operation == self.0 {
            Verdict::Deny("embargo".into())
        } else {
            Verdict::Allow
        })
    }
}

#[tokio::test]
async fn a_gate_can_stop_staging_publishing_or_rolling_back() {
    let (folder, publisher) = folder_with(&["v1", "v2"]).await;
    let forbidding = |operation| {
        let policies = Policies::parse("site", "governance.audit = 'none'").unwrap();
        let policy = policies
            .with_gate(Forbids(operation))
            .service("site")
            .unwrap();
        publisher.clone().governed_by(&policy, Declaration::new())
    };
    for (operation, staged) in [("stage", false), ("publish", true)] {
        let error = forbidding(operation)
            .publish(&release("v3"))
            .await
            .unwrap_err();
        assert!(error.to_string().contains("embargo"), "{error}");
        assert_eq!(folder.path().join("releases/v3").exists(), staged);
    }
    let error = forbidding("rollback").rollback("v2", "v1").await;
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(visible(folder.path()).unwrap(), "v2");

    forbidding("rollback")
        .publish(&release("v3"))
        .await
        .unwrap();
    // A retry of what is already public has nothing left to deny.
    forbidding("stage").publish(&release("v3")).await.unwrap();
    assert_eq!(history(&publisher).await, ["v1", "v2", "v3"]);
}

#[tokio::test]
async fn only_the_content_that_was_validated_is_published() {
    let (folder, publisher) = folder_with(&[]).await;
    let policies = Policies::parse(
        "site",
        "governance = { audit = 'none', require = ['validated'] }",
    );
    let checked = release("v1").digest().await.unwrap();
    let policy = policies.unwrap().service("site").unwrap();
    let publisher = publisher.governed_by(&policy, Declaration::new().validated(checked));

    let error = publisher.publish(&release("v1").bytes("extra", "x")).await;
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(visible(folder.path()), None);
    publisher.publish(&release("v1")).await.unwrap();
    assert_eq!(publisher.manifest("v1").await.unwrap().digest(), checked);
}

#[tokio::test]
async fn a_release_that_appears_during_staging_is_not_replaced_if_it_is_newer() {
    let (folder, publisher) = folder_with(&["v1"]).await;
    let asked = std::sync::atomic::AtomicUsize::new(0);
    let only_at_the_commit = |_: &_| asked.fetch_add(1, std::sync::atomic::Ordering::Relaxed) > 0;
    let late = release("late");
    let error = publisher.publish_unless(&late, only_at_the_commit).await;
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Superseded);
    assert_eq!(history(&publisher).await, ["v1"]);

    publisher.remove("late").await.unwrap();
    assert!(!folder.path().join("releases/late").exists());
    publisher.publish(&late).await.unwrap();
    publisher.publish_unless(&late, |_| true).await.unwrap();
    assert_eq!(visible(folder.path()).unwrap(), "late");
}

#[tokio::test]
async fn removing_takes_only_a_releases_own_files_and_never_the_current_ones() {
    let (folder, publisher) = folder_with(&["v1", "v2"]).await;
    let old = folder.path().join("releases/v1");
    fs::write(old.join("a/notes"), "theirs").unwrap();
    publisher.remove("v1").await.unwrap();
    let left = ["a/notes", "a/one", "b"].map(|name| old.join(name).exists());
    assert_eq!(left, [true, false, false]);
    let error = publisher.remove("v2").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Conflict);
    assert_eq!(visible(folder.path()).unwrap(), "v2");
}

#[tokio::test]
async fn a_large_file_is_copied_and_hashed_whole() {
    let (folder, publisher) = folder_with(&[]).await;
    let source = folder.path().join("source");
    let mut content: Vec<u8> = (0..=250).collect();
    content = content.repeat(67_000);
    fs::write(&source, &content).unwrap();
    let sha256 = tower_ballast::governance::Digest::of(&content).to_string();
    let release = Release::new("v1").hashed_file(
        "file",
        &source,
        &sha256,
        content.len() as u64,
        false,
        Default::default(),
    );
    publisher.publish(&release).await.unwrap();
    assert!(fs::read(folder.path().join("current/file")).unwrap() == content);
}

#[tokio::test]
async fn a_file_that_differs_from_its_known_checksum_is_not_published() {
    let (folder, publisher) = folder_with(&[]).await;
    let source = folder.path().join("source");
    let sha256 = tower_ballast::governance::Digest::of("right").to_string();
    let release =
        Release::new("v1").hashed_file("file", &source, &sha256, 5, false, Default::default());
    fs::write(&source, "wrong").unwrap();
    let error = publisher.publish(&release).await.unwrap_err();
    assert_eq!(
        (error.kind(), visible(folder.path())),
        (ErrorKind::Corrupt, None)
    );
    fs::write(&source, "right").unwrap();
    publisher.publish(&release).await.unwrap();
    publisher.verify("v1").await.unwrap();
}
