//! Text files, as editors and spreadsheets save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use halay_core::text::decode;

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
