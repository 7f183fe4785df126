//! Links between the pages, and to the repository's files.

use std::fs;
use std::path::Path;

use super::pages::list_pages;

/// Returns the anchors of `page`, as GitHub derives them from its headings.
fn list_anchors(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let convert_line = |line: &str| {
        if let Some(rest) = line.strip_prefix("<a id=\"") {
            return rest.split('"').next().map(String::from);
        }
        let mut anchor = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
        anchor.retain(|character| character.is_alphanumeric() || " -_".contains(character));
        Some(anchor.replace(' ', "-"))
    };
    text.lines().filter_map(convert_line).collect()
}

#[test]
fn every_link_has_a_target() {
    let mut broken_links = Vec::new();
    for page in list_pages() {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if path.is_empty() { page.clone() } else { page.with_file_name(path) };
            let has_anchor = || anchor.is_empty() || list_anchors(&target).contains(&anchor.into());
            if !target.exists() || !has_anchor() {
                broken_links.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken_links, [""; 0]);
}
