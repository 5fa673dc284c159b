//! Text files, as editors and spreadsheets save them.

use std::path::Path;

use halay_core::text::{decode, read_up_to};

/// The error does not name the file.
pub fn read(path: &Path, max_kib: u64) -> Result<String, String> {
    let bytes = read_up_to(path, max_kib << 10)
        .map_err(|cause| cause.to_string())?
        .ok_or_else(|| format!("the file is over the limit of {max_kib} KiB"))?;
    let text = decode(&bytes);
    if text.contains('\0') {
        return Err("this is not text in UTF-8, or in UTF-16 with a byte order mark".into());
    }
    Ok(text)
}
