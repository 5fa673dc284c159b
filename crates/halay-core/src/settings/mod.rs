//! Every `HALAY_*` setting: one table, and the typed values read through it.

mod horovod;
mod table;
mod tuning;
mod values;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub use table::{SETTINGS, Setting};
pub use tuning::{FabricKind, Tuning};
pub use values::{Address, Encryption, GpuPath, LogLevel, Transports, parse_bytes};

use crate::{Algorithm, Error, ErrorKind, Result};

/// The most ranks in a job.
pub const MAX_RANKS: usize = 1 << 16;

/// The value of every setting. [`SETTINGS`] documents them; a timeout of `None` is never.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Settings {
    pub rank: Option<usize>,
    pub size: Option<usize>,
    pub coordinator: Option<Address>,
    pub secret: Option<Hidden>,
    pub secret_file: Option<PathBuf>,
    pub ports: Option<RangeInclusive<u16>>,
    pub advertise: Option<(String, Option<u16>)>,
    pub tcp_streams: Option<usize>,
    /// RDMA is not among them if encryption is required.
    pub transports: Transports,
    pub encryption: Encryption,
    pub gpu: GpuPath,
    pub nccl_library: Option<PathBuf>,
    pub algorithm: Option<Algorithm>,
    pub fusion_bytes: u64,
    /// Its fusion size is `fusion_bytes`, if a variable gave that.
    pub tuning: Option<Tuning>,
    pub cache_entries: usize,
    pub check_finite: bool,
    pub timeline: Option<PathBuf>,
    pub timeline_bytes: u64,
    pub start_timeout: Option<Duration>,
    pub peer_timeout: Option<Duration>,
    pub stall_warn: Option<Duration>,
    pub stall_timeout: Option<Duration>,
    pub stop_grace: Option<Duration>,
    pub failure_dir: Option<PathBuf>,
    pub log: LogLevel,
    /// The name of the program's own transport, which no variable sets.
    pub own_transport: Option<String>,
    /// For tests: each rank's host, as schedules are to see it.
    pub simulated_hosts: Option<Vec<usize>>,
    /// One line for each `HALAY_*` name that is not a setting.
    pub warnings: Vec<String>,
    /// The `HOROVOD_*` variables that are set and have no effect.
    pub without_effect: Vec<String>,
}

/// Text that no log may show.
#[derive(Clone)]
pub struct Hidden(pub String);

impl Settings {
    /// Reads `variables`, in which a later entry overrides an earlier one and an empty value
    /// stands for the default. A setting with no value of its own takes that of its `HOROVOD_*`
    /// alias. Other names are passed over.
    pub fn parse(variables: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let mut given: BTreeMap<_, _> = variables.into_iter().collect();
        let horovod::Translation { values: aliases, without_effect } = horovod::translate(&given);
        given.retain(|name, _| name.starts_with("HALAY_"));
        let mut settings = Settings { without_effect, ..Settings::default() };
        for (&setting, (_, value)) in &aliases {
            let own = given.entry(setting.into()).or_default();
            if own.trim().is_empty() {
                own.clone_from(value);
            }
        }
        let fusion_is_given =
            given.get("HALAY_FUSION_BYTES").is_some_and(|text| !text.trim().is_empty());
        for setting in SETTINGS {
            let value = given.remove(setting.name).unwrap_or_default();
            let value = Some(value.trim()).filter(|value| !value.is_empty());
            if let Some(value) = value.or(setting.default) {
                (setting.store)(&mut settings, value).map_err(|why| {
                    let alias = aliases.get(setting.name).filter(|(_, aliased)| aliased == value);
                    let name = alias.map_or(setting.name, |(alias, _)| alias);
                    Error::new(ErrorKind::Setting, format!("{name}={value:?}: {why}"))
                })?;
            }
        }
        if let Some(tuning) = settings.tuning.as_mut().filter(|_| fusion_is_given) {
            tuning.fusion_bytes = settings.fusion_bytes;
        }
        if settings.encryption == Encryption::Required {
            if settings.transports.verbs && !settings.transports.tcp {
                let message = format!(
                    "HALAY_TRANSPORT={} demands RDMA, which HALAY_ENCRYPT=required rules out; allow tcp",
                    settings.transports
                );
                return Err(Error::new(ErrorKind::Setting, message));
            }
            settings.transports.verbs = false;
        }
        settings.warnings = given.keys().map(|name| unknown_name(name)).collect();
        Ok(settings)
    }

    /// The names and values of the settings that all ranks must share.
    pub fn agreed(&self) -> Vec<(String, String)> {
        [
            ("HALAY_ENCRYPT", self.encryption.to_string()),
            ("HALAY_TRANSPORT", self.transports.to_string()),
            ("Builder::transport", self.own_transport.as_deref().unwrap_or("none").to_owned()),
            ("HALAY_GPU", self.gpu.to_string()),
            ("HALAY_CACHE_ENTRIES", self.cache_entries.to_string()),
            ("HALAY_ALGO", self.algorithm.map_or("auto", Algorithm::name).to_owned()),
            ("HALAY_TUNING", self.tuning.as_ref().map_or("unset".into(), Tuning::agreed)),
            ("HALAY_PEER_TIMEOUT", self.peer_timeout.unwrap_or_default().as_secs_f64().to_string()),
        ]
        .map(|(name, value)| (name.to_owned(), value))
        .into()
    }
}

