//! What is asked of the double and of a real server alike.

use ballast_tests::curl;
use serde_json::Value;
use tower_ballast::policy::Severity;
use tower_ballast_replay::{Cleanup, Outcome, Report};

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

    /// What somebody else does, with a client of their own.
    fn api(&self, route: &str, options: &[&str]) -> Result<String, String> {
        let url = format!(
            "{}/api/v1/repositories/{}/{route}",
            self.url, self.repository
        );
        let login = format!("{}:{}", self.key, self.secret);
        curl(&[&["-u", &login, &url], options].concat())
    }

    fn post(&self, route: &str, json: &str) -> Result<String, String> {
        self.api(route, &["-H", "content-type: application/json", "-d", json])
    }

    fn head(&self, branch: &str) -> String {
        let commit: Value = self
            .api(&format!("commits/{branch}"), &[])
            .unwrap()
            .parse()
            .unwrap();
        commit["id"].as_str().unwrap().into()
    }

    fn put(&self, path: &str, content: &str) {
        let options = [
            "-H",
            "content-type: application/octet-stream",
            "-d",
            content,
        ];
        self.api(&format!("branches/main/objects?path={path}"), &options)
            .unwrap();
    }

    fn commit(&self) {
        self.post("branches/main/commits", r#"{"message": "theirs"}"#)
            .unwrap();
    }

    fn get(&self, path: &str) -> Option<String> {
        self.api(&format!("refs/main/objects?path={path}"), &[])
            .ok()
    }

    /// A prefix that no other test has, and the setting that publishes there.
    fn place(&self, site: &Site) -> (String, String) {
        let prefix = format!(
            "ballast-test{}",
            site.folder.path().file_name().unwrap().display()
        );
        let to = format!("publish.to = 'lakefs://{}/main/{prefix}'", self.repository);
        (prefix, to)
    }

    /// Replies that the client seldom meets, so that the double cannot drift from them.
    pub(crate) fn repeat_requests(&self) {
        let branch = format!("ballast-test-{}", std::process::id());
        let create = format!(r#"{{"name": "{branch}", "source": "main"}}"#);
        let delete =
            |route: &str| self.api(&format!("branches/{branch}{route}"), &["-X", "DELETE"]);
        let commit = |json| self.post(&format!("branches/{branch}/commits"), json);
        let refused = |reply: Result<String, String>, parts: [&str; 2]| {
            let said = reply.unwrap_err();
            assert!(parts.iter().all(|part| said.contains(part)), "{said}");
        };
        self.post("branches", &create).unwrap();
        refused(self.post("branches", &create), ["409", "already exists"]);
        delete("/objects?path=never-there").unwrap();
        refused(commit(r#"{"message": "m"}"#), ["400", "commit: no changes"]);
        commit(r#"{"message": "m", "allow_empty": true}"#).unwrap();
        refused(
            self.post(&format!("refs/{branch}/merge/main"), "{}"),
            ["400", "main: no changes"],
        );
        delete("").unwrap();
        refused(delete(""), ["404", "not found"]);
    }

    pub(crate) async fn share_the_branch(&self) {
        let site = self.site().await;
        let (prefix, to) = self.place(&site);
        let errors = async |run: &Report| {
            let mut problems = site.runner.check(run.run_id()).await.unwrap();
            problems.retain(|problem| problem.severity() == Severity::Error);
            problems.iter().map(ToString::to_string).collect::<String>()
        };
        let first = site
            .run(&to, "mkdir out/o; echo 1 >out/o/old")
            .await
            .unwrap();
        let [theirs, old, new] =
            ["theirs", "old", "new"].map(|name| format!("{prefix}/a/o/{name}"));

        self.put(&theirs, "kept");
        let dirty = site
            .run(&to, "mkdir out/o; echo 2 >out/o/new")
            .await
            .unwrap_err();
        assert!(
            dirty.to_string().contains("has uncommitted changes"),
            "{dirty}"
        );
        let refused = self.post(&format!("refs/{}/merge/main", self.head("main")), "{}");
        assert!(refused.unwrap_err().contains("dirty branch"));
        self.commit();
        // As a runner leaves it that is killed while it uploads.
        let stopped = site.runner.status("last").await.unwrap();
        let staging = format!(
            r#"{{"name": "ballast-{}", "source": "main"}}"#,
            stopped.run_id()
        );
        self.post("branches", &staging).unwrap();
        let second = site.runner.resume("last").await.unwrap();
        assert!(
            self.api(&format!("commits/ballast-{}", second.run_id()), &[])
                .is_err()
        );
        let found = || [&theirs, &old, &new].map(|path| self.get(path).unwrap_or_default());
        assert_eq!(found(), ["kept", "", "2\n"]);
        assert_eq!([errors(&first).await, errors(&second).await], [""; 2]);

        self.put(&new, "3");
        assert!(
            errors(&second)
                .await
                .contains("has changed since it was published")
        );
        self.commit();
        site.replay(&second).await;
        site.roll_back(&second).await;
        assert_eq!(found(), ["kept", "1\n", ""]);

        let cleaned = site.runner.gc(Cleanup::default().keep(0)).await.unwrap();
        let replay = &cleaned.removed_runs()[1];
        assert!(self.api(&format!("commits/replay-{replay}"), &[]).is_err());
        let taken = site
            .run(&to, "mkdir out/o; touch out/o/theirs")
            .await
            .unwrap_err();
        assert!(taken.to_string().contains("no job published"), "{taken}");
        assert_eq!(found(), ["kept", "1\n", ""]);
    }

    /// Runs of several stores publish at one moment, and each that meets a conflict is resumed.
    pub(crate) async fn race(&self) {
        let sites = futures_util::future::join_all((0..4).map(|_| self.site())).await;
        let (prefix, to) = self.place(&sites[0]);
        let runs = sites.iter().enumerate().map(async |(number, site)| {
            let mut ended = site
                .run(&to, &format!("mkdir out/o; echo >out/o/{number}"))
                .await;
            while let Err(conflict) = ended {
                assert!(conflict.to_string().contains("409"), "{conflict}");
                ended = site.runner.resume("last").await;
            }
            (ended.unwrap(), number)
        });
        let mut runs = futures_util::future::join_all(runs).await;
        runs.sort_by(|(one, _), (other, _)| other.run_id().cmp(one.run_id()));
        assert_eq!(runs[0].0.outcome(), Outcome::Complete);
        for (run, number) in &runs {
            assert!(matches!(
                run.outcome(),
                Outcome::Complete | Outcome::Superseded
            ));
            assert_eq!(
                self.get(&format!("{prefix}/a/o/{number}")).is_some(),
                *number == runs[0].1
            );
        }
    }

    pub(crate) async fn publish_read_replay_and_roll_back(&self) {
        let site = self.site().await;
        let (prefix, to) = self.place(&site);
        let at = |reference: &str| format!("lakefs://{}/{reference}/{prefix}", self.repository);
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
