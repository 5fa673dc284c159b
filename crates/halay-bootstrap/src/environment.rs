//! The variables that a rank was started with.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

/// Environment variables, in which a later entry overrides an earlier one.
#[derive(Clone, Default)]
pub struct Environment(pub Vec<(String, String)>);

impl Environment {
    /// Bytes that are not UTF-8 become U+FFFD.
    pub fn of_this_process() -> Self {
        let lossy = |text: OsString| text.to_string_lossy().into_owned();
        Environment(env::vars_os().map(|(name, value)| (lossy(name), lossy(value))).collect())
    }

    /// An empty value counts as unset.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        let (_, value) = self.0.iter().rev().find(|(known, _)| known == name)?;
        Some(value.as_str()).filter(|value| !value.is_empty())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// The value of `name`, if it is a number.
    pub fn number(&self, name: &str) -> Option<usize> {
        self.get(name)?.trim().parse().ok()
    }

    /// Whether `TF_CONFIG` makes this process a `ps` task.
    pub fn is_ps_task(&self) -> bool {
        crate::launchers::tf_config::is_ps_task(self)
    }

    pub(crate) fn in_home(&self, path: &str) -> Option<PathBuf> {
        Some(PathBuf::from(self.get("HOME")?).join(path))
    }

    /// From `NAME=value` words.
    #[cfg(test)]
    pub(crate) fn of(line: &str) -> Self {
        let pairs = line.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        Environment(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }
}
