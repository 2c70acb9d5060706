//! The promises of [`Store`], as a test to run on a store of your own.

use std::{sync::Arc, time::Duration};

use tokio::task::JoinSet;

use super::{Claim, Claimed, Ending, Filter, Fingerprint, Key, Record, State, Store};

/// A lease or `ttl` that [`pass`] outlasts. Every other one outlasts the test, so a slow machine
/// cannot fail it.
const BRIEF: Duration = Duration::from_millis(1);
const LONG: Duration = Duration::from_secs(3600);

async fn pass() {
    tokio::time::sleep(Duration::from_millis(30)).await;
}

/// Checks every promise of [`Store`] that one process can see. It leaves about 100 records under
/// services with random names, and sweeps: use a store that nothing else is using.
///
/// # Panics
///
/// On the first promise that the store breaks, which the message names.
pub async fn check(store: impl Store) {
    let suite = Suite {
        store: Arc::new(store),
        service: format!("conformance-{:x}", rand::random::<u64>()),
    };
    suite.one_of_many_claims_wins().await;
    suite.endings_are_kept().await;
    suite.terms_are_kept().await;
    suite.keys_are_exact_text().await;
    suite.a_lost_owner_is_fenced().await;
    suite.a_late_owner_may_finish().await;
    suite.unknown_work_waits_to_be_resolved().await;
    suite.only_settled_or_repeatable_work_expires().await;
    suite.purging_leaves_keys_blocked().await;
    suite.listing_filters().await;
}

struct Suite {
    store: Arc<dyn Store>,
    service: String,
}

fn done(result: &str) -> Ending {
    Ending::Done(result.into())
}

/// The same request from another caller.
fn again(claim: &Claim) -> Claim {
    Claim {
        token: Claim::new(claim.key.clone(), claim.fingerprint).token,
        lease: LONG,
        ..claim.clone()
    }
}

/// A repeat that takes over from `claim`.
fn heir(claim: &Claim) -> Claim {
    Claim {
        replaces: Some(claim.token),
        ..again(claim)
    }
}

impl Suite {
    fn claim(&self, name: &str) -> Claim {
        Claim {
            lease: LONG,
            ..Claim::new(
                Key::new(&*self.service, "scope", name),
                Fingerprint::of([name]),
            )
        }
    }

    async fn wins(&self, claim: Claim, promise: &str) -> Claim {
        let found = self.store.claim(&claim).await.expect(promise);
        assert!(
            matches!(found, Claimed::Yours),
            "{promise}: found {found:?}"
        );
        claim
    }

    async fn start(&self, claim: Claim) -> Claim {
        self.wins(claim, "a new key can be claimed").await
    }

    async fn end(&self, claim: &Claim, ending: Ending) {
        assert!(
            self.store.settle(claim, ending).await.expect("settle"),
            "the owner can settle its claim"
        );
    }

    /// Repeats `claim`, which must find the key in `state`.
    async fn finds(&self, claim: &Claim, state: State, promise: &str) -> (Record, Option<Vec<u8>>) {
        match self.store.claim(&again(claim)).await.expect(promise) {
            Claimed::Taken(record, result) if record.state == state => (record, result),
            found => panic!("{promise}: expected {state:?}, found {found:?}"),
        }
    }

    async fn is_fenced(&self, claim: &Claim) {
        assert!(
            !self.store.renew(claim).await.expect("renew"),
            "an old token cannot renew"
        );
        for ending in [done("stale"), Ending::Released] {
            assert!(
                !self.store.settle(claim, ending).await.expect("settle"),
                "an old token cannot settle"
            );
        }
    }

    async fn one_of_many_claims_wins(&self) {
        let race = async |claim: &Claim| {
            let claims = (0..50).map(|_| (self.store.clone(), again(claim)));
            let claims: JoinSet<_> = claims
                .map(|(store, claim)| async move { store.claim(&claim).await })
                .collect();
            let answers = claims
                .join_all()
                .await
                .into_iter()
                .map(|answer| answer.expect("claim"));
            answers
                .filter(|answer| matches!(answer, Claimed::Yours))
                .count()
        };
        assert_eq!(
            race(&self.claim("race")).await,
            1,
            "one of many claims on a new key wins"
        );
        let lost = self
            .start(Claim {
                lease: BRIEF,
                rerun: true,
                ..self.claim("race to take over")
            })
            .await;
        pass().await;
        assert_eq!(
            race(&heir(&lost)).await,
            1,
            "one of many claims takes over from a lost owner"
        );
    }

