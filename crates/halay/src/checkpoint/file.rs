//! A snapshot as a safetensors file, with a flat tensor for each entry.
//!
//! The `safetensors` crate makes and checks the header. The bytes go past it, since it would need a
//! second copy of them in memory, and neither syncs a file nor locks it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Cursor, Read, Seek, Write};
use std::path::Path;

use crc32fast::Hasher;
use halay_core::{DType, Error, ErrorKind, Result};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::{Deserialize, Serialize};

use super::draft::{self, Draft};
use super::history::Origin;
use super::snapshot::{Heading, Snapshot, kind};
use super::version1;
use crate::stop::SaveGuard;

const VERSION: u32 = 2;
/// What other readers of safetensors accept.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The header's key for what is no tensor.
const METADATA: &str = "__metadata__";
/// Halay's one key there. Several would be written in a random order.
const KEY: &str = "halay";
pub const SENSELESS: &str = "its header makes no sense";
const WRONG_CHECKSUM: &str = "its checksum is wrong";
const TYPES: [(DType, Dtype); 12] = [
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::I8, Dtype::I8),
    (DType::U8, Dtype::U8),
    (DType::I16, Dtype::I16),
    (DType::U16, Dtype::U16),
    (DType::I32, Dtype::I32),
    (DType::U32, Dtype::U32),
    (DType::I64, Dtype::I64),
    (DType::U64, Dtype::U64),
];

/// What is under [`KEY`], as JSON.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Description {
    version: u32,
    /// The entries that hold CBOR.
    values: BTreeSet<String>,
    origin: Option<Origin>,
    /// Of all that follows the header.
    data_crc32: u32,
    /// Apart, so that an origin can be believed without reading the data.
    header_crc32: u32,
}

/// What a file of any version says ahead of its entries.
pub struct Header {
    /// In the order of their names.
    pub headings: Vec<Heading>,
    /// For each, a number that rises along the file.
    pub places: Vec<usize>,
    /// Only `Checkpoints` writes one, from version 2 on.
    pub origin: Option<Origin>,
    /// Tells it from files with other contents.
    pub digest: u64,
    pub is_intact: bool,
    /// After the entries' bytes, it must give `checksum`.
    pub hasher: Hasher,
    pub checksum: u32,
}

#[derive(Debug)]
pub enum Flaw {
    Damage(String),
    Version(u32),
    Unreadable(String),
}

impl Snapshot {
    /// Reads a checkpoint, and checks all of it.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        read_with(path.as_ref(), decode)
    }

    /// Writes a checkpoint, as a safetensors file. Whenever the process or the host fails, `path`
    /// is either as it was or complete.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, _saving) = (path.as_ref(), SaveGuard::new());
        let written = self.draft(draft::parent(path), None).and_then(|draft| draft.replace(path));
        written.map_err(|cause| unwritable(path, &cause))
    }

    pub(super) fn draft(&self, directory: &Path, origin: Option<Origin>) -> io::Result<Draft> {
        Draft::write(directory, |file| encode(self, origin, BufWriter::new(file)))
    }
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        read_with(path, |mut file, size| match read_header(&mut file, size)? {
            header if header.is_intact => Ok(header),
            _ => Err(damage(WRONG_CHECKSUM)),
        })
    }
}

impl Description {
    /// The checksum of the rest of the header, whatever the order of its keys.
    fn checksum(&self, tensors: &BTreeMap<String, TensorInfo>) -> serde_json::Result<u32> {
        let rest = (self.version, &self.values, &self.origin, self.data_crc32, tensors);
        serde_json::to_vec(&rest).map(|bytes| crc32fast::hash(&bytes))
    }
}

impl From<io::Error> for Flaw {
    fn from(cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::UnexpectedEof => damage("it is cut short"),
            _ => Flaw::Unreadable(cause.to_string()),
        }
    }
}

pub fn damage(why: impl Display) -> Flaw {
    Flaw::Damage(why.to_string())
}

pub fn unwritable(path: &Path, cause: &io::Error) -> Error {
    use io::ErrorKind::{FileTooLarge, InvalidData, QuotaExceeded, StorageFull};
    let fix = match cause.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => "make room, or choose another directory",
        InvalidData => "change the names that the state puts",
        _ => "choose a directory that can be written",
    };
    let message =
        format!("cannot write the checkpoint {path:?}: {cause}; the earlier ones are kept; {fix}");
    Error::new(ErrorKind::Checkpoint, message)
}

