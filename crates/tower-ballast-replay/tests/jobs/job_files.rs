use tower_ballast::policy::Severity;
use tower_ballast_replay::{ErrorKind, Job};

use crate::site::{Site, says, step};

fn refusal(body: &str) -> String {
    let error = Job::parse(&format!("name = 'j'\n{body}"), std::env::temp_dir()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidJob);
    error.to_string()
}

#[test]
fn a_bad_step_is_refused_with_its_line_and_a_remedy() {
    for (setting, message) in [
        ("after = ['a']", "cycle: a -> a"),
        ("after = ['b']", "cycle: a -> b -> a"),
        ("after = ['nowhere']", "no step named \"nowhere\""),
        ("inputs = ['dta']", "did you mean `data`?"),
        ("inputs = ['b']", "list `b` in `after`"),
        ("outputs = ['../x']", "escapes its folder"),
        ("outputs = ['/x']", "escapes its folder"),
        ("outputs = 'x'", "expected a list"),
        ("code = ['lib/../../x']", "escapes its folder"),
        ("code = ['..\\x']", "separate folders with `/`"),
        ("code = ['out/x']", "own `in/` or `out/`"),
        ("ouputs = []", "did you mean `outputs`?"),
        ("effect = 'idempotent'", "is none of"),
        ("timeout = 10", "needs a unit"),
        ("retry.max_attempts = 4", "from 1 to 3"),
        ("retry.jitter = 'none'", "unknown key"),
        ("compare.json.ignore = ['id']", "write \"/id\""),
        ("compare.command = 'diff -q'", "never a shell string"),
    ] {
        let body = format!(
            "inputs.data.path = 'd'\nsteps.b = {{ run = ['true'], after = ['a'] }}\n[steps.a]\nrun = ['true']\n{setting}"
        );
        says(refusal(&body), &[":6: error", message]);
    }
}

#[test]
fn a_step_with_no_outputs_must_state_its_effect() {
    for step in [
        "run = ['mail']",
        "run = ['mail'], outputs = []",
        "call = 'mail'",
    ] {
        says(
            refusal(&format!("steps.a = {{ {step} }}")),
            &[":2: error", "must state its `effect`", "\"irreversible\""],
        );
    }
}

#[test]
fn an_input_that_cannot_be_frozen_is_refused() {
    for (setting, message) in [
        ("inputs.x.path = '../d'", "escapes its folder"),
        ("inputs.x.stac = '/d.json'", "escapes its folder"),
        ("inputs.x.uri = 'lakefs://repo/main/f'", "`main` is mutable"),
        ("inputs.x.uri = 'lakefs://repo/0abc12/f'", "is ambiguous"),
        ("inputs.x.uri = 's3://bucket/key'", "add `?versionId="),
        (
            "inputs.x.uri = 's3://bucket/key?versionId=null'",
            "is mutable",
        ),
        ("inputs.x.uri = 'https://example.com/f'", "pin its content"),
        (
            "inputs.x = { path = 'd', uri = 'file:///d' }",
            "is ambiguous",
        ),
        ("inputs.'../x'.path = 'd'", "a name has"),
        ("inputs.a.path = 'd'", "an input has the same name"),
        ("models.m.path = 'm'", "`sha256` is required"),
        ("models.m.path = 'm'", "`version` is required"),
        ("models.m.path = 'm'", "`provenance` is required"),
        ("publish.to = '../elsewhere'", "escapes its folder"),
    ] {
        says(
            refusal(&format!("steps.a.run = ['true']\n{setting}")),
            &[message],
        );
    }
}

#[test]
fn a_long_chain_is_sorted_without_recursion() {
    let chain: String = (1..10_000)
        .map(|n| {
            format!(
                "steps.s{n} = {{ run = ['true'], after = ['s{}'], effect = 'pure' }}\n",
                n - 1
            )
        })
        .collect();
    Job::parse(
        &format!("name = 'j'\n{chain}steps.s0 = {{ run = ['true'], effect = 'pure' }}"),
        std::env::temp_dir(),
    )
    .unwrap();
    says(
        refusal(&format!(
            "{chain}steps.s0 = {{ run = ['true'], after = ['s9999'] }}"
        )),
        &["form a cycle"],
    );
}

#[tokio::test]
async fn a_file_saved_on_windows_gives_the_same_job() {
    let site = Site::new().await;
    let text = "\u{feff}name = 'j'\r\n[steps.a]\r\nrun = ['true']\r\neffect = 'Pure'\r\ntimeout = '1.5 Min'\r\n";
    site.write("utf8.job.toml", text);
    site.write(
        "utf16.job.toml",
        text.encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>(),
    );
    for file in ["utf8.job.toml", "utf16.job.toml"] {
        assert_eq!(Job::load(site.path(file)).unwrap().name(), "j");
    }
}

#[tokio::test]
async fn a_link_that_escapes_is_refused_before_anything_runs() {
    let (site, outside) = (Site::new().await, tempfile::NamedTempFile::new().unwrap());
    site.write("data/fine", "");
    std::os::unix::fs::symlink(outside.path(), site.path("data/link")).unwrap();
    let job = site.job(&format!(
        "inputs.data.path = 'data'\n{}",
        step("a", "true", "inputs = ['data']")
    ));
    says(
        site.runner.run(&job).await.unwrap_err(),
        &["input `data`", "escapes its folder"],
    );
    assert_eq!(site.starts("a"), 0);
    assert_eq!(
        Job::check(site.path("test.job.toml"))[0].severity(),
        Severity::Error
    );

    let named = format!(
        "inputs.data.uri = 'file://{}'\n{}",
        outside.path().display(),
        step("a", "test -f in/data", "inputs = ['data']")
    );
    assert_eq!(
        site.run(&named).await.state(),
        tower_ballast_replay::State::Complete
    );
}

#[tokio::test]
async fn a_control_character_in_a_job_or_an_item_is_never_printed_as_it_is() {
    let site = Site::new().await;
    let text = r#"inputs.a.uri = "lakefs://repo/\u001b[2J/a""#;
    let in_job = Job::parse(text, site.path("")).unwrap_err().to_string();

    site.write("item.json", r#"{"type": "Feature", "id": "\u001b[2J"}"#);
    let steps = step("s", "true", "inputs = ['a']");
    let job = site.job(&format!("inputs.a.stac = 'item.json'\n{steps}"));
    let in_run = site.runner.run(&job).await.unwrap_err().to_string();
    let in_check = Job::check(site.path("test.job.toml"))[0].to_string();
    for message in [in_job, in_run, in_check] {
        assert!(message.contains(r"`\u{1b}[2J`"), "{message:?}");
    }
}

#[test]
fn only_the_first_of_very_many_wrong_names_is_compared_with_every_step() {
    let steps = (0..10_000).map(|n| {
        step(
            &format!("load_{n}"),
            "true",
            &format!("effect = 'pure'\nafter = ['lode_{n}']"),
        )
    });
    let error = Job::parse(&format!("name = 'j'\n{}", String::from_iter(steps)), ".")
        .unwrap_err()
        .to_string();
    assert_eq!(error.matches("did you mean").count(), 1, "{error}");
}
