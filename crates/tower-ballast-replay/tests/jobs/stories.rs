use crate::site::{Site, json, says, step};

#[tokio::test]
async fn a_story_gives_the_cause_what_it_affects_and_the_way_back() {
    let site = Site::new().await;
    site.write("used", "");
    site.write("apart", "");
    let steps = [
        step("a", "echo $n >out/o", "inputs = ['used']\noutputs = ['o']"),
        step("b", "true", "after = ['a']"),
        step("c", "true", "inputs = ['apart']"),
    ];
    let body = format!(
        "inputs.used.path = 'used'\ninputs.apart.path = 'apart'\n{}",
        steps.concat()
    );
    let (first, second) = (site.run(&body).await, site.run(&body).await);
    let story = site
        .runner
        .story(site.replay(&second).await.run_id())
        .await
        .unwrap();
    let affected = |list: &str| {
        let items = json(&story)[list].as_array().unwrap().clone();
        items
            .into_iter()
            .filter(|item| item["affected"] == true)
            .map(|item| item["name"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(affected("steps"), ["a", "b"]);
    assert_eq!(affected("inputs"), ["used"]);
    says(
        &story,
        &[
            "(diverged)",
            "-2\n+3",
            &format!("would restore release {}", first.run_id()),
            "g CO2e (estimate",
        ],
    );
}

#[tokio::test]
async fn logs_and_reasons_stay_text() {
    let site = Site::new().await;
    let run = site
        .run(&step(
            "a",
            r#"printf '</pre><script>alert(1)</script>\033[2J' >&2; exit 1"#,
            "",
        ))
        .await;
    let story = site.runner.story(run.run_id()).await.unwrap();
    assert!(!story.to_string().contains('\x1b'));
    says(story.to_html(), &["&#60;/pre&#62;&#60;script&#62;"]);

    let replay = site
        .runner
        .replay(
            run.run_id(),
            tower_ballast_replay::ReplayOptions::new("<img src=x>"),
        )
        .await
        .unwrap();
    let page = site.runner.story(replay.run_id()).await.unwrap().to_html();
    assert!(
        !page.contains("<script") && !page.contains("<img"),
        "{page}"
    );
}
