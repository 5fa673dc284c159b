//! The manual's table of settings is the one in the code.

use halay_core::settings::SETTINGS;

#[test]
fn the_manual_lists_every_setting_as_the_table_has_it() {
    let manual = include_str!("../../../docs/settings.md");
    let listed: Vec<_> = manual.lines().filter(|line| line.starts_with("| `HALAY_")).collect();
    let rows: Vec<_> = SETTINGS
        .iter()
        .map(|setting| {
            let default = setting.default.map(|value| format!("`{value}`")).unwrap_or_default();
            format!("| `{}` | {default} | {} |", setting.name, setting.meaning)
        })
        .collect();
    assert!(listed == rows, "docs/settings.md should have these rows:\n{}\n", rows.join("\n"));
}
