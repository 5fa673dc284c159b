//! Text files as editors and spreadsheets save them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// The bytes of a file or pipe, or `None` as soon as it turns out to have more than `max_bytes`.
pub fn read_up_to(path: &Path, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)?;
    Ok((bytes.len() as u64 <= max_bytes).then_some(bytes))
}

/// Reads UTF-8, or UTF-16 with a byte order mark, and makes every line end with LF. A byte from
/// some other encoding becomes U+FFFD, which does no harm in a comment or a label.
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n")
}
