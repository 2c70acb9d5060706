use tokio::task::JoinSet;
use tower_ballast_store::{Database, ErrorKind};

use crate::scratch_path;

#[tokio::test(flavor = "multi_thread")]
async fn many_openers_may_create_one_file_at_once() {
    for _ in 0..5 {
        let (_folder, path) = scratch_path();
        let openers = vec![path; 8]
            .into_iter()
            .map(|path| async move { Database::open(&path).await });
        for opened in openers.collect::<JoinSet<_>>().join_all().await {
            opened.unwrap();
        }
    }
}

#[tokio::test]
async fn a_file_that_is_no_database_is_refused_and_left_alone() {
    let (_folder, path) = scratch_path();
    let text = "my notes\n".repeat(100);
    std::fs::write(&path, &text).unwrap();
    let error = Database::open(&path).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Corrupt);
    assert!(error.to_string().contains(&path), "{error}");
    assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
}

#[tokio::test]
async fn inspecting_a_mistyped_path_creates_nothing() {
    let (folder, path) = scratch_path();
    assert_eq!(
        Database::open_existing(&path).await.unwrap_err().kind(),
        ErrorKind::Location
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
