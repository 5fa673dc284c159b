//! The manual's whole programs, and which suite runs each.

use std::path::Path;
use std::{env, fs, io};

use crate::{Block, Page, root};

/// A block with a title.
pub struct Program {
    /// Its page and line, such as `tutorial-12`.
    pub name: String,
    /// The name of its file.
    pub title: String,
    /// Its source.
    pub code: String,
    /// Lines that it must print on two ranks.
    pub output: String,
    /// The script in scripts/suites that runs it.
    pub suite: Option<&'static str>,
}

/// Those of all `pages`, in order.
pub fn programs(pages: &[Page]) -> Vec<Program> {
    let mut programs = Vec::new();
    for page in pages {
        let stem = page.path.file_stem().unwrap_or_default().to_string_lossy();
        for (index, block) in page.blocks.iter().enumerate() {
            let Some(title) = block.title() else { continue };
            let after = page.blocks[index + 1..].iter().take_while(|next| next.title().is_none());
            programs.push(Program {
                name: format!("{stem}-{}", block.line),
                title: title.into(),
                code: block.text.clone(),
                output: after.filter(|next| next.is_output()).map(|next| &*next.text).collect(),
                suite: suite(&stem, block),
            });
        }
    }
    programs
}

/// A Python program goes to the suite that has its page's framework.
fn suite(page: &str, block: &Block) -> Option<&'static str> {
    let needs_framework = ["halay_candle", "halay_burn"].iter().any(|it| block.text.contains(it));
    Some(match (block.language(), page) {
        ("rust", _) if needs_framework => "frameworks",
        ("rust", _) => "rust",
        ("c", _) => "c",
        ("python", "python") => "python",
        ("python", "README" | "tutorial" | "pytorch" | "torch-distributed" | "horovod") => "torch",
        ("python", "compression" | "elastic" | "parameter-server") => "torch",
        ("python", "tensorflow" | "keras") => "tensorflow",
        ("python", "jax") => "jax",
        _ => return None,
    })
}

/// For a build script. Writes `$OUT_DIR/programs.rs`, with a module for each program of `suite`, and
/// a `main` that runs the one that `MANUAL_PROGRAM` names.
pub fn write_rust_programs(suite: &str) -> io::Result<()> {
    for source in ["README.md", "docs"] {
        println!("cargo::rerun-if-changed={}", root().join(source).display());
    }
    let (mut modules, mut arms) = (String::new(), String::new());
    for Program { name, code, suite: own, .. } in programs(&Page::manual()?) {
        if own == Some(suite) {
            let module = name.to_lowercase().replace('-', "_");
            let run = "pub fn run() -> impl std::process::Termination { main() }";
            modules += &format!("mod {module} {{\n{code}\n{run}\n}}\n");
            arms +=
                &format!("Ok({name:?}) => std::process::Termination::report({module}::run()),\n");
        }
    }
    let source = format!(
        "{modules}
        fn main() -> std::process::ExitCode {{
            match std::env::var(\"MANUAL_PROGRAM\").as_deref() {{
                {arms}
                other => panic!(\"MANUAL_PROGRAM names no program of this build: {{other:?}}\"),
            }}
        }}"
    );
    let directory = env::var_os("OUT_DIR").ok_or_else(|| io::Error::other("OUT_DIR is unset"))?;
    fs::write(Path::new(&directory).join("programs.rs"), source)
}
