//! Horovod's run-time variables: each stands in for a setting, or is reported as having no effect.

use std::collections::BTreeMap;

const PREFIX: &str = "HOROVOD_";

/// Horovod's name without its prefix, and the setting that takes its value.
const ALIASES: [(&str, &str); 8] = [
    ("FUSION_THRESHOLD", "HALAY_FUSION_BYTES"),
    ("CACHE_CAPACITY", "HALAY_CACHE_ENTRIES"),
    ("TIMELINE", "HALAY_TIMELINE"),
    ("STALL_CHECK_TIME_SECONDS", "HALAY_STALL_WARN"),
    ("STALL_SHUTDOWN_TIME_SECONDS", "HALAY_STALL_TIMEOUT"),
    ("START_TIMEOUT", "HALAY_START_TIMEOUT"),
    ("GLOO_TIMEOUT_SECONDS", "HALAY_PEER_TIMEOUT"),
    ("LOG_LEVEL", "HALAY_LOG"),
];

/// How the names start of those that need no word: they are obeyed elsewhere or always hold, or
/// are a launcher's, or act only when Horovod is built.
const SILENT: [&str; 12] = [
    "GLOO_IFACE",
    "DYNAMIC_PROCESS_SETS",
    "RANK",
    "SIZE",
    "LOCAL_",
    "CROSS_",
    "HOSTNAME",
    "WITH",
    "GPU",
    "NCCL_",
    "CUDA_",
    "BUILD_",
];

/// What Horovod's variables amount to.
#[derive(Default)]
pub struct Translation {
    /// For each setting, the variable that gives it a value, and that value.
    pub values: BTreeMap<&'static str, (String, String)>,
    pub without_effect: Vec<String>,
}

pub fn translate(variables: &BTreeMap<String, String>) -> Translation {
    let mut translation = Translation::default();
    let mut is_stall_check_off = false;
    for (name, value) in variables.iter().map(|(name, value)| (name, value.trim())) {
        let Some(stem) = name.strip_prefix(PREFIX).filter(|_| !value.is_empty()) else { continue };
        match ALIASES.iter().find(|(known, _)| *known == stem) {
            // It only allows a timeline to be started later, which Halay always does.
            _ if (stem, value) == ("TIMELINE", "DYNAMIC") => {}
            Some((_, setting)) => {
                _ = translation.values.insert(setting, (name.clone(), value.into()))
            }
            // Horovod reads a switch as a number, so `true` is off.
            None if stem == "STALL_CHECK_DISABLE" => {
                is_stall_check_off = value.parse().is_ok_and(|number: i64| number > 0);
            }
            None if SILENT.iter().any(|start| stem.starts_with(start)) => {}
            None => translation.without_effect.push(name.clone()),
        }
    }
    for setting in
        ["HALAY_STALL_WARN", "HALAY_STALL_TIMEOUT"].into_iter().filter(|_| is_stall_check_off)
    {
        translation.values.insert(setting, (format!("{PREFIX}STALL_CHECK_DISABLE"), "0".into()));
    }
    translation
}
