//! The parts of a Markdown file that tests look at.

use std::path::{Path, PathBuf};
use std::{fs, io};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// The root of the repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is tests/manual")
}

/// A Markdown file.
#[derive(Default)]
pub struct Page {
    /// From the root of the repository.
    pub path: PathBuf,
    /// Its fenced blocks, in order.
    pub blocks: Vec<Block>,
    /// The line and the destination of each link and image.
    pub links: Vec<(usize, String)>,
    /// The anchors that GitHub gives its headings.
    pub anchors: Vec<String>,
}

/// A fenced block.
#[derive(Clone)]
pub struct Block {
    /// The line of its opening fence, from 1.
    pub line: usize,
    /// What follows that fence.
    pub info: String,
    /// Its contents.
    pub text: String,
}

impl Block {
    /// The first word after the fence.
    pub fn language(&self) -> &str {
        self.info.split_whitespace().next().unwrap_or_default()
    }

    /// The name of its file, if it is a whole program.
    pub fn title(&self) -> Option<&str> {
        let rest = self.info.split_once("title=")?.1;
        rest.trim_start_matches(['"', '\'']).split(['"', '\'']).next()
    }

    /// Whether it shows what was printed.
    pub fn is_output(&self) -> bool {
        self.info == "text output"
    }
}

impl Page {
    /// README.md, and then the pages in docs/.
    pub fn manual() -> io::Result<Vec<Page>> {
        let mut paths = vec![PathBuf::from("README.md")];
        for entry in fs::read_dir(root().join("docs"))? {
            paths.push(Path::new("docs").join(entry?.file_name()));
        }
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "md"));
        paths.sort();
        paths.iter().map(|path| Page::read(path)).collect()
    }

    /// `path` counts from the root of the repository.
    pub fn read(path: &Path) -> io::Result<Page> {
        let text = fs::read_to_string(root().join(path)).map_err(|cause| {
            io::Error::new(cause.kind(), format!("cannot read {}: {cause}", path.display()))
        })?;
        Ok(Page::parse(path, &text))
    }

    /// The page that a file at `path` would be with this `text`.
    pub fn parse(path: &Path, text: &str) -> Page {
        let mut page = Page { path: path.into(), ..Page::default() };
        let line_at = |offset: usize| 1 + text[..offset].matches('\n').count();
        // The text since the last heading or block began.
        let (mut inner, mut info) = (String::new(), None);
        for (event, span) in Parser::new_ext(text, Options::ENABLE_TABLES).into_offset_iter() {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push((line_at(span.start), dest_url.into_string()));
                }
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(words))) => {
                    (inner, info) = (String::new(), Some(words.into_string()));
                }
                Event::Start(Tag::Heading { .. }) => inner.clear(),
                Event::Text(words) | Event::Code(words) => inner.push_str(&words),
                Event::End(TagEnd::Heading(_)) => page.add_anchor(&inner),
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.extend(info.take().map(|info| Block {
                        line: line_at(span.start),
                        info,
                        text: inner.clone(),
                    }))
                }
                _ => {}
            }
        }
        page
    }

    fn add_anchor(&mut self, heading: &str) {
        let mut plain = heading.to_lowercase().replace(' ', "-");
        plain.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
        let (mut anchor, mut repeats) = (plain.clone(), 0);
        while self.anchors.contains(&anchor) {
            repeats += 1;
            anchor = format!("{plain}-{repeats}");
        }
        self.anchors.push(anchor);
    }
}
