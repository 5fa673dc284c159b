//! The files in which NCCL and Open MPI keep settings: `name = value` lines.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::Environment;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The one that counts most comes first.
pub fn of_nccl(environment: &Environment) -> Vec<PathBuf> {
    let own =
        environment.get("NCCL_CONF_FILE").map(PathBuf::from).or(environment.in_home(".nccl.conf"));
    own.into_iter().chain(["/etc/nccl.conf".into()]).collect()
}

/// The one that counts most comes first.
pub fn of_open_mpi(environment: &Environment) -> Vec<PathBuf> {
    let listed = environment
        .get("OMPI_MCA_mca_base_param_files")
        .or(environment.get("OMPI_MCA_mca_param_files"));
    if let Some(list) = listed {
        return list.split([',', ':']).map(PathBuf::from).collect();
    }
    let system = match environment.get("OPAL_PREFIX") {
        Some(prefix) => Path::new(prefix).join("etc"),
        None => "/etc/openmpi".into(),
    };
    let own = environment.in_home(".openmpi/mca-params.conf");
    own.into_iter().chain([system.join("openmpi-mca-params.conf")]).collect()
}

/// The last value that `path` gives to `name`. A file that cannot be read gives none.
pub fn read(path: &Path, name: &str) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let value = text.trim_start_matches('\u{feff}').rsplit(['\n', '\r']).find_map(|line| {
        let (key, value) = line.split('#').next()?.split_once('=')?;
        key.trim().eq_ignore_ascii_case(name).then(|| value.trim().trim_matches(['"', '\'']))
    })?;
    (!value.is_empty()).then(|| value.to_owned())
}