/// Tells whether any bytes are a checkpoint, whatever its checksums. It panics if what it accepts
/// does not survive being written.
pub fn fuzz(bytes: &[u8]) -> bool {
    let Ok((snapshot, _)) = parse(Cursor::new(bytes), bytes.len() as u64) else { return false };
    for (name, _) in snapshot.entries() {
        let _ = (snapshot.value::<ciborium::Value>(name), snapshot.tensor::<f64>(name));
    }
    let mut again = Vec::new();
    if snapshot.entries().all(|(name, _)| name != METADATA) {
        assert!(encode(&snapshot, None, &mut again).is_ok());
        assert!(decode(Cursor::new(&again), again.len() as u64).is_ok_and(|copy| {
            copy.entries().eq(snapshot.entries()) && copy.contents().eq(snapshot.contents())
        }));
    }
    true
}

fn read_with<T>(
    path: &Path,
    read: impl FnOnce(BufReader<File>, u64) -> Result<T, Flaw>,
) -> Result<T> {
    let opened = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
    let read = opened.map_err(Flaw::from).and_then(|(size, file)| read(BufReader::new(file), size));
    read.map_err(|flaw| {
        let message = match flaw {
            Flaw::Damage(why) => format!(
                "the checkpoint {path:?} is damaged: {why}; move it away, to resume from the one \
                 before"
            ),
            Flaw::Version(version) => format!(
                "the checkpoint {path:?} is of version {version}, and this Halay reads up to \
                 version {VERSION}; use a newer release"
            ),
            Flaw::Unreadable(cause) => format!("cannot read the checkpoint {path:?}: {cause}"),
        };
        Error::new(ErrorKind::Checkpoint, message)
    })
}

fn encode(snapshot: &Snapshot, origin: Option<Origin>, mut file: impl Write) -> io::Result<()> {
    let refuse = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
    let mut entries = Vec::from_iter(snapshot.entries().zip(snapshot.contents()));
    // With the widest elements first, each tensor is aligned for a reader that maps the file.
    entries.sort_by_key(|((_, dtype), _)| Reverse(dtype.map_or(1, DType::size)));

    let (mut tensors, mut values, mut data, mut end) = (vec![], BTreeSet::new(), Hasher::new(), 0);
    for &((name, dtype), bytes) in &entries {
        let element = dtype.unwrap_or(DType::U8);
        let stored = TYPES.iter().find(|(own, _)| *own == element).filter(|_| name != METADATA);
        let stored = stored.ok_or_else(|| refuse(format!("safetensors cannot hold {name:?}")))?.1;
        let (shape, data_offsets) = (vec![bytes.len() / element.size()], (end, end + bytes.len()));
        tensors.push((name.to_owned(), TensorInfo { dtype: stored, shape, data_offsets }));
        values.extend(dtype.is_none().then(|| name.to_owned()));
        data.update(bytes);
        end += bytes.len();
    }
    let data_crc32 = data.finalize();
    let mut description =
        Description { version: VERSION, values, origin, data_crc32, header_crc32: 0 };
    description.header_crc32 = description.checksum(&tensors.iter().cloned().collect())?;

    let own = HashMap::from([(KEY.to_owned(), serde_json::to_string(&description)?)]);
    let header = Metadata::new(Some(own), tensors).map_err(io::Error::other)?;
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() as u64 > MAX_HEADER_BYTES {
        return Err(refuse(format!("its header takes over {MAX_HEADER_BYTES} bytes")));
    }
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    entries.iter().try_for_each(|(_, bytes)| file.write_all(bytes))?;
    file.flush()
}

fn decode(file: impl Read + Seek, size: u64) -> Result<Snapshot, Flaw> {
    let (snapshot, is_intact) = parse(file, size)?;
    if is_intact { Ok(snapshot) } else { Err(damage(WRONG_CHECKSUM)) }
}

/// Also tells whether the checksums are right.
fn parse(mut file: impl Read + Seek, size: u64) -> Result<(Snapshot, bool), Flaw> {
    let mut header = read_header(&mut file, size)?;
    let mut snapshot =
        Snapshot::with_room_for(header.headings).map_err(|error| match error.kind() {
            ErrorKind::System => Flaw::Unreadable(error.to_string()),
            _ => damage(SENSELESS),
        })?;
    let mut contents = Vec::from_iter(header.places.into_iter().zip(snapshot.contents_mut()));
    contents.sort_by_key(|&(place, _)| place);
    for (_, bytes) in contents {
        file.read_exact(bytes)?;
        header.hasher.update(bytes);
    }
    Ok((snapshot, header.is_intact && header.hasher.finalize() == header.checksum))
}

