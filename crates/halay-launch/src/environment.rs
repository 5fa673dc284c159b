//! Which of the launcher's variables the ranks get.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

use wildmatch::WildMatch;

use crate::protocol::Changes;
use crate::remote::EXTERNAL_LAUNCHER;

/// An outer launcher's marks. No rank inherits them, so one that has them got them from this
/// launcher, or from one inside it.
const OF_OTHER_JOBS: &str = "OMPI_COMM_WORLD_* PMI_* PMIX_* TORCHELASTIC_* HOROVOD_SECRET_KEY \
    MASTER_ADDR MASTER_PORT GROUP_RANK GROUP_WORLD_SIZE NODE_RANK";

/// Ranks meet through their agents, so they take these from no login either.
const OF_OTHER_MEETINGS: [&str; 3] = ["HALAY_COORDINATOR", "HALAY_SECRET", "HALAY_SECRET_FILE"];

/// The marks of a Slurm task, be it the launcher or an agent. A script that looks for them would give
/// all ranks of a host one number.
const OF_A_SLURM_TASK: [&str; 6] = [
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_GTIDS",
    "SLURM_STEP_ID",
    "SLURM_STEP_NUM_TASKS",
    EXTERNAL_LAUNCHER,
];

/// What is true of this host or this login only.
const OF_THIS_HOST: &str = "HOME USER LOGNAME SHELL MAIL HOST HOSTNAME PWD OLDPWD SHLVL _ TMPDIR \
    DISPLAY WAYLAND_DISPLAY XAUTHORITY SSH_* TMUX* STY DBUS_* KRB5CCNAME XDG_RUNTIME_DIR \
    XDG_SESSION_* BASH_FUNC_* *_VISIBLE_DEVICES* SLURM_NODEID SLURM_*_ON_NODE SLURM_STEP_* \
    SLURMD_NODENAME HALAY_ADVERTISE";

/// A host whose key was accepted unseen may be an impostor. Case does not count in these.
const CREDENTIALS: &str = "AWS_* AZURE_* GOOGLE_* GCP_* CLOUDSDK_* OCI_CLI_* ALIBABA_CLOUD_* \
    *TOKEN *SECRET* *PASSWORD* *PASSWD* *PASSPHRASE* *_PASS *_KEY *APIKEY *CREDENTIAL* *_AUTH \
    *_AUTH_CONFIG *_JWT *_PAT *_CONNECTION_STRING";

/// The changes for ranks that inherit the launcher's environment.
pub fn for_this_host() -> Changes {
    of_outer_jobs().map(|name| (name, None)).collect()
}

/// The names of the variables that no rank inherits.
pub fn of_outer_jobs() -> impl Iterator<Item = OsString> {
    let foreign = env::vars_os().map(|(name, _)| name).filter(matcher(OF_OTHER_JOBS));
    foreign.chain(always_unset().map(OsString::from))
}

/// Those that a login may have set too.
fn always_unset() -> impl Iterator<Item = &'static str> {
    OF_OTHER_MEETINGS.into_iter().chain(OF_A_SLURM_TASK)
}

/// The changes for ranks that inherit the environment of a login elsewhere.
pub fn for_other_hosts() -> Changes {
    let harmless = portable().filter(|(name, value)| !is_credential(name, value));
    let unset = always_unset().map(|name| (name.into(), None));
    harmless.map(|(name, value)| (name, Some(value))).chain(unset).collect()
}

/// The names of the credentials that [`for_other_hosts`] leaves out.
pub fn credentials() -> impl Iterator<Item = OsString> {
    portable().filter(|(name, value)| is_credential(name, value)).map(|(name, _)| name)
}

/// The variables that would be as true on another host.
fn portable() -> impl Iterator<Item = (OsString, OsString)> {
    let (is_foreign, stays) = (matcher(OF_OTHER_JOBS), matcher(OF_THIS_HOST));
    env::vars_os().filter(move |(name, _)| {
        !is_foreign(name) && !stays(name) && !always_unset().any(|own| name == own)
    })
}

fn is_credential(name: &OsStr, value: &OsStr) -> bool {
    static PATTERNS: LazyLock<Vec<WildMatch>> =
        LazyLock::new(|| CREDENTIALS.split_whitespace().map(WildMatch::new).collect());
    let has_password = |url: &str| {
        let authority = url.split(['/', ' ', ',']).next().unwrap_or_default();
        authority.rsplit_once('@').is_some_and(|(user, _)| user.contains(':'))
    };
    let name = name.to_string_lossy().to_ascii_uppercase();
    PATTERNS.iter().any(|pattern| pattern.matches(&name))
        || value.to_string_lossy().split("://").skip(1).any(has_password)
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

/// Whether a name fits any of the blank-separated `patterns`.
pub fn matcher(patterns: &str) -> impl Fn(&OsString) -> bool {
    let patterns: Vec<_> = patterns.split_whitespace().map(WildMatch::new).collect();
    move |name| patterns.iter().any(|pattern| pattern.matches(&name.to_string_lossy()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_variable_that_is_held_back() {
        let manual = fs::read_to_string("../../docs/running.md").unwrap();
        let lists = [OF_OTHER_JOBS, OF_THIS_HOST, CREDENTIALS].map(str::split_whitespace);
        for pattern in lists.into_iter().flatten().chain(always_unset()) {
            assert!(manual.contains(&format!("`{pattern}`")), "{pattern}");
        }
    }
}
