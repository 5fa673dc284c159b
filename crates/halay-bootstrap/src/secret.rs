//! The secret that ranks have before they meet: one that the user gave, or else the user's key.

use std::path::{Path, PathBuf};

use halay_core::settings::Settings;

use crate::Environment;
use crate::launchers::key_file;

/// One overheard handshake is enough to test guesses offline.
const MIN_NETWORK_BYTES: usize = 16;
const NEW_SECRET: &str = "`openssl rand -hex 16` makes a good one";

/// `HALAY_SECRET`, or what `HALAY_SECRET_FILE` holds.
pub fn given(settings: &Settings) -> Result<Option<Vec<u8>>, String> {
    match (&settings.secret, &settings.secret_file) {
        (Some(secret), _) => Ok(Some(secret.0.as_bytes().trim_ascii().to_vec())),
        (None, Some(path)) => key_file::read(path, key_file::OTHERS)
            .map(Some)
            .map_err(|why| format!("HALAY_SECRET_FILE={path:?}: {why}")),
        (None, None) => Ok(None),
    }
}

/// How many hosts a job has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hosts {
    One,
    Several,
    Unknown,
}

/// The secret of a job that nothing else protects.
pub fn required(
    settings: &Settings,
    environment: &Environment,
    hosts: Hosts,
) -> Result<Vec<u8>, String> {
    let (secret, source) = match given(settings)? {
        Some(secret) if settings.secret.is_some() => (secret, "HALAY_SECRET"),
        Some(secret) => (secret, "the secret in HALAY_SECRET_FILE"),
        None => (user_key(environment, hosts)?, "the key in ~/.halay/key"),
    };
    if hosts != Hosts::One && secret.len() < MIN_NETWORK_BYTES {
        return Err(format!(
            "{source} is too short for a job that listens on a network: it needs \
             {MIN_NETWORK_BYTES} bytes or more; {NEW_SECRET}"
        ));
    }
    Ok(secret)
}

/// Ranks on one host need no home directory, which many containers lack.
fn user_key(environment: &Environment, hosts: Hosts) -> Result<Vec<u8>, String> {
    let fix = "this launcher carries no secret, so mend that or set HALAY_SECRET";
    let cannot_use = |path: &Path, why| format!("cannot use {path:?}: {why}; {fix}");
    let path = environment.in_home(key_file::USER_KEY);
    let in_home = match &path {
        Some(path) => key_file::read_or_make(path).map_err(|why| cannot_use(path, why)),
        None => Err(format!("HOME is not set; {fix}")),
    };
    let is_absent = !path.is_some_and(|path| path.exists());
    if in_home.is_ok() || !(hosts == Hosts::One || hosts == Hosts::Unknown && is_absent) {
        return in_home;
    }
    let temporary = PathBuf::from(environment.get("TMPDIR").unwrap_or("/tmp"));
    key_file::read_or_make_under(&temporary).map_err(|why| cannot_use(&temporary, why))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn secret(line: &str, hosts: Hosts) -> Result<Vec<u8>, String> {
        let environment = Environment::of(line);
        required(&Settings::parse(environment.0.clone()).unwrap(), &environment, hosts)
    }

    #[test]
    fn a_short_secret_serves_only_on_one_host() {
        assert_eq!(secret("HALAY_SECRET=sesame", Hosts::One).unwrap(), b"sesame");
        for hosts in [Hosts::Several, Hosts::Unknown] {
            let error = secret("HALAY_SECRET=123456789012345", hosts).unwrap_err();
            assert!(error.contains("HALAY_SECRET is too short") && !error.contains("123"));
            assert!(secret("HALAY_SECRET=1234567890123456", hosts).is_ok());
        }
    }

    #[test]
    fn a_file_that_others_can_read_is_refused() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join(key_file::USER_KEY);
        let as_key = format!("HOME={}", home.path().display());
        let as_file = format!("HALAY_SECRET_FILE={}", path.display());
        let key = secret(&as_key, Hosts::Several);
        assert_eq!(key.as_ref().map(Vec::len), Ok(64));
        for (mode, refused) in [(0o640, &[&as_key][..]), (0o604, &[&as_key, &as_file])] {
            fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
            for line in [&as_key, &as_file] {
                match secret(line, Hosts::Several) {
                    Err(why) => assert!(refused.contains(&line) && why.contains("chmod 600")),
                    accepted => assert!(!refused.contains(&line) && accepted == key),
                }
            }
        }
    }

    #[test]
    fn one_host_needs_no_home_directory() {
        let temporary = tempfile::tempdir().unwrap();
        let line = format!("HOME=/dev/null TMPDIR={}", temporary.path().display());
        assert_eq!(secret(&line, Hosts::One).unwrap(), secret(&line, Hosts::Unknown).unwrap());
        assert!(secret(&line, Hosts::Several).unwrap_err().contains("set HALAY_SECRET"));

        let own = fs::read_dir(&temporary).unwrap().next().unwrap().unwrap().path();
        fs::set_permissions(own, Permissions::from_mode(0o777)).unwrap();
        assert!(secret(&line, Hosts::One).unwrap_err().contains("no private directory"));
    }
}
