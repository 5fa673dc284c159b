//! Text files, as editors and spreadsheets save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

/// The error does not name the file.
pub fn read(path: &Path, max_kib: u64) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take((max_kib << 10) + 1).read_to_end(&mut bytes))
        .map_err(|cause| cause.to_string())?;
    if bytes.len() as u64 > max_kib << 10 {
        return Err(format!("the file is over the limit of {max_kib} KiB"));
    }
    let text = decode(&bytes);
    if text.contains('\0') {
        return Err("this is not text in UTF-8, or in UTF-16 with a byte order mark".into());
    }
    Ok(text)
}

/// Lines come out ending in LF. A byte of some other encoding is replaced: it is usually in a
/// comment or a label.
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
