//! Runs the program as real processes, on a small generated data set.

use std::fs;
use std::process::{Child, Command, Output, Stdio};

use fastrand::Rng;
use tempfile::TempDir;

/// Noise, with one brighter row that gives the class away.
fn generate_data() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let mut random = Rng::with_seed(7);
    // With batches of 50, the last holds one image, so most ranks get none of it.
    for (part, count) in [("train", 401), ("t10k", 100)] {
        let mut images = [0x0803, count, 28, 28].map(u32::to_be_bytes).concat();
        let mut labels = [0x0801, count].map(u32::to_be_bytes).concat();
        for _ in 0..count {
            let label = random.u8(..10);
            labels.push(label);
            for row in 0..28 {
                let base = if row == label { 150 } else { 0 };
                images.extend((0..28).map(|_| base + random.u8(..60)));
            }
        }
        fs::write(directory.path().join(format!("{part}-images-idx3-ubyte")), images).unwrap();
        fs::write(directory.path().join(format!("{part}-labels-idx1-ubyte")), labels).unwrap();
    }
    directory
}

/// Starts the ranks by hand, and returns what each printed.
fn launch(data: &TempDir, ranks: usize, flags: &[&str]) -> Vec<Output> {
    let job = format!("mnist-test-{:x}", fastrand::u128(..));
    let start = |rank: usize| {
        Command::new(env!("CARGO_BIN_EXE_mnist"))
            .args(["--epochs", "4", "--batch", "50", "--learning-rate", "0.03", "--data"])
            .arg(data.path())
            .args(flags)
            .env("HALAY_RANK", rank.to_string())
            .env("HALAY_SIZE", ranks.to_string())
            .env("HALAY_COORDINATOR", format!("@{job}"))
            .env("HALAY_SECRET", &job)
            .env("HALAY_START_TIMEOUT", "60")
            .env("HALAY_STALL_TIMEOUT", "60")
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let children: Vec<Child> = (0..ranks).map(start).collect();
    children.into_iter().map(|child| child.wait_with_output().unwrap()).collect()
}

/// What all ranks of a successful job printed.
fn train(data: &TempDir, ranks: usize, flags: &[&str]) -> String {
    let printed = |output: Output| {
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    launch(data, ranks, flags).into_iter().map(printed).collect()
}

/// The number after `label`, for each epoch.
fn figures(log: &str, label: &str) -> Vec<f64> {
    let number = |rest: &str| rest.split([',', '%']).next().unwrap().trim().parse().unwrap();
    let figures: Vec<f64> = log.split(label).skip(1).map(number).collect();
    assert_eq!(figures.len(), 4, "{log}");
    figures
}

#[test]
fn ranks_with_unequal_shards_learn_what_one_rank_learns() {
    let data = generate_data();
    let alone = train(&data, 1, &[]);
    for ranks in [2, 3] {
        let log = train(&data, ranks, &[]);
        assert!(log.contains(&format!("{ranks} of {ranks} identical bit for bit")), "{log}");
        assert!(figures(&log, "accuracy")[3] >= 95.0, "{log}");
        for (together, single) in figures(&log, "loss").into_iter().zip(figures(&alone, "loss")) {
            assert!((together - single).abs() < 1e-3, "{log}\n{alone}");
        }
    }
}

#[test]
fn replicas_drift_apart_without_communication() {
    let log = train(&generate_data(), 2, &["--no-communication"]);
    assert!(log.contains("1 of 2 differ"), "{log}");
}

#[test]
fn a_bad_file_stops_every_rank_with_its_name() {
    let data = generate_data();
    fs::write(data.path().join("t10k-labels-idx1-ubyte"), [0, 0, 8, 1, 0]).unwrap();
    for output in launch(&data, 2, &[]) {
        let error = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{error}");
        assert!(error.contains("t10k-labels-idx1-ubyte: truncated"), "{error}");
    }
}

#[test]
fn a_checkpoint_resumes_on_another_number_of_ranks() {
    let (data, folder) = (generate_data(), tempfile::tempdir().unwrap());
    let flags = ["--checkpoint", folder.path().to_str().unwrap(), "--save-every", "10"];
    let whole = train(&data, 2, &flags);
    // There are 36 steps, so the one before the last is of step 30.
    fs::remove_file(folder.path().join("checkpoint-000004.halay")).unwrap();
    let resumed = train(&data, 3, &flags);
    assert!(resumed.starts_with("training from step 30 on 3 ranks\nepoch 4: "), "{resumed}");
    assert!(resumed.contains("401 images once each"), "{resumed}");
    let loss: f64 = resumed.split_once("loss ").unwrap().1[..6].parse().unwrap();
    assert!((loss - figures(&whole, "loss")[3]).abs() < 1e-3, "{whole}{resumed}");
}
