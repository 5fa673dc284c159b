//! NCCL's own settings.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// The value that NCCL would see: from the environment, or else from its files.
pub fn setting(name: &str) -> Option<String> {
    let own_file = (env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()))
        .map(PathBuf::from)
        .or_else(|| Some(Path::new(&env::var_os("HOME")?).join(".nccl.conf")));
    let in_file = |path| {
        let text = fs::read(path).ok()?;
        let value = |line: &str| Some(line.strip_prefix(name)?.strip_prefix('=')?.to_owned());
        String::from_utf8_lossy(&text).lines().find_map(value)
    };
    (env::var_os(name).map(|value| value.to_string_lossy().into()))
        .or_else(|| own_file.into_iter().chain(["/etc/nccl.conf".into()]).find_map(in_file))
}
