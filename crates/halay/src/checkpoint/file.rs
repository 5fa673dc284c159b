//! A snapshot as a file. Numbers are little-endian.
//!
//! | Bytes | |
//! |---|---|
//! | 8 | `HALAYCKP` |
//! | 4 | the version, 1 |
//! | 4 | the length of the index |
//! | | the index: a JSON array of each entry's `name`, `type` and `bytes`, sorted by name |
//! | | each entry's bytes, in that order |
//! | 4 | the CRC-32 of all that went before |

use std::fmt::Display;
use std::fs::{File, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crc32fast::Hasher;
use halay_core::{Error, ErrorKind, Result};

use super::snapshot::{Heading, Snapshot};

const MAGIC: &[u8; 8] = b"HALAYCKP";
const VERSION: u32 = 1;
/// All but the index and the entries.
const FRAME_BYTES: u64 = 20;
const MAX_INDEX_BYTES: usize = 256 << 20;
/// How the name of a file that is still being written starts.
pub const DRAFT: &str = ".halay-draft-";

impl Snapshot {
    /// Reads a checkpoint, and checks all of it.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let read =
            opened.map_err(Flaw::from).and_then(|(size, file)| decode(BufReader::new(file), size));
        read.map_err(|flaw| {
            let message = match flaw {
                Flaw::Damage(why) => format!(
                    "the checkpoint {path:?} is damaged: {why}; move it away, to resume from the \
                     one before"
                ),
                Flaw::Version(version) => format!(
                    "the checkpoint {path:?} is of version {version}, and this Halay reads version \
                     {VERSION}; use a newer release"
                ),
                Flaw::Unreadable(cause) => format!("cannot read the checkpoint {path:?}: {cause}"),
            };
            Error::new(ErrorKind::Checkpoint, message)
        })
    }

    /// Writes a checkpoint. Whenever the process or the host fails, `path` is either as it was or
    /// complete.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.replace(path).map_err(|cause| unwritable(path, &cause))
    }

    fn replace(&self, path: &Path) -> io::Result<()> {
        let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        let directory = directory.unwrap_or(Path::new("."));
        // The umask applies, as it does to any other file.
        let shared = Permissions::from_mode(0o666);
        let draft =
            tempfile::Builder::new().prefix(DRAFT).permissions(shared).tempfile_in(directory)?;
        encode(self, BufWriter::new(draft.as_file()))?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        match File::open(directory).and_then(|directory| directory.sync_all()) {
            // Some network and FUSE file systems cannot sync a directory.
            Err(cause)
                if matches!(
                    cause.kind(),
                    io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported
                ) =>
            {
                Ok(())
            }
            synced => synced,
        }
    }
}

pub fn unwritable(path: &Path, cause: &io::Error) -> Error {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    let fix = match cause.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => "make room, or choose another directory",
        _ => "choose a directory that can be written",
    };
    let message =
        format!("cannot write the checkpoint {path:?}: {cause}; the earlier ones are kept; {fix}");
    Error::new(ErrorKind::Checkpoint, message)
}

/// Tells whether any bytes are a checkpoint, with or without its checksum. It panics if what it
/// accepts does not survive being written.
pub fn fuzz(bytes: &[u8]) -> bool {
    let sealed = [bytes, &crc32fast::hash(bytes).to_le_bytes()].concat();
    let Ok(snapshot) =
        decode(bytes, bytes.len() as u64).or_else(|_| decode(&sealed[..], sealed.len() as u64))
    else {
        return false;
    };
    for (name, _) in snapshot.entries() {
        let _ = (snapshot.value::<ciborium::Value>(name), snapshot.tensor::<f64>(name));
    }
    let mut again = Vec::new();
    assert!(encode(&snapshot, &mut again).is_ok());
    assert!(decode(&again[..], again.len() as u64).is_ok_and(|copy| {
        copy.entries().eq(snapshot.entries()) && copy.contents().eq(snapshot.contents())
    }));
    true
}

#[derive(Debug)]
enum Flaw {
    Damage(String),
    Version(u32),
    Unreadable(String),
}

impl From<io::Error> for Flaw {
    fn from(cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::UnexpectedEof => damage("it is cut short"),
            _ => Flaw::Unreadable(cause.to_string()),
        }
    }
}

