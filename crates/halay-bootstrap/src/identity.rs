//! Who this process is in its job, from what the launcher or the user set.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use halay_core::settings::{Address, Settings};
use halay_core::{Error, ErrorKind, Result};

const SECRET_FILE_BYTES: u64 = 4096;

/// Variables by which other launchers tell a process that it is one of several.
const FOREIGN_SIZES: [(&str, &str); 4] = [
    ("WORLD_SIZE", "torchrun"),
    ("OMPI_COMM_WORLD_SIZE", "mpirun"),
    ("PMI_SIZE", "mpiexec"),
    ("SLURM_STEP_NUM_TASKS", "srun"),
];

/// A process's place in a job of two ranks or more.
pub struct Identity {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) coordinator: Address,
    pub(crate) secret: Vec<u8>,
}

impl Identity {
    /// Reads the identity from `settings`, or gives `None` for a process that runs alone.
    /// `variables` is the environment that they came from.
    pub fn detect(settings: &Settings, variables: &[(String, String)]) -> Result<Option<Self>> {
        let (rank, size) = match (settings.rank, settings.size) {
            (Some(rank), Some(size)) if rank < size => (rank, size),
            (Some(rank), Some(size)) => {
                return Err(unusable(format!(
                    "HALAY_RANK={rank} is not below HALAY_SIZE={size}; ranks count from 0"
                )));
            }
            (None, None) if settings.coordinator.is_none() => return alone(variables),
            (None, Some(1)) => return Ok(None),
            (None, _) => return Err(missing("HALAY_RANK")),
            (_, None) => return Err(missing("HALAY_SIZE")),
        };
        if size == 1 {
            return Ok(None);
        }
        let coordinator =
            settings.coordinator.clone().ok_or_else(|| missing("HALAY_COORDINATOR"))?;
        let secret = match (&settings.secret, &settings.secret_file) {
            (Some(secret), _) => secret.0.as_bytes().trim_ascii().to_vec(),
            (None, Some(path)) => read_secret(path)
                .map_err(|why| unusable(format!("HALAY_SECRET_FILE={path:?}: {why}")))?,
            (None, None) => return Err(missing("HALAY_SECRET")),
        };
        Ok(Some(Identity { rank, size, coordinator, secret }))
    }
}

/// Several copies that each took themselves for rank 0 of 1 would train apart without a word.
fn alone(variables: &[(String, String)]) -> Result<Option<Identity>> {
    for (name, value) in variables {
        if let Some((_, launcher)) = FOREIGN_SIZES.iter().find(|(known, _)| known == name)
            && value.trim().parse().is_ok_and(|size: u64| size > 1)
        {
            let found = format!("{name}={value} suggests that {launcher} started this process");
            return Err(missing("HALAY_RANK").during(found));
        }
    }
    Ok(None)
}

fn read_secret(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(SECRET_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > SECRET_FILE_BYTES {
        return Err(format!("the file is over the limit of {SECRET_FILE_BYTES} bytes"));
    }
    match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
        [] => Err("the file is empty".into()),
        secret => Ok(secret.to_vec()),
    }
}

fn missing(name: &str) -> Error {
    unusable(format!(
        "{name} is not set; start the ranks with `halay run`, or give each one HALAY_RANK, \
         HALAY_SIZE, HALAY_COORDINATOR and HALAY_SECRET (HALAY_SIZE=1 runs alone)"
    ))
}

fn unusable(message: String) -> Error {
    Error::new(ErrorKind::Setting, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RANK_1_OF_2: &str = "HALAY_RANK=1 HALAY_SIZE=2 HALAY_COORDINATOR=a:1";

    fn detect(line: &str) -> Result<Option<Identity>> {
        let pairs = line.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        let variables: Vec<_> = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        Identity::detect(&Settings::parse(variables.clone())?, &variables)
    }

    #[test]
    fn no_launcher_means_alone() {
        for line in
            ["", "HALAY_SIZE=1 WORLD_SIZE=4", "PMI_SIZE=1", "SLURM_NTASKS=4", "HALAY_SECRET=s"]
        {
            assert!(detect(line).unwrap().is_none(), "{line}");
        }
    }

    #[test]
    fn incomplete_settings_are_an_error() {
        for (line, expected) in [
            ("HALAY_SIZE=2", "HALAY_RANK is not set"),
            ("HALAY_COORDINATOR=a:1", "HALAY_RANK is not set"),
            ("HALAY_RANK=0", "HALAY_SIZE is not set"),
            ("HALAY_RANK=2 HALAY_SIZE=2", "not below"),
            ("HALAY_RANK=1 HALAY_SIZE=2", "HALAY_COORDINATOR is not set"),
            (RANK_1_OF_2, "HALAY_SECRET is not set"),
            ("OMPI_COMM_WORLD_SIZE=2", "mpirun started"),
            (&format!("{RANK_1_OF_2} HALAY_SECRET_FILE=/dev/null"), "empty"),
            (&format!("{RANK_1_OF_2} HALAY_SECRET_FILE=/dev/zero"), "over the limit"),
            (&format!("{RANK_1_OF_2} HALAY_SECRET_FILE=/no/such"), "\"/no/such\": No such file"),
        ] {
            let error = detect(line).err().unwrap().to_string();
            assert!(error.contains(expected), "{line}: {error}");
        }
    }

    #[test]
    fn a_secret_file_may_come_from_any_editor() {
        for text in ["sesame", "sesame\n", "\u{feff}sesame \r\n\r\n"] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            let line = format!("{RANK_1_OF_2} HALAY_SECRET_FILE={}", file.path().display());
            assert_eq!(detect(&line).unwrap().unwrap().secret, b"sesame");
        }
    }
}
