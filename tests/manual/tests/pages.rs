//! Every link leads somewhere, and every program has a suite that runs it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use manual::{Page, programs, root};

#[test]
fn every_relative_link_and_anchor_resolves() {
    let tracked = tracked_files();
    let mut faults = Vec::new();
    for path in tracked.iter().filter(|path| is_markdown(path)) {
        faults.extend(broken_links(&Page::read(path).unwrap(), &tracked));
    }
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}

#[test]
fn the_readme_links_every_page() {
    let pages = Page::manual().unwrap();
    let (readme, others) = pages.split_first().unwrap();
    let linked = Vec::from_iter(readme.links.iter().filter_map(|(_, link)| file_of(readme, link)));
    let paths = others.iter().map(|page| &page.path);
    let unlinked = Vec::from_iter(paths.filter(|path| !linked.contains(path)));
    assert!(unlinked.is_empty(), "README.md has no link to {unlinked:?}");
}

#[test]
fn a_suite_runs_every_program() {
    for program in programs(&Page::manual().unwrap()) {
        let Some(suite) = program.suite else {
            panic!("no suite runs {}; give it one in tests/manual/src/programs.rs", program.name);
        };
        let script = fs::read_to_string(root().join("scripts/suites").join(suite)).unwrap();
        let is_run = script.replace('"', "").contains(&format!("scripts/run-manual {suite}"));
        assert!(is_run, "scripts/suites/{suite} must call scripts/run-manual for {}", program.name);
    }
}

#[test]
fn broken_links_are_found() {
    let text = "# A `b_c`, d\n# A `b_c`, d\n\n\
        [1](#a-b_c-d) [2](#a-b_c-d-1) [3](../crates) [4](https://example.com/x) `[5](code.md)`\n\n\
        [6](#a-b_c-d-2) ![7](absent.svg) [8](../README.md#absent) [9](../../)\n";
    let faults = broken_links(&Page::parse(Path::new("docs/c.md"), text), &tracked_files());
    let links = Vec::from_iter(faults.iter().filter_map(|fault| fault.split(' ').nth(1)));
    assert_eq!(links, ["#a-b_c-d-2", "absent.svg", "../README.md#absent", "../../"]);
    assert!(faults[0].starts_with("docs/c.md:6: "), "{faults:?}");
}

fn broken_links(page: &Page, tracked: &[PathBuf]) -> Vec<String> {
    let fault = |link: &str| {
        let is_tracked = |file: &PathBuf| tracked.iter().any(|path| path.starts_with(file));
        let Some(file) = file_of(page, link).filter(is_tracked) else {
            return Some("leads to no tracked file");
        };
        let anchor = link.split_once('#').filter(|_| is_markdown(&file))?.1.to_owned();
        let target = if file == page.path { page } else { &Page::read(&file).unwrap() };
        (!target.anchors.contains(&anchor)).then_some("leads to no heading")
    };
    let relative = page.links.iter().filter(|(_, link)| !link.contains("://"));
    let path = page.path.display();
    relative
        .filter_map(|(line, link)| Some(format!("{path}:{line}: {link} {}", fault(link)?)))
        .collect()
}

/// The file or directory that `link` leads to, from the root, if it exists in the repository.
fn file_of(page: &Page, link: &str) -> Option<PathBuf> {
    let file = match link.split('#').next()? {
        "" => page.path.clone(),
        relative => page.path.parent()?.join(relative),
    };
    let file = root().join(file).canonicalize().ok()?;
    Some(file.strip_prefix(root().canonicalize().ok()?).ok()?.into())
}

fn tracked_files() -> Vec<PathBuf> {
    let listing =
        Command::new("git").args(["ls-files", "-z"]).current_dir(root()).output().unwrap();
    assert!(listing.status.success(), "git cannot list this checkout's files: {listing:?}");
    String::from_utf8(listing.stdout).unwrap().split_terminator('\0').map(Into::into).collect()
}

fn is_markdown(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "md")
}