    async fn endings_are_kept(&self) {
        let every_byte = Ending::Done((0..=255).cycle().take(1 << 20).collect());
        let endings = [every_byte, done(""), Ending::TooLarge, Ending::NoResult];
        for (index, ending) in endings.into_iter().enumerate() {
            let claim = self
                .start(Claim {
                    rerun: true,
                    ..self.claim(&format!("ending {index}"))
                })
                .await;
            self.finds(&claim, State::Running, "a held key is running")
                .await;
            self.end(&claim, ending.clone()).await;
            self.end(&claim, Ending::Released).await;
            assert!(
                self.store.renew(&claim).await.expect("renew"),
                "a settled claim keeps its token"
            );

            let other = Claim {
                fingerprint: Fingerprint::of(["other"]),
                ..claim.clone()
            };
            let state = ending.state().expect("these endings leave a record");
            let (record, result) = self.finds(&other, state, "the first ending stands").await;
            assert!(
                result.as_deref() == ending.result(),
                "a result comes back unchanged"
            );
            assert_eq!(
                record.fingerprint, claim.fingerprint,
                "a key keeps its first fingerprint"
            );
        }
        let released = self.start(self.claim("released")).await;
        self.end(&released, Ending::Released).await;
        self.wins(
            Claim {
                fingerprint: Fingerprint::of(["other"]),
                ..again(&released)
            },
            "a released key is free",
        )
        .await;
        self.is_fenced(&released).await;
    }

    async fn terms_are_kept(&self) {
        let with = |terms: Option<&str>, claim: &Claim| Claim {
            terms: terms.map(Into::into),
            ..claim.clone()
        };
        let claim = self.start(with(Some("first"), &self.claim("terms"))).await;
        for (renewed, kept) in [
            (None, "first"),
            (Some("second"), "second"),
            (None, "second"),
        ] {
            let renewal = with(renewed, &claim);
            assert!(self.store.renew(&renewal).await.expect("renew"));
            let (record, _) = self.finds(&claim, State::Running, "a key is held").await;
            let promise = "a record has the last terms that its owner gave";
            assert_eq!(record.terms.as_deref(), Some(kept), "{promise}");
        }
        self.end(&claim, Ending::Unknown).await;
        let (record, _) = self.finds(&claim, State::Unknown, "a key is blocked").await;
        assert!(
            self.store
                .resolve(&record, done(""))
                .await
                .expect("resolve")
        );
        let (record, _) = self.finds(&claim, State::Done, "a key is resolved").await;
        assert_eq!(
            record.terms.as_deref(),
            Some("second"),
            "terms outlast their claim"
        );
    }

    async fn keys_are_exact_text(&self) {
        let longest = "é".repeat(Key::MAX_LEN);
        let odd = [
            "a",
            "A",
            "a ",
            "%",
            "_",
            "'); DROP TABLE keys; --",
            "{now}",
            "\\",
            &longest,
        ];
        let keys = odd
            .iter()
            .flat_map(|text| [("", *text), (text, "k")])
            .chain([("a/b", "c"), ("a", "b/c")]);
        for (scope, name) in keys {
            for service in [self.service.clone(), format!("{}-b", self.service)] {
                let claim = Claim {
                    key: Key::new(service, scope, name),
                    ..self.claim("")
                };
                let claim = self
                    .wins(claim, "keys that differ in any part are unrelated")
                    .await;
                let (record, _) = self
                    .finds(&claim, State::Running, "any text is a key")
                    .await;
                assert_eq!(record.key, claim.key, "a key comes back unchanged");
            }
        }
    }

    async fn a_lost_owner_is_fenced(&self) {
        let lost = self
            .start(Claim {
                lease: BRIEF,
                rerun: true,
                ..self.claim("lost")
            })
            .await;
        pass().await;
        self.finds(
            &lost,
            State::Unknown,
            "only a claim that replaces it takes over",
        )
        .await;
        let second = self.wins(heir(&lost), "lost work is taken over").await;
        self.is_fenced(&lost).await;
        self.finds(
            &heir(&second),
            State::Running,
            "running work is not taken over",
        )
        .await;
        self.end(&second, Ending::Unknown).await;
        self.finds(
            &heir(&lost),
            State::Unknown,
            "an old token takes nothing over",
        )
        .await;
        self.wins(heir(&second), "work is taken over after an unknown end")
            .await;
    }

    async fn a_late_owner_may_finish(&self) {
        let late = self
            .start(Claim {
                lease: BRIEF,
                ..self.claim("late")
            })
            .await;
        pass().await;
        let (record, _) = self
            .finds(
                &late,
                State::Unknown,
                "a lease that runs out leaves the work unknown",
            )
            .await;
        assert!(
            self.store
                .renew(&Claim {
                    lease: LONG,
                    ..late.clone()
                })
                .await
                .expect("renew"),
            "a late owner renews"
        );
        pass().await;
        assert!(
            !self
                .store
                .resolve(&record, Ending::Released)
                .await
                .expect("resolve"),
            "running work is not resolved"
        );
        self.finds(&late, State::Running, "a renewal extends the lease")
            .await;
        self.end(&late, done("late")).await;
        self.finds(&late, State::Done, "a late owner's result is kept")
            .await;
    }