fn unknown_name(name: &str) -> String {
    let distance = |known: &&str| strsim::damerau_levenshtein(name, known);
    let nearest = SETTINGS.iter().map(|setting| setting.name).min_by_key(distance);
    match nearest.filter(|known| distance(known) <= 3 || name.starts_with(known)) {
        Some(known) => format!("{name} is not a setting and has no effect; did you mean {known}?"),
        None => format!("{name} is not a setting and has no effect"),
    }
}

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(variables: &[(&str, &str)]) -> Result<Settings> {
        Settings::parse(variables.iter().map(|&(name, value)| (name.into(), value.into())))
    }

    #[test]
    fn defaults_come_from_the_table() {
        let settings = parse(&[("HALAY_PEER_TIMEOUT", ""), ("PATH", "/bin")]).unwrap();
        assert_eq!(settings.peer_timeout, Some(Duration::from_secs(30)));
        assert_eq!((settings.rank, settings.algorithm), (None, None));
        assert!(settings.warnings.is_empty());
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        let settings = parse(&[
            ("HALAY_ALGO", "tree"),
            ("HALAY_ALGO", " Ring\r"),
            ("HALAY_TRANSPORT", "TCP, shm,"),
            ("HALAY_FUSION_BYTES", "2 MiB"),
            ("HALAY_STALL_WARN", "0.5"),
            ("HALAY_COORDINATOR", "job-0.job"),
            ("HALAY_STALL_TIMEOUT", "0"),
        ])
        .unwrap();
        assert_eq!(settings.algorithm, Some(Algorithm::Ring));
        assert_eq!(settings.transports.to_string(), "shm,tcp");
        assert_eq!(settings.fusion_bytes, 2 << 20);
        assert_eq!(settings.coordinator, "job-0.job:29300".parse().ok());
        assert_eq!(settings.stall_warn, Some(Duration::from_millis(500)));
        assert_eq!(settings.stall_timeout, None);
    }

    #[test]
    fn a_bad_value_is_an_error_that_names_it() {
        for (name, value, hint) in [
            ("HALAY_ALGO", "rign", "circulant"),
            ("HALAY_TRANSPORT", "shm,udp", "tcp"),
            ("HALAY_TRANSPORT", ",", "tcp"),
            ("HALAY_ENCRYPT", "1", "required"),
            ("HOROVOD_FUSION_THRESHOLD", "-1", "number of bytes"),
            ("HALAY_SIZE", "0", "1 to 65536"),
            ("HALAY_RANK", "-1", "0 to 65535"),
            ("HALAY_PEER_TIMEOUT", "NaN", "seconds"),
            ("HALAY_PEER_TIMEOUT", "1e30", "seconds"),
            ("HALAY_FUSION_BYTES", "99999999999G", "too large"),
            ("HALAY_PORTS", "40007-40000", "40000-40007"),
            ("HALAY_TCP_STREAMS", "17", "1 to 16"),
            ("HALAY_PORTS", "0", "40000-40007"),
            ("HALAY_ADVERTISE", "node1:ssh", "host:port"),
            ("HALAY_COORDINATOR", "29400", "host:port"),
            ("HALAY_COORDINATOR", "node1:0", "host:port"),
        ] {
            let error = parse(&[(name, value)]).unwrap_err();
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Setting);
            assert!(text.contains(name) && text.contains(value) && text.contains(hint), "{text}");
        }
    }

    #[test]
    fn horovods_variables_are_honoured_or_reported() {
        let settings = parse(&[
            ("HOROVOD_FUSION_THRESHOLD", "1048576"),
            ("HOROVOD_CACHE_CAPACITY", "0"),
            ("HALAY_CACHE_ENTRIES", "7"),
            ("HOROVOD_STALL_CHECK_TIME_SECONDS", "5"),
            ("HOROVOD_STALL_CHECK_DISABLE", "true"),
            ("HOROVOD_TIMELINE", "DYNAMIC"),
            ("HOROVOD_LOG_LEVEL", "FATAL"),
            ("HOROVOD_CYCLE_TIME", "0.5"),
            ("HOROVOD_AUTOTUNE", "1"),
            ("HOROVOD_WITH_PYTORCH", "1"),
        ])
        .unwrap();
        assert_eq!((settings.fusion_bytes, settings.cache_entries), (1 << 20, 7));
        assert_eq!((settings.timeline, settings.log), (None, LogLevel::Off));
        assert_eq!(settings.stall_warn, Some(Duration::from_secs(5)));
        assert_eq!(settings.without_effect, ["HOROVOD_AUTOTUNE", "HOROVOD_CYCLE_TIME"]);

        let off =
            parse(&[("HOROVOD_STALL_CHECK_DISABLE", "1"), ("HOROVOD_TIMELINE", "t")]).unwrap();
        assert_eq!(
            (off.stall_warn, off.stall_timeout, off.timeline),
            (None, None, Some("t".into()))
        );
    }

    #[test]
    fn required_encryption_rules_rdma_out() {
        let with =
            |transports| parse(&[("HALAY_ENCRYPT", "Required"), ("HALAY_TRANSPORT", transports)]);
        assert_eq!(with("auto").unwrap().transports.to_string(), "shm,tcp");
        assert!(with("shm,verbs").unwrap_err().to_string().contains("allow tcp"));
    }

    #[test]
    fn a_misspelt_name_is_a_warning() {
        let warnings = parse(&[("HALAY_TRANSPROT", "tcp")]).unwrap().warnings;
        assert!(warnings[0].ends_with("did you mean HALAY_TRANSPORT?"), "{warnings:?}");
    }

    #[test]
    fn the_secret_is_never_printed() {
        let settings = parse(&[("HALAY_SECRET", "sesame")]).unwrap();
        assert!(!format!("{settings:?}").contains("sesame"));
    }
}
