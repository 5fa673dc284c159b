//! Secrets in files: the one that a user names, and the per-user key for launchers that cannot
//! carry a secret.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use halay_core::text::read_up_to;

use crate::handshake::random;

/// Under the home directory, which a cluster's hosts usually share.
pub const USER_KEY: &str = ".halay/key";
const MAX_SECRET_KIB: u64 = 4;
/// Permission bits. A group may have a file that the user names, as Kubernetes' `fsGroup` makes it.
pub const OTHERS: u32 = 0o006;
const GROUP_AND_OTHERS: u32 = 0o066;

/// Refuses a file that has any of the `forbidden` permissions.
pub fn read(path: &Path, forbidden: u32) -> io::Result<Vec<u8>> {
    let file = fs::metadata(path)?;
    if file.is_file() && file.mode() & forbidden != 0 {
        return Err(io::Error::other(format!(
            "its mode is {:o}, which opens it to other users; run `chmod 600` on it, and change the \
             secret if they may have read it",
            file.mode() & 0o777
        )));
    }
    // A secret may be any bytes, and decoding them would make different secrets equal.
    let bytes = read_up_to(path, MAX_SECRET_KIB)?;
    match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
        [] => Err(io::Error::other("the file is empty")),
        secret => Ok(secret.to_vec()),
    }
}

/// Many ranks may do this at once. A link never replaces a file, so all get the first one's key.
pub fn read_or_make(path: &Path) -> io::Result<Vec<u8>> {
    if !path.exists() {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
        let draft = path.with_extension(hex::encode(random::<8>()?));
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
        let linked = writeln!(file, "{}", hex::encode(random::<32>()?))
            .and_then(|()| file.sync_all())
            .and_then(|()| fs::hard_link(&draft, path));
        let _ = fs::remove_file(&draft);
        linked.or_else(|error| {
            if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) }
        })?;
    }
    read(path, GROUP_AND_OTHERS)
}

/// The user's key in a directory that is `shared` with other users.
pub fn read_or_make_under(shared: &Path) -> io::Result<Vec<u8>> {
    let user = rustix::process::geteuid().as_raw();
    let own = shared.join(format!("halay-key-{user}"));
    DirBuilder::new().recursive(true).mode(0o700).create(&own)?;
    let found = fs::symlink_metadata(&own)?;
    if found.uid() != user || found.mode() & GROUP_AND_OTHERS != 0 {
        return Err(io::Error::other(format!("{own:?} is no private directory of this user")));
    }
    read_or_make(&own.join("key"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::thread;

    use super::*;

    #[test]
    fn ranks_that_race_get_one_private_key() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join(USER_KEY);
        let keys = thread::scope(|ranks| {
            [(); 8]
                .map(|()| ranks.spawn(|| read_or_make(&path).unwrap()))
                .map(|rank| rank.join().unwrap())
        });
        assert!(keys.iter().all(|key| key.len() == 64 && *key == keys[0]));
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    }

    #[test]
    fn a_secret_file_may_come_from_any_editor() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for text in ["sesame", "sesame\n", "\u{feff}sesame \r\n\r\n"] {
            fs::write(&file, text).unwrap();
            assert_eq!(read(file.path(), OTHERS).unwrap(), b"sesame");
        }
        fs::write(&file, b"\xff\xfe\x80\r\0").unwrap();
        assert_eq!(read(file.path(), OTHERS).unwrap(), b"\xff\xfe\x80\r\0");
    }
}
