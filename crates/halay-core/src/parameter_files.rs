//! The files in which NCCL and Open MPI keep settings: `name = value` lines.

use std::path::{Path, PathBuf};

use crate::text;

const MAX_FILE_KIB: u64 = 1 << 10;

/// One file. It is empty if it cannot be read.
pub struct ParameterFile {
    /// Where it was looked for.
    pub path: PathBuf,
    /// The one that counts most comes first.
    lines: Vec<String>,
}

/// Reads NCCL's, from the one that counts most. `variable` looks in the environment.
pub fn of_nccl<S: AsRef<Path>>(variable: impl Fn(&str) -> Option<S>) -> Vec<ParameterFile> {
    let path = |name| Some(variable(name)?.as_ref().to_owned());
    let own = path("NCCL_CONF_FILE").or(path("HOME").map(|home| home.join(".nccl.conf")));
    own.into_iter().chain(["/etc/nccl.conf".into()]).map(ParameterFile::read).collect()
}

/// As [`of_nccl`]. Unlike NCCL, Open MPI takes the last of a file's values for a name.
pub fn of_open_mpi<'a>(variable: impl Fn(&str) -> Option<&'a str>) -> Vec<ParameterFile> {
    let own = variable("HOME").map(|home| Path::new(home).join(".openmpi/mca-params.conf"));
    let system =
        variable("OPAL_PREFIX").map_or("/etc/openmpi".into(), |top| Path::new(top).join("etc"));
    let listed = variable("OMPI_MCA_mca_base_param_files").or(variable("OMPI_MCA_mca_param_files"));
    let paths: Vec<_> = match listed {
        Some(list) => list.split([',', ':']).map(PathBuf::from).collect(),
        None => own.into_iter().chain([system.join("openmpi-mca-params.conf")]).collect(),
    };
    let mut files = Vec::from_iter(paths.into_iter().map(ParameterFile::read));
    files.iter_mut().for_each(|file| file.lines.reverse());
    files
}

impl ParameterFile {
    fn read(path: PathBuf) -> Self {
        let text = text::read(&path, MAX_FILE_KIB).unwrap_or_default();
        ParameterFile { path, lines: text.lines().map(str::to_owned).collect() }
    }

    /// The value of `name`, unless it is empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        let value = self.lines.iter().find_map(|line| {
            let (key, value) = line.split('#').next()?.split_once('=')?;
            key.trim().eq_ignore_ascii_case(name).then(|| value.trim().trim_matches(['"', '\'']))
        });
        value.filter(|value| !value.is_empty())
    }
}
