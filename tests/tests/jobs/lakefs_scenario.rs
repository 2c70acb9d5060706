//! What is asked of the double and of a real server alike.

use ballast_tests::curl;
use serde_json::Value;
use tower_ballast_replay::Outcome;

use crate::site::{Site, output, published};

/// A repository that has a branch `main`.
pub(crate) struct Lake {
    pub(crate) url: String,
    pub(crate) key: String,
    pub(crate) secret: String,
    pub(crate) repository: String,
}

impl Lake {
    pub(crate) async fn site(&self) -> Site {
        let env = [
            ("LAKECTL_SERVER_ENDPOINT_URL", self.url.clone()),
            ("LAKECTL_CREDENTIALS_ACCESS_KEY_ID", self.key.clone()),
            ("LAKECTL_CREDENTIALS_SECRET_ACCESS_KEY", self.secret.clone()),
            ("BALLAST_LAKEFS__RETRY__BASE_DELAY", "1ms".into()),
        ];
        Site::new(None, &env).await
    }

    fn head(&self, branch: &str) -> String {
        let url = format!(
            "{}/api/v1/repositories/{}/commits/{branch}",
            self.url, self.repository
        );
        let commit: Value = serde_json::from_str(
            &curl(&["-u", &format!("{}:{}", self.key, self.secret), &url]).unwrap(),
        )
        .unwrap();
        commit["id"].as_str().unwrap().into()
    }

    pub(crate) async fn publish_read_replay_and_roll_back(&self) {
        let site = self.site().await;
        let prefix = format!(
            "ballast-test{}",
            site.folder.path().file_name().unwrap().display()
        );
        let at = |reference: &str| format!("lakefs://{}/{reference}/{prefix}", self.repository);
        let to = format!("publish.to = '{}'", at("main"));
        let read = async |place: String| {
            site.run(
                &format!("inputs.x.uri = '{place}/a/o/'"),
                "cat in/x/* >out/o",
            )
            .await
            .unwrap()
        };

        let first = site
            .run(
                &to,
                r#"mkdir out/o; for n in 1 2 3 4 5; do echo $n >"out/o/$n é+&"; done"#,
            )
            .await
            .unwrap();
        let second = site
            .run(&to, "mkdir out/o; echo six >out/o/6")
            .await
            .unwrap();
        assert_eq!(
            output(&read(at(&self.head("main"))).await),
            "six\n",
            "a release replaces the one before"
        );

        let reader = read(published(&first)).await;
        assert_eq!(output(&reader), "1\n2\n3\n4\n5\n");
        site.forget("3\n");
        assert_eq!(
            site.replay(&reader).await.delta_ok(),
            Some(true),
            "a lost snapshot is fetched from its commit"
        );

        let main = self.head("main");
        let replay = site.replay(&second).await;
        let branch = format!("replay-{}", replay.run_id());
        assert_eq!((published(&replay), self.head("main")), (at(&branch), main));
        assert_eq!(output(&read(at(&self.head(&branch))).await), "six\n");

        assert_eq!(site.roll_back(&second).await.outcome(), Outcome::RolledBack);
        assert_eq!(
            output(&read(at(&self.head("main"))).await),
            "1\n2\n3\n4\n5\n"
        );
    }
}
