//! `ballast init`, `ballast completions`, and the files in `deploy/`.

use std::fs;

use serde::Deserialize;
use serde_json::Value;

use crate::proxy::rig::{Proxy, Upstream, reply};
use crate::support::{ballast, folder, repository};

#[test]
fn each_preset_gets_a_policy_that_is_valid_with_and_without_its_comment_marks() {
    let folder = folder(&[]);
    let schema = ballast(&folder, &["schema"]).json();
    for preset in schema["definitions"]["preset"]["anyOf"][0]["enum"]
        .as_array()
        .unwrap()
    {
        let (preset, file) = (preset.as_str().unwrap(), "config/api.toml");
        let settings = || {
            let checked = ballast(&folder, &["check", "--strict", "config"]);
            assert_eq!(checked.code, 0, "{preset}: {}", checked.stdout);
            let settings = ballast(&folder, &["explain", "--json", file]).json()["settings"].take();
            [
                "preset",
                "adaptive",
                "timeout.attempt",
                "timeout.total",
                "retry.max_attempts",
            ]
            .map(|key| settings[key]["value"].clone())
        };
        assert_eq!(
            ballast(&folder, &["init", file, "--preset", preset]).code,
            0
        );
        let written = settings();
        assert!(written[0] == preset && written[1] == true, "{written:?}");

        let path = folder.path().join(file);
        let text = fs::read_to_string(&path).unwrap();
        let uncommented = text.lines().map(|line| match line.strip_prefix("# ") {
            Some(setting) if setting.contains(" = ") => setting,
            _ => line,
        });
        fs::write(&path, uncommented.collect::<Vec<_>>().join("\n")).unwrap();
        assert_eq!(settings(), written);
        fs::remove_file(path).unwrap();
    }
}

#[test]
fn init_overwrites_nothing_and_writes_only_a_services_file() {
    let folder = folder(&[("api.toml", "# mine")]);
    assert_eq!(ballast(&folder, &["init", "api.toml"]).code, 1);
    for name in ["api", "defaults.toml", "a.job.toml", ".a.toml", "config/"] {
        assert_eq!(ballast(&folder, &["init", name]).code, 2, "{name}");
    }
    assert_eq!(
        fs::read_to_string(folder.path().join("api.toml")).unwrap(),
        "# mine"
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[cfg(unix)]
#[test]
fn bash_completes_commands_flags_and_presets() {
    let script = ballast(".", &["completions", "bash"]).stdout;
    for (words, completed) in [
        ("aud", "audit"),
        ("audit prune --o", "--older-than"),
        ("init --preset mo", "model"),
    ] {
        let ask = format!(
            r#"COMP_WORDS=(ballast {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
               _ballast ballast "${{COMP_WORDS[COMP_CWORD]}}" "${{COMP_WORDS[COMP_CWORD - 1]}}"; echo "${{COMPREPLY[*]}}""#
        );
        let folder = folder(&[("ask", &format!("{script}{ask}"))]);
        let bash = crate::support::finish(
            std::process::Command::new("bash").arg(folder.path().join("ask")),
        );
        assert_eq!(bash.stdout.trim(), completed, "{}", bash.stderr);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_deployment_starts_a_proxy_that_answers_its_probes() {
    let read = |name| fs::read_to_string(repository().join("deploy").join(name)).unwrap();
    let (dockerfile, unit, manifest) = (
        read("Dockerfile"),
        read("ballast.service"),
        read("kubernetes.yaml"),
    );
    let after = |text: &str, start| {
        text.lines()
            .find_map(|line| line.strip_prefix(start))
            .unwrap()
            .to_owned()
    };
    let objects = serde_yaml_ng::Deserializer::from_str(&manifest).map(Value::deserialize);
    let objects: Vec<_> = objects.map(Result::unwrap).collect();
    let sidecar = &objects[1]["spec"]["template"]["spec"]["initContainers"][0];
    let commands: [Vec<String>; 3] = [
        serde_json::from_str(&after(&dockerfile, "CMD ")).unwrap(),
        shlex::split(&after(&unit, "ExecStart=/usr/local/bin/ballast ")).unwrap(),
        serde_json::from_value(sidecar["args"].clone()).unwrap(),
    ];

    let upstream = Upstream::start(|_, _| async { reply(200, "") }).await;
    let policy = objects[0]["data"]["weather-api.toml"].as_str().unwrap();
    let policy = policy.replace("https://api.example.com", &upstream.url);
    for command in commands {
        assert_eq!(command[0], "proxy");
        let here = command[1..].iter().map(|word| match word.as_str() {
            "/etc/ballast" => ".",
            address if address.contains(':') => "127.0.0.1:0",
            word => word,
        });
        let proxy = Proxy::start_in(
            folder(&[("weather-api.toml", &policy)]),
            &Vec::from_iter(here),
        )
        .await;
        assert_eq!(proxy.call("GET", "/").await.status(), 200);
        for probe in ["startupProbe", "livenessProbe"] {
            let path = sidecar[probe]["httpGet"]["path"].as_str().unwrap();
            assert_eq!(proxy.admin(path).await.0, 200, "{path}");
        }
    }
    assert_eq!(upstream.requests(), 3);
}
