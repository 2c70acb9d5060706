use std::fs;
use std::time::Duration;

use super::{folder, load, parse};
use crate::idempotency::Scope;

#[test]
fn a_duration_means_the_same_however_it_is_spelled() {
    for text in [
        "90s",
        "90 S",
        " 1.5m ",
        "1m30s",
        "1 min 30 sec",
        "90000 ms",
        "0.025 Hours",
    ] {
        assert_eq!(
            parse(&format!("timeout.attempt = '{text}'"))
                .base
                .timeout
                .attempt,
            Duration::from_secs(90)
        );
    }
}

#[test]
fn sizes_tell_decimal_from_binary() {
    for (text, bytes) in [
        ("1.5 kib", 1_536),
        ("2MB", 2_000_000),
        ("2 MiB", 2 << 20),
        ("0B", 0),
    ] {
        assert_eq!(
            parse(&format!("http.buffer_limit = '{text}'"))
                .base
                .http
                .buffer_limit,
            bytes
        );
    }
}

#[test]
fn letter_case_in_values_makes_no_difference() {
    let toml = |case: fn(&str) -> String| {
        let [preset, jitter, key, header, scope] =
            ["http-api", "full", "stage", "x-left", "header:x-tenant"].map(case);
        format!(
            "preset = '{preset}'\nretry.jitter = '{jitter}'\nbreaker.key = ['{key}']
             timeout.headers = ['{header}']\nidempotency.scope = '{scope}'"
        )
    };
    let upper = parse(&toml(str::to_uppercase)).base;
    assert_eq!(upper, parse(&toml(str::to_lowercase)).base);
    assert_eq!(
        upper.idempotency.unwrap().scope,
        Scope::Header("x-tenant".into())
    );
}

#[test]
fn a_file_saved_on_windows_gives_the_same_policy() {
    let text = "# caf\u{e9}\n[retry]\nmax_attempts = 3\n";
    let folder = folder(&[("a.toml", text)]);
    let expected = load(&folder).unwrap().get("a").unwrap().clone();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for bytes in [
        windows.clone().into_bytes(),
        text.replace('\n', "\r").into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        fs::write(folder.path().join("a.toml"), bytes).unwrap();
        assert_eq!(load(&folder).unwrap().get("a").unwrap(), &expected);
    }
    fs::write(folder.path().join("a.toml"), b"\n# caf\xe9").unwrap();
    assert!(
        load(&folder)
            .unwrap_err()
            .to_string()
            .contains("a.toml:2: error: is not UTF-8")
    );
}

#[test]
fn the_flat_json_template_is_a_policy() {
    let json = r#"{"max_attempts": 4, "base_delay_sec": 0.25, "max_delay_sec": 20, "jitter": "full",
        "timeout_sec": 7, "retryable_errors": ["HTTP_408", "S3_SlowDown"]}"#;
    let toml =
        "timeout.attempt = '7s'\n[retry]\nmax_attempts = 4\nbase_delay = '250ms'\nmax_delay = '20s'
        only_retry = ['HTTP_408', 'S3_SlowDown']";
    assert_eq!(
        load(&folder(&[("a.json", json)]))
            .unwrap()
            .get("a")
            .unwrap()
            .base,
        parse(toml).base
    );
}

#[test]
fn a_multi_line_string_is_the_same_however_its_lines_end() {
    use crate::policy::reading::{Problems, read_toml};

    for end in ["\n", "\r\n", "\r"] {
        let text = ["\u{feff}# A job", "run = '''", "one", "two'''"].join(end);
        let mut problems = Problems::default();
        let run = read_toml("a.job.toml".as_ref(), &text, &mut problems, |top| {
            top.get("run")?.word()
        });
        assert_eq!(run.as_deref(), Some("one\ntwo"), "{end:?}");
        assert_eq!(problems.finish(), Ok(Vec::new()));
    }
}
