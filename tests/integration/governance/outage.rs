use ballast_tests::Postgres;
use tower_ballast::{Context, Effect};
use tower_ballast_store::{ConsentStore, Database, LedgerStore};

use crate::consent::policies;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn calls_are_denied_while_the_database_is_down_and_resume_when_it_returns() {
    let mut server = Postgres::start();
    let database = Database::open(&server.url()).await.unwrap();
    ConsentStore::new(&database)
        .grant("ann", None, None)
        .await
        .unwrap();
    let service = policies(&database).service("api").unwrap();
    let call = || {
        Context::current()
            .with_subject("ann")
            .scope(service.call().run(|| async { std::io::Result::Ok(()) }))
    };
    call().await.unwrap();

    server.stop();
    let error = call().await.unwrap_err();
    assert_eq!(
        (error.failure().code(), error.effect()),
        ("GateFailed", Effect::NotApplied)
    );
    assert!(
        format!("{error:#}").contains("the database is unavailable"),
        "{error:#}"
    );

    server.restart();
    call().await.unwrap();
    LedgerStore::new(&database)
        .verify(None)
        .await
        .unwrap()
        .unwrap();
}
