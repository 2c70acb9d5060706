use std::future::ready;
use std::time::Duration;

use serde_json::json;
use tower_ballast::Policies;
use tower_ballast_store::Database;
use tower_ballast_store::outbox::{Message, Outbox, Relay};

use crate::support::{ballast, folder};

#[tokio::test]
async fn dead_messages_are_listed_resent_and_discarded() {
    let folder = folder(&[]);
    let run = |args: &[&str]| ballast(&folder, &[&["outbox", "--store", "my.db"], args].concat());
    assert_eq!(
        run(&[]).code,
        2,
        "a store that does not exist is not an empty one"
    );

    let database = Database::open(folder.path().join("my.db").to_str().unwrap())
        .await
        .unwrap();
    let mut transaction = database.transaction().await.unwrap();
    for partition in ["a", "b", "a"] {
        transaction.send(Message::new("mail", partition, "private"));
    }
    transaction.commit().await.unwrap();
    let two_dead = async {
        while Outbox::new(&database)
            .list_dead(None, 10)
            .await
            .unwrap()
            .len()
            < 2
        {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let mail = Policies::parse("mail", "")
        .unwrap()
        .service("mail")
        .unwrap();
    Relay::new(&database, "mail")
        .max_failures(1)
        .run(&mail, |_| ready(Err("private")), two_dead)
        .await;

    let listed = run(&[]).stdout;
    assert!(
        listed.matches("dead").count() == 2
            && listed.contains("waiting")
            && !listed.contains("private"),
        "{listed}"
    );
    assert_eq!(
        run(&["list", "--dead", "--json"]).json()[1]["partition"],
        "b"
    );

    let discarded = run(&["discard", "2", "3", "--json"]);
    assert_eq!(
        (discarded.code, discarded.json()),
        (
            1,
            json!({ "resent": [], "discarded": [2], "not_dead": [3] })
        )
    );
    assert_eq!(run(&["resend"]).code, 2);
    assert_eq!(
        run(&["resend", "--all", "--json"]).json()["resent"],
        json!([1])
    );
    assert_eq!(run(&["list", "--dead", "--json"]).json(), json!([]));

    let prune =
        |flags: &[&str]| run(&[&["prune", "--json", "--older-than"], flags].concat()).json();
    assert_eq!(prune(&["0s"]), json!({ "pruned": 0 }));
    assert_eq!(prune(&["1d", "--waiting"]), json!({ "pruned": 0 }));
    assert_eq!(prune(&["0s", "--waiting"]), json!({ "pruned": 2 }));
}
