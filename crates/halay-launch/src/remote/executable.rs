//! The launcher's own executable, and the script that gets it running elsewhere.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use sha2::{Digest, Sha256};

/// What the script writes before each word of its own.
pub const MARK: &str = "halay-arrival ";

pub struct Executable {
    pub bytes: Vec<u8>,
    pub script: Vec<u8>,
}

/// Where a host's copy of Halay came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery {
    /// It is the launcher's own host.
    Local,
    /// The host has the same executable, at the same path or on its `PATH`.
    Installed,
    /// An earlier job left a copy.
    Cached,
    /// A copy was sent.
    Sent,
    /// The host cannot hold or run a copy, and has another build on its `PATH`.
    Unlike,
}

impl Executable {
    pub fn read(path: &Path, patience: Option<Duration>) -> io::Result<Self> {
        let bytes = fs::read(path)?;
        let system = rustix::system::uname();
        let values = [
            ("hash", hex::encode(&Sha256::digest(&bytes)[..16]).into_bytes()),
            ("size", bytes.len().to_string().into()),
            ("path", std::path::absolute(path)?.as_os_str().as_bytes().into()),
            ("machine", [system.sysname().to_bytes(), system.machine().to_bytes()].join(&b' ')),
            ("patience_ms", patience.map_or(0, |time| time.as_millis().max(1)).to_string().into()),
        ];
        let mut script = b"{\n".to_vec();
        for (name, value) in values {
            let quoted = shlex::bytes::try_quote(&value).map_err(io::Error::other)?;
            script.extend([name.as_bytes(), b"=", &quoted, b"\n"].concat());
        }
        script.extend([include_bytes!("arrive.sh"), &b"}\n"[..]].concat());
        Ok(Executable { bytes, script })
    }
}
