//! Files that appear whole or not at all, whenever a process or a host fails.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

/// How the name of a file that is still being written starts.
const PREFIX: &str = ".halay-draft-";

/// A file under a temporary name, which is locked while this lives and removed with it.
pub struct Draft(NamedTempFile);

impl Draft {
    /// Returns once all that `fill` wrote is on the disk.
    pub fn write(directory: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<Self> {
        // The umask applies, as it does to any other file.
        let shared = Permissions::from_mode(0o666);
        let file =
            tempfile::Builder::new().prefix(PREFIX).permissions(shared).tempfile_in(directory)?;
        // Some network file systems have no locks, and must still take a checkpoint.
        let _ = file.as_file().try_lock();
        fill(file.as_file())?;
        file.as_file().sync_all()?;
        Ok(Draft(file))
    }

    pub fn replace(self, path: &Path) -> io::Result<()> {
        self.0.persist(path)?;
        sync_directory(parent(path))
    }

    /// Takes the name `path`, or comes back if another file has it.
    pub fn publish(self, path: &Path) -> io::Result<Option<Self>> {
        match self.0.persist_noclobber(path) {
            Ok(_) => sync_directory(parent(path)).map(|()| None),
            Err(failed) if failed.error.kind() == ErrorKind::AlreadyExists || path.exists() => {
                Ok(Some(Draft(failed.file)))
            }
            // The mounts of object stores can only rename.
            Err(failed) => Draft(failed.file).replace(path).map(|()| None),
        }
    }
}

/// Removes the drafts of processes that were killed while they wrote.
pub fn remove_abandoned(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        // An empty one may be about to be locked.
        let is_abandoned = entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.metadata().is_ok_and(|file| file.len() > 0)
            && File::open(entry.path())
                .is_ok_and(|file| !matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)));
        if is_abandoned {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Makes `directory` and its parents, so that they outlast a power cut.
pub fn create_directory(directory: &Path) -> io::Result<()> {
    let missing = Vec::from_iter(directory.ancestors().take_while(|path| !path.exists()));
    fs::create_dir_all(directory)?;
    missing.into_iter().try_for_each(|made| sync_directory(parent(made)))
}

pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn sync_directory(directory: &Path) -> io::Result<()> {
    use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(directory).and_then(|directory| directory.sync_all()) {
        // Some network and FUSE file systems cannot, and a parent need not be readable.
        Err(cause) if matches!(cause.kind(), InvalidInput | PermissionDenied | Unsupported) => {
            Ok(())
        }
        synced => synced,
    }
}