    async fn unknown_work_waits_to_be_resolved(&self) {
        let lost = self
            .start(Claim {
                lease: BRIEF,
                ..self.claim("resolved as done")
            })
            .await;
        pass().await;
        let (record, _) = self
            .finds(&lost, State::Unknown, "other work is not taken over")
            .await;
        assert!(
            self.store
                .resolve(&record, done("found"))
                .await
                .expect("resolve"),
            "unknown work can be resolved"
        );
        self.is_fenced(&lost).await;
        let (_, result) = self
            .finds(&lost, State::Done, "resolving settles the key")
            .await;
        assert_eq!(
            result.as_deref(),
            Some(&b"found"[..]),
            "a resolved result is kept"
        );

        let first = self.start(self.claim("resolved as not applied")).await;
        self.end(&first, Ending::Unknown).await;
        let (record, _) = self
            .finds(&first, State::Unknown, "an unknown end blocks the key")
            .await;
        assert!(
            self.store
                .resolve(&record, Ending::Released)
                .await
                .expect("resolve"),
            "unknown work can be freed"
        );
        let second = self
            .wins(again(&first), "a key resolved as not applied is free")
            .await;
        self.end(&second, Ending::Unknown).await;
        let stale = self
            .store
            .resolve(&record, Ending::Released)
            .await
            .expect("resolve");
        assert!(!stale, "a verdict on one run does not settle the next");
    }

    async fn only_settled_or_repeatable_work_expires(&self) {
        self.store.sweep().await.expect("sweep");
        let brief = |name| Claim {
            ttl: BRIEF,
            ..self.claim(name)
        };
        let running = self
            .start(Claim {
                rerun: true,
                ..brief("running")
            })
            .await;
        let lost = self
            .start(Claim {
                lease: BRIEF,
                ..brief("lost for long")
            })
            .await;
        self.start(Claim {
            lease: BRIEF,
            rerun: true,
            ..brief("lost and repeatable")
        })
        .await;
        let unknown = self.start(brief("unknown")).await;
        self.end(&unknown, Ending::Unknown).await;
        for name in ["expired", "swept"] {
            self.end(&self.start(brief(name)).await, done(name)).await;
        }
        pass().await;

        let reused = self
            .wins(
                self.claim("expired"),
                "an expired key is free before any sweep",
            )
            .await;
        let (_, result) = self
            .finds(&reused, State::Running, "an expired key starts afresh")
            .await;
        assert!(result.is_none(), "an expired result is gone");
        assert_eq!(
            self.store.sweep().await.expect("sweep"),
            2,
            "a sweep deletes exactly the expired records"
        );
        self.finds(&running, State::Running, "running work outlives ttl")
            .await;
        self.finds(&lost, State::Unknown, "a lost owner's work outlives ttl")
            .await;
        self.finds(&unknown, State::Unknown, "unknown work outlives ttl")
            .await;
    }

    async fn purging_leaves_keys_blocked(&self) {
        let about = |subject: &str, name| Claim {
            subject: Some(subject.into()),
            rerun: true,
            ..self.claim(name)
        };
        let finished = self.start(about(&self.service, "finished")).await;
        let running = self.start(about(&self.service, "still running")).await;
        let unrelated = self.start(about("someone else", "unrelated")).await;
        self.end(&finished, done("private")).await;
        self.end(&unrelated, done("private")).await;
        assert_eq!(
            self.store.purge(&self.service).await.expect("purge"),
            1,
            "a purge counts the results it removed"
        );
        self.end(&running, done("private")).await;
        for claim in [finished, running] {
            let (_, result) = self
                .finds(&claim, State::Purged, "a purged key stays blocked")
                .await;
            assert!(result.is_none(), "a purged result is gone");
        }
        self.finds(&unrelated, State::Done, "a purge spares other subjects")
            .await;
    }

    async fn listing_filters(&self) {
        let service = format!("{}-list", self.service);
        for (scope, name, lease) in [("x", "3", LONG), ("y", "2", BRIEF), ("x", "1", LONG)] {
            self.start(Claim {
                key: Key::new(&*service, scope, name),
                lease,
                ..self.claim("")
            })
            .await;
            pass().await;
        }
        let all = Filter {
            service: Some(service),
            ..Filter::default()
        };
        for (filter, expected) in [
            (all.clone(), "321"),
            (
                Filter {
                    limit: 2,
                    ..all.clone()
                },
                "32",
            ),
            (
                Filter {
                    scope: Some("x".into()),
                    ..all.clone()
                },
                "31",
            ),
            (
                Filter {
                    name: Some("1".into()),
                    ..all.clone()
                },
                "1",
            ),
            (
                Filter {
                    state: Some(State::Unknown),
                    ..all
                },
                "2",
            ),
        ] {
            let records = self.store.list(&filter).await.expect("list");
            let names: String = records.iter().map(|record| record.key.name()).collect();
            assert_eq!(
                names, expected,
                "a list has the matching records, oldest first: {filter:?}"
            );
        }
    }
}
