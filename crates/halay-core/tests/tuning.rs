//! The format of tuning files.

use std::fs;

use halay_core::settings::{FabricKind, Settings, Tuning};
use halay_core::{ErrorKind, Result};

/// As `halay bench --save-tuning` of release 0.1.0 wrote it.
const VERSION_1: &str = include_str!("fixtures/version-1.tuning");
const EXPECTED: Tuning = Tuning {
    fabric: FabricKind::SharedMemory,
    latency_us: 1.4,
    message_us: 12.6,
    gbytes_s: 0.295,
    step_bytes: 512 << 10,
    fusion_bytes: 64 << 20,
};

fn parse(variables: &[(&str, &str)]) -> Result<Settings> {
    Settings::parse(variables.iter().map(|&(name, value)| (name.into(), value.into())))
}

fn load(contents: impl AsRef<[u8]>, others: &[(&str, &str)]) -> Result<Settings> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    parse(&[&[("HALAY_TUNING", file.path().to_str().unwrap())], others].concat())
}

#[test]
fn version_1_is_read_and_written() {
    assert_eq!(load(VERSION_1, &[]).unwrap().tuning, Some(EXPECTED));
    assert_eq!(EXPECTED.to_string(), VERSION_1.split_once('\n').unwrap().1);
}

#[test]
fn untidy_files_read_like_clean_ones() {
    let utf16 = format!("\u{feff}{VERSION_1}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n")),
        VERSION_1.replace('\n', "\r").replace(" = ", "\t"),
        VERSION_1.to_uppercase().replace(" = ", ": ").replace('_', "-"),
        VERSION_1.replace('\n', "  # a remark\n\n  ").replace("shm", "\"shm\""),
        VERSION_1.lines().rev().collect::<Vec<_>>().join("\n").replace("512K", "512 KiB"),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(load(bytes, &[]).unwrap().tuning, Some(EXPECTED));
    }
}

#[test]
fn a_bad_file_is_an_error_that_says_where() {
    for (from, to, message) in [
        ("version = 1", "[links]\nversion = 2", "line 3: version is \"2\": this Halay reads only"),
        ("version = 1", "version = 0", "expected 1"),
        (VERSION_1, "", "no tuning file"),
        (VERSION_1, "\u{7f}ELF\0\0", "no tuning file"),
        ("fusion_bytes = 64M", "", "fusion_bytes is missing"),
        ("shm", "pigeon", "line 3: fabric is \"pigeon\": expected shm"),
        ("latency_us", "latency", "line 4: \"latency\" is not one of"),
        ("message_us", "latency_us", "line 5: latency_us is also on line 4"),
        ("1.4", "NaN", "line 4: latency_us"),
        ("1.4", "1,4", "such as 2.5"),
        ("12.6", "-1", "line 5: message_us"),
        ("0.295", "0", "line 6: gbytes_s"),
        ("0.295", "1e30", "line 6: gbytes_s"),
        ("512K", "512", "from 4K to 16M"),
        ("64M", "1000G", "from 0 to 16G"),
    ] {
        let error = load(VERSION_1.replace(from, to), &[]).unwrap_err();
        let text = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Setting);
        assert!(text.starts_with("HALAY_TUNING=") && text.contains(message), "{text}");
    }
    for (path, message) in [("/dev/zero", "limit of 64 KiB"), ("/", "cannot read")] {
        assert!(parse(&[("HALAY_TUNING", path)]).unwrap_err().to_string().contains(message));
    }
}

#[test]
fn an_explicit_fusion_size_wins_and_need_not_be_agreed() {
    let plain = load(VERSION_1, &[]).unwrap();
    for (name, value, bytes) in [
        ("HALAY_FUSION_BYTES", "32M", 32 << 20),
        ("HOROVOD_FUSION_THRESHOLD", "0", 0),
        ("HALAY_FUSION_BYTES", " ", EXPECTED.fusion_bytes),
    ] {
        let settings = load(VERSION_1, &[(name, value)]).unwrap();
        assert_eq!(settings.tuning.unwrap().fusion_bytes, bytes);
        assert_eq!(settings.agreed(), plain.agreed());
    }
    assert_ne!(load(VERSION_1.replace("1.4", "1.5"), &[]).unwrap().agreed(), plain.agreed());
}
