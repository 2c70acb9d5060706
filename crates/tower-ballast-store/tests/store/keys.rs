use tower_ballast::idempotency::conformance;
use tower_ballast_store::{Database, KeyStore};

use crate::scratch_path;

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_conforms() {
    let (_folder, path) = scratch_path();
    conformance::check(KeyStore::new(&Database::open(&path).await.unwrap())).await;
}
