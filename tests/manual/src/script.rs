//! A page as the shell script that its reader would type.

use crate::Page;

/// A bash script that saves each program of `page` and runs each `sh` block, in order and in one
/// shell. A `text output` block is checked against what the `sh` block before it printed.
///
/// A block that contains any of `left_out` is passed over, so that a page can offer alternatives.
pub fn script(page: &Page, left_out: &[&str]) -> String {
    let mut script = String::from(PROLOGUE);
    for block in &page.blocks {
        let text = &block.text;
        let step = match block.title() {
            Some(title) => format!("save {} <<'END_OF_BLOCK'\n{text}END_OF_BLOCK\n", quoted(title)),
            None if block.is_output() => format!("expect <<'END_OF_BLOCK'\n{text}END_OF_BLOCK\n"),
            None if block.language() != "sh" => continue,
            None if left_out.iter().any(|words| text.contains(words)) => continue,
            None => format!("{{\n{text}}} >\"$printed\"\nshow\n"),
        };
        let place = format!("-- {}:{}", page.path.display(), block.line);
        script += &format!("echo {}\n{step}", quoted(&place));
    }
    script
}

const PROLOGUE: &str = r#"set -eo pipefail
printed=$(mktemp)
trap '(($? == 0)) || show >&2; rm -f "$printed"' EXIT
show() { tail -n 40 "$printed"; }
save() { mkdir -p "$(dirname "$1")" && cat >"$1"; }
expect() { ! grep -vxFf "$printed" || { echo "those lines were not printed" && exit 1; }; }
"#;

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