fn damage(why: impl Display) -> Flaw {
    Flaw::Damage(why.to_string())
}

fn encode(snapshot: &Snapshot, mut file: impl Write) -> io::Result<()> {
    let index = serde_json::to_vec(&snapshot.headings())?;
    if index.len() > MAX_INDEX_BYTES {
        return Err(io::Error::other(format!("its names take over {MAX_INDEX_BYTES} bytes")));
    }
    let head =
        [MAGIC, &VERSION.to_le_bytes()[..], &(index.len() as u32).to_le_bytes(), &index].concat();
    let mut checksum = Hasher::new();
    for bytes in [&head[..]].into_iter().chain(snapshot.contents()) {
        checksum.update(bytes);
        file.write_all(bytes)?;
    }
    file.write_all(&checksum.finalize().to_le_bytes())?;
    file.flush()
}

/// No length is believed that the file's `size` does not bear out.
fn decode(mut file: impl Read, size: u64) -> Result<Snapshot, Flaw> {
    let mut checksum = Hasher::new();
    let mut fill = |bytes: &mut [u8]| file.read_exact(bytes).inspect(|()| checksum.update(bytes));
    let (mut magic, mut version, mut length) = ([0; 8], [0; 4], [0; 4]);
    [&mut magic[..], &mut version, &mut length].into_iter().try_for_each(&mut fill)?;
    let length = u32::from_le_bytes(length);
    match (&magic == MAGIC, u32::from_le_bytes(version)) {
        (false, _) => return Err(damage("it does not begin as one of Halay's does")),
        (_, VERSION) if u64::from(length) <= size.min(MAX_INDEX_BYTES as u64) => {}
        (_, VERSION) => return Err(damage("it is cut short")),
        (_, other) => return Err(Flaw::Version(other)),
    }
    let mut index = vec![0; length as usize];
    fill(&mut index)?;
    let headings: Vec<Heading> =
        serde_json::from_slice(&index).map_err(|_| damage("its index makes no sense"))?;
    let sizes = headings.iter().map(|heading| heading.bytes);
    let expected = sizes.fold(FRAME_BYTES + u64::from(length), u64::saturating_add);
    if expected != size {
        return Err(damage(format_args!("it has {size} bytes, and should have {expected}")));
    }
    let mut snapshot = Snapshot::with_room_for(headings).map_err(|error| match error.kind() {
        ErrorKind::System => Flaw::Unreadable(error.to_string()),
        _ => damage("its index makes no sense"),
    })?;
    snapshot.contents_mut().try_for_each(fill)?;
    let mut stored = [0; 4];
    file.read_exact(&mut stored)?;
    if u32::from_le_bytes(stored) != checksum.finalize() {
        return Err(damage("its checksum is wrong"));
    }
    Ok(snapshot)
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    const VERSION_1: &[u8] = include_bytes!("../../tests/fixtures/version-1.halay");

    fn read(bytes: &[u8]) -> Result<Snapshot, Flaw> {
        decode(bytes, bytes.len() as u64)
    }

    #[test]
    fn version_1_is_read_and_written_as_ever() {
        let snapshot = read(VERSION_1).unwrap();
        let mut written = Vec::new();
        encode(&snapshot, &mut written).unwrap();
        assert_eq!(written, VERSION_1);
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        for bit in 0..8 * VERSION_1.len() {
            let mut bytes = VERSION_1.to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(read(&bytes).is_err(), "bit {bit}");
        }
        for length in 0..VERSION_1.len() {
            assert!(matches!(read(&VERSION_1[..length]), Err(Flaw::Damage(_))), "{length} bytes");
        }
        assert!(read(&[VERSION_1, &[0]].concat()).is_err());
    }

    #[test]
    fn mangled_files_with_right_checksums_do_no_harm() {
        for seed in 0..3000 {
            let mut random = Rng::with_seed(seed);
            let mut bytes = VERSION_1[..VERSION_1.len() - 4].to_vec();
            for _ in 0..random.usize(1..4) {
                let (at, like) = (random.usize(..bytes.len()), random.usize(..bytes.len()));
                bytes[at] = if random.bool() { bytes[like] } else { random.u8(..) };
            }
            assert!(std::panic::catch_unwind(|| fuzz(&bytes)).is_ok(), "seed {seed}");
        }
    }
}
