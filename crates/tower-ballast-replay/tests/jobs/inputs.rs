use std::fs;

use axum::{Router, response::Redirect, routing::get};
use serde_json::{Value, json};
use tower_ballast_replay::{Job, Outcome, ReplayOptions, State};

use crate::site::{Site, says, sha256, step};

fn item() -> Value {
    json!({
        "type": "Feature", "stac_version": "1.1.0", "id": "scene-1", "geometry": null, "links": [],
        "properties": { "version": "2", "datetime": "2024-05-01T10:00:00Z" },
        "assets": { "red": { "href": "../bands/red%20band.tif", "file:checksum": format!("1220{}", sha256("test")) } },
    })
}

fn stac_job(site: &Site, item: &Value) -> Job {
    site.write("bands/red band.tif", "test");
    site.write("items/scene.json", item.to_string());
    let copy = step(
        "a",
        "test -f in/scene/item.json && cp in/scene/assets/red out/o",
        "inputs = ['scene']\noutputs = ['o']",
    );
    site.job(&format!("inputs.scene.stac = 'items/scene.json'\n{copy}"))
}

#[tokio::test]
async fn a_frozen_stac_item_is_accepted_with_each_kind_of_checksum() {
    let site = Site::new().await;
    // Of the text `test`, by Python's hashlib.
    for checksum in [
        "12209f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08",
        "12109f86d081884c7d659a2feaa0c55ad015",
        "1310ee26b0dd4af7e749aa1a8ee3c10ae992",
        "1114a94a8fe5ccb19ba61c4c0873d391e987982fbbd3",
        "d50110098f6bcd4621d373cade4e832627b4f6",
        "90e4021044a8995dd50b6657a037a7839304535b",
    ] {
        let mut item = item();
        item["assets"]["red"]["file:checksum"] = checksum.into();
        item["stac_version"] = "1.0.0".into();
        item["properties"] = json!({ "version": "2", "datetime": null, "start_datetime": "2024-05-01T10:00:00.120Z", "end_datetime": "2024-05-01T10:00:00.500+00:00" });
        let job = stac_job(&site, &item);
        assert_eq!(
            site.runner.run(&job).await.unwrap().state(),
            State::Complete,
            "{checksum}"
        );
        site.write("bands/red band.tif", "tset");
        says(
            site.runner.run(&job).await.unwrap_err(),
            &["input `scene`", "asset `red`", "does not match"],
        );
    }
    assert_eq!(
        site.runner
            .replay("last", ReplayOptions::new("why"))
            .await
            .unwrap()
            .delta_ok(),
        Some(true)
    );
}

#[tokio::test]
async fn a_stac_item_that_is_not_frozen_is_refused_with_the_reason() {
    let site = Site::new().await;
    let times = |start, end| json!({ "version": "2", "datetime": null, "start_datetime": start, "end_datetime": end });
    for (pointer, value, message) in [
        ("/type", json!("Collection"), "not a STAC item"),
        ("/stac_version", json!("0.9.0"), "1.0 and 1.1"),
        ("/properties/version", Value::Null, "no version"),
        ("/properties/datetime", Value::Null, "no datetime"),
        (
            "/properties/datetime",
            json!("2024-05-01"),
            "write a time such as",
        ),
        (
            "/properties",
            times("2024-05-01T10:00:00Z", "2024-05-01T10:00:00.500Z"),
            "precision is inconsistent",
        ),
        (
            "/properties",
            times("2024-05-02T10:00:00Z", "2024-05-01T10:00:00Z"),
            "is before",
        ),
        ("/assets", json!({}), "no assets"),
        ("/assets/red/href", Value::Null, "no link"),
        ("/assets/red/href", json!("../../x"), "escapes its folder"),
        ("/assets/red/href", json!("gone.tif"), "is missing"),
        ("/assets/red/file:checksum", Value::Null, "no checksum"),
        (
            "/assets/red/file:checksum",
            json!(sha256("test")),
            "put `1220` in front",
        ),
        (
            "/assets/red/file:checksum",
            json!("12029f86"),
            "at least 16",
        ),
    ] {
        let mut item = item();
        *item.pointer_mut(pointer).unwrap() = value;
        says(
            site.runner.run(&stac_job(&site, &item)).await.unwrap_err(),
            &["input `scene`", message],
        );
    }
    assert_eq!(site.starts("a"), 0);
}

#[tokio::test]
async fn a_model_must_match_its_digest_and_its_version() {
    let site = Site::new().await;
    let job = |version| {
        let model = format!(
            "path = 'm.bin', sha256 = '{}', version = '{version}', provenance = 'trained here'",
            sha256("weights")
        );
        site.job(&format!(
            "models.m = {{ {model} }}\n{}",
            step("a", "test -f in/m", "inputs = ['m']")
        ))
    };
    site.write("m.bin", "other weights");
    says(
        site.runner.run(&job("1")).await.unwrap_err(),
        &["model `m`", "has changed"],
    );
    says(
        &Job::check(site.path("test.job.toml"))[0],
        &["error: model `m`", "has changed"],
    );
    site.write("m.bin", "weights");
    let run = site.runner.run(&job("1")).await.unwrap();

    job("2");
    let refused = site.replay(&run).await;
    assert_eq!(
        site.moves(refused.run_id()).await,
        "SNAPSHOT VALIDATE FAIL ESCALATE"
    );
    says(
        &refused,
        &[
            "model `m`",
            "used version 1",
            "names version 2",
            "--pinned-models",
        ],
    );
    let pinned = site
        .runner
        .replay(run.run_id(), ReplayOptions::new("why").pinned_models(true))
        .await
        .unwrap();
    assert_eq!(pinned.state(), State::Complete);
}

