//! Which of the launcher's variables the ranks get.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{env, fs};

use wildmatch::WildMatch;

/// An outer launcher's marks. No rank inherits them, so one that has them was started by a
/// launcher inside this one.
const OF_OTHER_JOBS: &str =
    "HALAY_COORDINATOR OMPI_COMM_WORLD_* PMI_* PMIX_* TORCHELASTIC_* HOROVOD_SECRET_KEY";

/// What is true of this host or this login only.
const OF_THIS_HOST: &str = "HOME USER LOGNAME SHELL MAIL HOST HOSTNAME PWD OLDPWD SHLVL _ TMPDIR \
    DISPLAY WAYLAND_DISPLAY XAUTHORITY SSH_* TMUX* STY DBUS_* KRB5CCNAME XDG_RUNTIME_DIR \
    XDG_SESSION_* BASH_FUNC_* *_VISIBLE_DEVICES* SLURM_PROCID SLURM_LOCALID SLURM_NODEID \
    SLURM_STEP_* SLURMD_NODENAME HALAY_ADVERTISE";

type Changes = Vec<(OsString, Option<OsString>)>;

/// The changes for ranks that inherit the launcher's environment.
pub fn for_this_host() -> Changes {
    let is_foreign = matcher(OF_OTHER_JOBS);
    env::vars_os().filter(|(name, _)| is_foreign(name)).map(|(name, _)| (name, None)).collect()
}

/// The changes for ranks that inherit the environment of a login elsewhere.
pub fn for_other_hosts() -> Changes {
    let (is_foreign, stays) = (matcher(OF_OTHER_JOBS), matcher(OF_THIS_HOST));
    let travelling = env::vars_os().filter(|(name, _)| !is_foreign(name) && !stays(name));
    let travelling = travelling.map(|(name, value)| (name, Some(value)));
    travelling.chain([("HALAY_COORDINATOR".into(), None)]).collect()
}

/// The working directory as the user reached it: where its links lead may differ between hosts.
pub fn directory() -> Option<PathBuf> {
    let identity = |path: &PathBuf| fs::metadata(path).map(|found| (found.dev(), found.ino())).ok();
    let real = env::current_dir().ok()?;
    let typed = env::var_os("PWD").map(PathBuf::from);
    Some(
        typed
            .filter(|typed| typed.is_absolute() && identity(typed) == identity(&real))
            .unwrap_or(real),
    )
}

fn matcher(patterns: &str) -> impl Fn(&OsString) -> bool {
    let patterns: Vec<_> = patterns.split_whitespace().map(WildMatch::new).collect();
    move |name| patterns.iter().any(|pattern| pattern.matches(&name.to_string_lossy()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_variable_that_is_held_back() {
        let manual = fs::read_to_string("../../docs/running.md").unwrap();
        for pattern in OF_OTHER_JOBS.split_whitespace().chain(OF_THIS_HOST.split_whitespace()) {
            assert!(manual.contains(&format!("`{pattern}`")), "{pattern}");
        }
    }
}
