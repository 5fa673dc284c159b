//! Reading the files of version 1. Numbers are little-endian.
//!
//! | Bytes | |
//! |---|---|
//! | 8 | `HALAYCKP` |
//! | 4 | the version, 1 |
//! | 4 | the length of the index |
//! | | the index: a JSON array of each entry's `name`, `type` and `bytes`, sorted by name |
//! | | each entry's bytes, in that order |
//! | 4 | the CRC-32 of all that went before |

use std::io::{Read, Seek, SeekFrom};

use crc32fast::Hasher;

use super::file::{Flaw, Header, SENSELESS, check_size, damage, read_array, read_index};
use super::snapshot::Heading;

pub const MAGIC: [u8; 8] = *b"HALAYCKP";
/// All but the index and the entries.
const FRAME_BYTES: u64 = 20;
const MAX_INDEX_BYTES: u64 = 256 << 20;

/// Goes on after the magic, and leaves `file` at the first entry.
pub fn read_header(file: &mut (impl Read + Seek), size: u64) -> Result<Header, Flaw> {
    let (version, length) = (read_array(file)?, read_array(file)?);
    if u32::from_le_bytes(version) != 1 {
        return Err(damage(SENSELESS));
    }
    let index = read_index(file, u32::from_le_bytes(length).into(), size, MAX_INDEX_BYTES)?;
    let headings: Vec<Heading> = serde_json::from_slice(&index).map_err(|_| damage(SENSELESS))?;
    let sizes = headings.iter().map(|heading| heading.bytes);
    check_size(size, sizes.fold(FRAME_BYTES + index.len() as u64, u64::saturating_add))?;

    let start = file.stream_position()?;
    file.seek(SeekFrom::End(-4))?;
    let checksum = u32::from_le_bytes(read_array(file)?);
    file.seek(SeekFrom::Start(start))?;
    let mut hasher = Hasher::new();
    [&MAGIC[..], &version, &length, &index].iter().for_each(|bytes| hasher.update(bytes));
    Ok(Header {
        places: (0..headings.len()).collect(),
        headings,
        origin: None,
        digest: size << 32 | u64::from(checksum),
        is_intact: true,
        hasher,
        checksum,
    })
}