#[tokio::test]
async fn a_replay_refuses_an_input_that_is_lost_and_says_how_to_bring_it_back() {
    let site = Site::new().await;
    site.write("data", "frozen");
    let run = site
        .run(&format!(
            "inputs.data.path = 'data'\n{}",
            step("a", "true", "inputs = ['data']")
        ))
        .await;
    fs::remove_file(site.snapshot("frozen")).unwrap();
    fs::remove_file(site.path("data")).unwrap();
    says(
        site.replay(&run).await,
        &[
            "input `data`",
            "data is missing",
            "put back the content",
            &sha256("frozen"),
        ],
    );
    site.write("data", "edited");
    let refused = site.replay(&run).await;
    says(&refused, &["input `data`", "has changed"]);
    assert_eq!((refused.outcome(), site.starts("a")), (Outcome::Failed, 1));

    site.write("data", "frozen");
    assert_eq!(site.replay(&run).await.state(), State::Complete);
}

#[tokio::test]
async fn a_web_input_follows_redirects_and_is_held_to_its_digest() {
    let site = Site::new().await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let app = Router::new()
        .route("/latest", get(async || Redirect::temporary("/v1")))
        .route("/v1", get(async || "weights"));
    tokio::spawn(axum::serve(listener, app).into_future());
    let job = |path, content| {
        let copy = step("a", "cp in/m out/o", "inputs = ['m']\noutputs = ['o']");
        site.job(&format!(
            "inputs.m = {{ uri = 'http://{address}/{path}', sha256 = '{}' }}\n{copy}",
            sha256(content)
        ))
    };
    site.runner.run(&job("latest", "weights")).await.unwrap();
    assert_eq!(site.read("site/current/a/o"), "weights");
    says(
        site.runner.run(&job("latest", "older")).await.unwrap_err(),
        &["has changed"],
    );
    says(
        site.runner.run(&job("gone", "weights")).await.unwrap_err(),
        &["is missing"],
    );
}

#[tokio::test]
async fn a_download_that_is_cut_starts_over_a_limited_number_of_times() {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    };
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

    let plain = "http://ADDRESS/m";
    for (uri, cuts) in [(plain, 2), (plain, 3), ("s3://bucket/m", 2)] {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        // Without these, a web download cannot be resumed where it was cut.
        let version = match uri == plain {
            true => "",
            false => "etag: \"1\"\r\nlast-modified: Wed, 01 May 2024 10:00:00 GMT\r\n",
        };
        let requests = Arc::new(AtomicUsize::new(0));
        let seen = Arc::clone(&requests);
        tokio::spawn(async move {
            loop {
                let mut lines = BufReader::new(listener.accept().await.unwrap().0).lines();
                while lines
                    .next_line()
                    .await
                    .unwrap()
                    .is_some_and(|line| !line.is_empty())
                {}
                let body = if seen.fetch_add(1, Ordering::SeqCst) < cuts {
                    "wei"
                } else {
                    "weights"
                };
                let reply = format!(
                    "HTTP/1.1 200 OK\r\ncontent-length: 7\r\nconnection: close\r\n{version}\r\n{body}"
                );
                lines.get_mut().write_all(reply.as_bytes()).await.unwrap();
            }
        });
        let site = Site::new().await;
        let job = site.job(&format!(
            "inputs.m = {{ uri = '{}', sha256 = '{}' }}\n{}",
            uri.replace("ADDRESS", &address),
            sha256("weights"),
            step("a", "cp in/m out/o", "inputs = ['m']\noutputs = ['o']"),
        ));
        let runner = site.runner.clone().environment(crate::site::env(&[
            ("AWS_ENDPOINT_URL", &format!("http://{address}")),
            ("AWS_ACCESS_KEY_ID", "id"),
            ("AWS_SECRET_ACCESS_KEY", "key"),
            ("BALLAST_WEB__RETRY__MAX_ATTEMPTS", "3"),
            ("BALLAST_S3__RETRY__MAX_ATTEMPTS", "3"),
        ]));
        let run = runner.run(&job).await;
        assert_eq!(requests.load(Ordering::SeqCst), 3, "{uri}: {run:?}");
        if cuts == 2 {
            assert_eq!(site.read("site/current/a/o"), "weights");
        } else {
            says(run.unwrap_err(), &["input `m`"]);
            assert_eq!(site.starts("a"), 0);
        }
    }
}
