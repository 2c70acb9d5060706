//! Links within the repository.

use anyhow::{Result, ensure};

use super::page::Page;

pub(super) fn check(link: &str, page: &Page) -> Result<()> {
    if link.contains("://") {
        return Ok(());
    }
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    ensure!(page.resolve(file).exists(), "{link}: no such file");
    let has_anchor = |page: &Page| page.anchors.iter().any(|known| known == anchor);
    let is_found = match (file, anchor) {
        (_, "") => true,
        ("", _) => has_anchor(page),
        _ => has_anchor(&Page::read(&page.resolve(file))),
    };
    ensure!(is_found, "{link}: no heading has that anchor");
    Ok(())
}