/// No length is believed that the file's `size` does not bear out.
fn read_header(file: &mut (impl Read + Seek), size: u64) -> Result<Header, Flaw> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    let length = match read_array(file)? {
        version1::MAGIC => return version1::read_header(file, size),
        length => u64::from_le_bytes(length),
    };
    let senseless = |_| damage(SENSELESS);
    let index = read_index(file, length, size, MAX_HEADER_BYTES)?;
    let header: Metadata = serde_json::from_slice(&index).map_err(senseless)?;
    let own = header.metadata().as_ref().and_then(|all| all.get(KEY));
    let own = own.ok_or_else(|| damage("it lacks the metadata that Halay writes"))?;
    let description: Description = match serde_json::from_str(own).map_err(senseless)? {
        Versioned { version: VERSION } => serde_json::from_str(own).map_err(senseless)?,
        Versioned { version } => return Err(Flaw::Version(version)),
    };
    check_size(size, (header.data_len() as u64).saturating_add(8 + length))?;

    let tensors = header.tensors().into_iter().map(|(name, tensor)| (name, tensor.clone()));
    let tensors = BTreeMap::from_iter(tensors);
    let heading = |(name, tensor): (&String, &TensorInfo)| {
        let &(dtype, _) = TYPES.iter().find(|(_, stored)| *stored == tensor.dtype)?;
        let kind = kind((!description.values.contains(name)).then_some(dtype)).into();
        let (start, end) = tensor.data_offsets;
        Some(Heading { name: name.clone(), kind, bytes: (end - start) as u64 })
    };
    let headings: Option<_> = tensors.iter().map(heading).collect();
    Ok(Header {
        headings: headings.ok_or_else(|| damage(SENSELESS))?,
        places: tensors.values().map(|tensor| tensor.data_offsets.0).collect(),
        digest: u64::from(description.header_crc32) << 32 | u64::from(description.data_crc32),
        is_intact: description.checksum(&tensors).map_err(senseless)? == description.header_crc32,
        hasher: Hasher::new(),
        checksum: description.data_crc32,
        origin: description.origin,
    })
}

pub fn read_array<const N: usize>(file: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes).map(|()| bytes)
}

pub fn read_index(
    file: &mut impl Read,
    length: u64,
    size: u64,
    limit: u64,
) -> Result<Vec<u8>, Flaw> {
    if length > limit {
        return Err(damage("it does not begin as one of Halay's does"));
    }
    // One that is longer than the file fails in the read.
    let mut index = vec![0; length.min(size) as usize];
    file.read_exact(&mut index)?;
    Ok(index)
}

pub fn check_size(size: u64, expected: u64) -> Result<(), Flaw> {
    match size == expected {
        true => Ok(()),
        false => Err(damage(format_args!("it has {size} bytes, and should have {expected}"))),
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    const STORED: [&[u8]; 2] = [
        include_bytes!("../../tests/fixtures/version-1.halay"),
        include_bytes!("../../tests/fixtures/version-2.halay"),
    ];

    fn read(bytes: &[u8]) -> Result<Snapshot, Flaw> {
        decode(Cursor::new(bytes), bytes.len() as u64)
    }

    #[test]
    fn version_2_is_written_as_ever() {
        let header = read_header(&mut Cursor::new(STORED[1]), STORED[1].len() as u64).unwrap();
        let mut written = Vec::new();
        encode(&read(STORED[0]).unwrap(), header.origin, &mut written).unwrap();
        assert_eq!(written, STORED[1]);
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        for stored in STORED {
            for bit in 0..8 * stored.len() {
                let mut bytes = stored.to_vec();
                bytes[bit / 8] ^= 1 << (bit % 8);
                assert!(read(&bytes).is_err(), "bit {bit}");
            }
            for length in 0..stored.len() {
                assert!(matches!(read(&stored[..length]), Err(Flaw::Damage(_))), "{length} bytes");
            }
            assert!(read(&[stored, &[0]].concat()).is_err());
        }
    }

    #[test]
    fn mangled_files_do_no_harm() {
        for seed in 0..4000 {
            let mut random = Rng::with_seed(seed);
            let mut bytes = random.choice(STORED).unwrap().to_vec();
            for _ in 0..random.usize(1..4) {
                let (at, like) = (random.usize(..bytes.len()), random.usize(..bytes.len()));
                bytes[at] = if random.bool() { bytes[like] } else { random.u8(..) };
            }
            assert!(std::panic::catch_unwind(|| fuzz(&bytes)).is_ok(), "seed {seed}");
        }
    }
}
