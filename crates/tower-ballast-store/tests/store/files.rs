//! What is on the disk.

use std::{fs, path::Path};

use sqlx::{Connection, Executor, SqliteConnection};
use tower_ballast::{
    Context,
    idempotency::{Claim, Claimed, Ending, Fingerprint, Key, Store},
};
use tower_ballast_store::{ConsentStore, Database, ErrorKind, KeyStore, outbox::Message};

use crate::scratch_path;

fn claim(name: &str) -> Claim {
    Claim::new(Key::new("orders", "", name), Fingerprint::of([""]))
}

async fn is_taken(database: &Database, name: &str) -> bool {
    let claimed = KeyStore::new(database).claim(&claim(name)).await.unwrap();
    matches!(claimed, Claimed::Taken(..))
}

#[tokio::test]
async fn the_file_alone_is_whole_after_a_close_even_while_others_have_it_open() {
    let ((_folder, path), (_elsewhere, copy)) = (scratch_path(), scratch_path());
    let database = Database::open(&path).await.unwrap();
    let _other = Database::open(&path).await.unwrap();
    assert!(!is_taken(&database, "a").await);
    database.close().await;
    fs::copy(&path, &copy).unwrap();
    assert!(is_taken(&Database::open(&copy).await.unwrap(), "a").await);
}

#[tokio::test]
async fn a_deleted_moved_or_replaced_file_is_an_outage() {
    let mishaps: [fn(&str); 4] = [
        |path| fs::remove_file(path).unwrap(),
        |path| fs::remove_dir_all(Path::new(path).parent().unwrap()).unwrap(),
        |path| fs::rename(path, format!("{path}.old")).unwrap(),
        |path| {
            fs::copy(path, format!("{path}.new")).unwrap();
            fs::rename(format!("{path}.new"), path).unwrap();
        },
    ];
    for mishap in mishaps {
        let (_folder, path) = scratch_path();
        let database = Database::open(&path).await.unwrap();
        let transaction = database.transaction().await.unwrap();
        mishap(&path);
        assert_eq!(
            transaction.commit().await.unwrap_err().kind(),
            ErrorKind::Unavailable
        );
        let error = KeyStore::new(&database)
            .claim(&claim("a"))
            .await
            .unwrap_err();
        assert!(
            error.to_string().contains("deleted, moved or replaced"),
            "{error}"
        );
        assert!(ConsentStore::new(&database).knows("ann").await.is_err());
    }
}

#[tokio::test]
async fn a_deleted_log_is_an_outage_and_what_it_held_is_saved() {
    let ((_folder, path), (_elsewhere, copy)) = (scratch_path(), scratch_path());
    let database = Database::open(&path).await.unwrap();
    assert!(!is_taken(&database, "a").await);
    fs::remove_file(format!("{path}-wal")).unwrap();
    assert!(KeyStore::new(&database).claim(&claim("b")).await.is_err());
    fs::copy(&path, &copy).unwrap();
    assert!(is_taken(&Database::open(&copy).await.unwrap(), "a").await);
}

#[tokio::test]
async fn a_store_may_be_reached_through_a_symbolic_link() {
    let ((_folder, path), (_elsewhere, link)) = (scratch_path(), scratch_path());
    Database::open(&path).await.unwrap().close().await;
    std::os::unix::fs::symlink(path, &link).unwrap();
    assert!(!is_taken(&Database::open(&link).await.unwrap(), "a").await);
}

#[tokio::test]
async fn what_a_withdrawal_purges_is_in_no_file() {
    let (folder, path) = scratch_path();
    let holds = |secret: &str| {
        let mut files = folder
            .path()
            .read_dir()
            .unwrap()
            .map(|file| fs::read(file.unwrap().path()).unwrap());
        files.any(|bytes| {
            bytes
                .windows(secret.len())
                .any(|part| part == secret.as_bytes())
        })
    };
    let database = Database::open(&path).await.unwrap();
    let (keys, mut claim) = (KeyStore::new(&database), claim("a"));
    claim.subject = Some("ann".into());
    keys.claim(&claim).await.unwrap();
    // Long enough to spill into pages of its own.
    keys.settle(&claim, Ending::json(&"her-result".repeat(2000)))
        .await
        .unwrap();
    let message = async { Message::new("mail", "p", "her-message") };
    let mut transaction = database.transaction().await.unwrap();
    transaction.send(Context::current().with_subject("ann").scope(message).await);
    transaction.commit().await.unwrap();
    assert!(holds("her-result") && holds("her-message"));

    let other = Database::open(&path).await.unwrap();
    ConsentStore::new(&other)
        .withdraw("ann", None)
        .await
        .unwrap();
    assert!(!holds("her-result") && !holds("her-message"));
}

#[tokio::test]
async fn a_lock_fails_writes_and_erasing_in_time_and_lets_the_store_close() {
    let locked_by = async |statement: &'static str| {
        let (folder, path) = scratch_path();
        let database = Database::open(&path).await.unwrap();
        let mut holder = SqliteConnection::connect(&path).await.unwrap();
        holder.execute(statement).await.unwrap();
        let error = ConsentStore::new(&database)
            .revoke("ann", None)
            .await
            .unwrap_err();
        let known = ConsentStore::new(&database).knows("ann").await.unwrap();
        database.close().await;
        drop((holder, folder));
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        (known, error.to_string().contains("still in the log"))
    };
    let (writer, reader) = tokio::join!(
        locked_by("BEGIN IMMEDIATE"),
        locked_by("BEGIN; SELECT count(*) FROM ballast_keys")
    );
    assert_eq!((writer, reader), ((false, false), (true, true)));
}

#[cfg(unix)]
#[tokio::test]
async fn a_new_store_is_private_to_its_owner() {
    use std::os::unix::fs::PermissionsExt;

    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().join("state");
    let database = Database::open(folder.join("state.db").to_str().unwrap())
        .await
        .unwrap();
    assert!(!is_taken(&database, "a").await);
    let files = Vec::from_iter(folder.read_dir().unwrap().map(|file| file.unwrap().path()));
    assert_eq!(files.len(), 3, "the file, its log and the log's index");
    for path in files.iter().chain([&folder]) {
        assert_eq!(
            path.metadata().unwrap().permissions().mode() & 0o077,
            0,
            "{path:?}"
        );
    }
}
