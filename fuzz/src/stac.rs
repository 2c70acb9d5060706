//! A STAC item and its multihashes, as `ballast check` reads them. No asset is opened.

use serde_json::Value;
use tower_ballast_replay::Job;

use crate::jobs::stays_inside;
use crate::policies::assert_safe_to_print;

const JOB: &str = "name = 'j'\ninputs.i.stac = 'item.json'\nsteps.s = { call = 'f', inputs = ['i'], effect = 'pure' }";

pub(crate) fn check(input: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let job = folder.path().join("j.job.toml");
    std::fs::write(&job, JOB).unwrap();
    std::fs::write(folder.path().join("item.json"), input).unwrap();
    let problems = Job::check(job);
    for problem in &problems {
        assert!(problem.message().contains("STAC item"), "{problem}");
        assert_safe_to_print(&problem.to_string());
    }
    if problems.is_empty() {
        let json = input.strip_prefix(b"\xef\xbb\xbf").unwrap_or(input);
        assert_frozen(&serde_json::from_slice(json).unwrap());
    }
    problems.is_empty()
}

/// Every asset is pinned, and is neither read from outside the folder nor written there.
fn assert_frozen(item: &Value) {
    assert!(item["properties"]["version"].is_string());
    let assets = item["assets"].as_object().unwrap();
    assert!(!assets.is_empty());
    for (key, asset) in assets {
        assert!(stays_inside(key) && !key.contains('/'));
        let href = asset["href"].as_str().unwrap();
        assert!(!href.to_ascii_lowercase().starts_with("file:/") || !href.contains("://"));
        assert!(href.contains("://") || href.contains('%') || stays_inside(href));
        let checksum = asset["file:checksum"].as_str().unwrap();
        assert!(checksum.len() >= 2 * (2 + 16) && checksum.bytes().all(|b| b.is_ascii_hexdigit()));
    }
}
