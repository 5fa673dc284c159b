//! Text from outside: files as editors and spreadsheets save them, and names that others chose.

use std::env;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// The [decoded](decode) text of a file or pipe. The error does not name it.
pub fn read(path: &Path, max_kib: u64) -> io::Result<String> {
    Ok(decode(&read_up_to(path, max_kib)?))
}

/// The bytes of a file or pipe. It fails as soon as there are more than `max_kib`.
pub fn read_up_to(path: &Path, max_kib: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take((max_kib << 10) + 1).read_to_end(&mut bytes)? as u64 > max_kib << 10 {
        return Err(io::Error::other(format!("the file is over the limit of {max_kib} KiB")));
    }
    Ok(bytes)
}

/// Reads UTF-8, or UTF-16 with a byte order mark, and makes every line end with LF. A byte from
/// some other encoding becomes U+FFFD, which does no harm in a comment or a label.
pub fn decode(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n")
}

/// A name that a program, a host or a device chose must not steer the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// The first word of this process's command line.
pub fn program_name() -> String {
    env::args_os().next().unwrap_or_default().to_string_lossy().into_owned()
}
