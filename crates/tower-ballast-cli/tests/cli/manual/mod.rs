//! Checks the README and the manual against the product: every code block, command and link.
//!
//! | Fence | Must be |
//! | --- | --- |
//! | `rust` | Consecutive lines of a compiled file that the page links to |
//! | `toml`, `toml job`, `toml scenario` | A valid policy, job or scenario |
//! | `toml cargo` | Dependencies whose packages and features exist, where they are ours |
//! | `cedar` | Valid governance rules |
//! | `sh` | Commands that parse, and name files, targets and variables that exist |
//! | `text` | Plain output. Lines that start with `$ ` are commands |

mod arguments;
mod blocks;
mod cargo;
mod links;
mod page;
mod problems;
mod shell;
mod workspace;

use self::page::Page;
use self::workspace::root;

fn problems(page: &Page) -> Vec<String> {
    let blocks = page
        .blocks
        .iter()
        .map(|(line, block)| (line, blocks::check(block, page)));
    let spans = page
        .spans
        .iter()
        .map(|(line, span)| (line, shell::check_mention(span, page)));
    let links = page
        .links
        .iter()
        .map(|(line, link)| (line, links::check(link, page)));
    let file = page.path.strip_prefix(root()).unwrap().display();
    blocks
        .chain(spans)
        .chain(links)
        .filter_map(|(line, result)| Some(format!("{file}:{line}: {:#}", result.err()?)))
        .collect()
}

#[test]
fn every_snippet_and_link_is_right() {
    let pages: Vec<_> = workspace::files("md").map(Page::read).collect();
    assert!(
        pages
            .iter()
            .any(|page| page.path.ends_with("docs/guides/retries.md"))
    );
    let problems: Vec<_> = pages.iter().flat_map(problems).collect();
    assert!(problems.is_empty(), "\n{}\n", problems.join("\n"));
}

#[test]
fn the_architecture_page_names_every_crate_and_every_folder_of_the_core() {
    let page = Page::read(&root().join("docs/architecture.md"));
    for (parent, prefix) in [("crates", "crates/"), ("crates/tower-ballast/src", "")] {
        let entries = root().join(parent).read_dir().unwrap().map(Result::unwrap);
        for folder in entries.filter(|entry| entry.path().is_dir()) {
            let name = format!("{prefix}{}", folder.file_name().display());
            assert!(page.spans.iter().any(|(_, span)| *span == name), "{name}");
        }
    }
}

#[test]
fn each_kind_of_mistake_is_found() {
    let fenced = [
        ("rust", "let plain = Client::new();", "not an excerpt"),
        (
            "rust",
            "mod flaky;\nconst CALLS: usize = 100;",
            "not an excerpt",
        ),
        ("toml", "retry.max_atempts = 3", "max_atempts"),
        (
            "toml job",
            "name = 'a'\n[steps.b]\nrun = ['true']\nafter = ['ghost']",
            "ghost",
        ),
        (
            "toml scenario",
            "rat = 20\nfaults = [{ from = '1s', until = '2s', error_rate = 1 }]",
            "did you mean `rate`?",
        ),
        (
            "toml cargo",
            "[dependencies]\ntower-ballast = { features = ['axum'] }",
            "no feature `axum`",
        ),
        ("cedar", "allow (principal, action, resource);", "allow"),
        ("sh", "ballast check config --strikt", "--strikt"),
        ("sh", "ballast story last [--htm story.html]", "--htm"),
        ("sh", "curl localhost && ballast approve last", "--by"),
        (
            "sh",
            "ballast explain config/ghost.toml",
            "config/ghost.toml",
        ),
        ("sh", "BALLAST_WEATHER_API__RETRY__TRIES=2", "TRIES"),
        ("sh", "export BALLAST_GHOST=1", "BALLAST_GHOST"),
        ("sh", "cargo test -p ghost", "no package `ghost`"),
        (
            "sh",
            "cargo run -p tower-ballast --example etl",
            "no example `etl`",
        ),
        ("sh", "cargo test --test layers ghost_test", "ghost_test"),
        (
            "sh",
            "tests/servers/run --only nginx --test ghost",
            "no test `ghost`",
        ),
        ("sh", "ballast audit export --after soon", "soon"),
        ("sh", "ballast audit export --after N --ghost", "--ghost"),
        ("sh", "balast check config", "balast"),
        ("text", "$ ballast chek config\nok", "chek"),
        ("json", "{}", "not checked"),
        ("", "anything", "not checked"),
    ];
    let inline = [
        ("`ballast keys --ghost`", "--ghost"),
        ("`cargo run --example ghost`", "no example `ghost`"),
        ("[a](ghost.md)", "ghost.md"),
        ("![a](ghost.svg)", "ghost.svg"),
        ("[a](guides/retries.md#ghost)", "no heading"),
        ("[a](#ghost)", "no heading"),
    ];
    let fenced = fenced.map(|(kind, code, cause)| (format!("```{kind}\n{code}\n```"), cause));
    for (mistake, cause) in fenced
        .into_iter()
        .chain(inline.map(|(text, cause)| (text.into(), cause)))
    {
        let text = format!("[The source](../examples/quickstart/main.rs)\n\n{mistake}\n");
        let found = problems(&Page::parse(&root().join("docs/new.md"), &text));
        let is_named =
            |problem: &str| problem.starts_with("docs/new.md:3: ") && problem.contains(cause);
        assert!(
            matches!(&found[..], [problem] if is_named(problem)),
            "{mistake}\n{found:?}"
        );
    }
}
