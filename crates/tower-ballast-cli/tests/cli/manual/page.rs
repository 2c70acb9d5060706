//! The parts of a Markdown page that can go stale.

use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// Each part comes with its line.
#[derive(Default)]
pub(super) struct Page {
    pub(super) path: PathBuf,
    pub(super) blocks: Vec<(usize, Block)>,
    pub(super) spans: Vec<(usize, String)>,
    pub(super) links: Vec<(usize, String)>,
    pub(super) anchors: Vec<String>,
}

pub(super) struct Block {
    pub(super) kind: String,
    pub(super) code: String,
}

impl Page {
    pub(super) fn read(path: &Path) -> Self {
        Self::parse(path, &std::fs::read_to_string(path).unwrap())
    }

    pub(super) fn parse(path: &Path, text: &str) -> Self {
        let mut page = Page {
            path: path.to_owned(),
            ..Page::default()
        };
        // The text since the last heading or code block began.
        let mut inner = String::new();
        let mut kind = String::new();
        for (event, range) in Parser::new_ext(text, Options::ENABLE_TABLES).into_offset_iter() {
            let line = text[..range.start].matches('\n').count() + 1;
            match event {
                Event::Start(Tag::Heading { .. }) => inner.clear(),
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&inner)),
                Event::Start(Tag::CodeBlock(fence)) => {
                    inner.clear();
                    if let CodeBlockKind::Fenced(info) = fence {
                        kind = info.into_string();
                    }
                }
                Event::End(TagEnd::CodeBlock) => {
                    let (kind, code) = (std::mem::take(&mut kind), inner.clone());
                    page.blocks.push((line, Block { kind, code }));
                }
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push((line, dest_url.into_string()));
                }
                Event::Code(span) => {
                    inner.push_str(&span);
                    page.spans.push((line, span.into_string()));
                }
                Event::Text(text) => inner.push_str(&text),
                _ => {}
            }
        }
        page
    }

    pub(super) fn resolve(&self, link: &str) -> PathBuf {
        self.path.parent().unwrap().join(link)
    }
}

/// As GitHub names a heading.
fn anchor(heading: &str) -> String {
    let kept = |c: char| c.is_alphanumeric() || matches!(c, '-' | '_');
    heading
        .to_lowercase()
        .replace(' ', "-")
        .replace(|c| !kept(c), "")
}
