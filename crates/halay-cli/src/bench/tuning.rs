//! `--save-tuning`: measures the cost model's constants, and tries step and fusion sizes.
//!
//! A world's settings are fixed, so each size is tried in a world of its own, which loads it from a
//! tuning file just as a job would. All ranks see the same times, and so make the same choices.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Instant;

use halay_core::settings::Tuning;
use halay_core::text::plain;
use tempfile::NamedTempFile;

use super::collective::{Collective, Kind, Placement};
use super::options::{Options, Timing};
use super::session::Session;
use super::step::Steps;
use super::timing::{self, Workload};
use super::{Model, calibration, memory};
use crate::failure::Failure;
use crate::launch::warn;

const STEP_SIZES: [u64; 8] =
    [32 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10, 1 << 20, 2 << 20, 4 << 20];
const FUSION_SIZES: [u64; 4] = [1 << 20, 4 << 20, 16 << 20, 64 << 20];
/// The allreduce on which step sizes are tried.
const TRIAL_BYTES: usize = 16 << 20;
/// ResNet-50's gradients fit in this.
const MOST_BYTES: u64 = 100 << 20;
const MOST_ROUNDS: u32 = 5;
/// A size displaces the built-in one only below this share of its time. The rest may be noise.
const CLEAR_WIN: f64 = 0.97;
/// A host is busy if a rank waits for a core for more than this share of the time.
const BUSY: f64 = 0.1;

/// Runs `benchmark`, and then tunes if that was asked for.
pub fn around(
    benchmark: impl FnOnce(&Session) -> Result<(), Failure>,
    session: Session,
    options: &Options,
) -> Result<(), Failure> {
    let Some(path) = &options.save_tuning else { return benchmark(&session) };
    check(&session, path)?;
    benchmark(&session)?;
    save(session, options, path)
}

/// Refuses, before the benchmark, a tuning that could not be made after it.
fn check(session: &Session, path: &Path) -> Result<(), Failure> {
    let world = &session.world;
    if world.size() == 1 {
        return Err(Failure::usage("--save-tuning measures links, so it needs 2 ranks: try -np 2"));
    }
    session.on_rank_0(|| draft(path).map_err(|cause| unwritable(2, path, cause)))?;
    let advice = "start fewer ranks on it for --save-tuning";
    session.together(memory::check_room(MOST_BYTES, world.local_size(), advice))
}

fn save(session: Session, options: &Options, path: &Path) -> Result<(), Failure> {
    session.comment("#\n# Tuning: measuring the links, and then step and fusion sizes")?;
    let (start, waited_before) = (Instant::now(), seconds_waited_for_core());
    let mut tuning = calibration::measure(&session, &options.timing)?;
    drop(session);

    let trials = |candidates: &[u64], with: &dyn Fn(u64) -> Tuning, work| {
        let mut seconds = vec![Vec::new(); candidates.len()];
        // Rounds go outermost, so that a passing disturbance cannot spoil all of one size's times.
        for _ in 0..options.timing.repeats.min(MOST_ROUNDS) {
            for (&size, seconds) in candidates.iter().zip(&mut seconds) {
                seconds.push(trial(&join(options, &with(size))?, work)?);
            }
        }
        Ok::<_, Failure>(candidates.iter().copied().zip(seconds).collect())
    };
    let steps = trials(&STEP_SIZES, &|step_bytes| Tuning { step_bytes, ..tuning }, Work::Allreduce);
    tuning.step_bytes = choose(steps?, tuning.step_bytes);
    let fusions =
        trials(&FUSION_SIZES, &|fusion_bytes| Tuning { fusion_bytes, ..tuning }, Work::Step);
    tuning.fusion_bytes = choose(fusions?, tuning.fusion_bytes);

    let session = join(options, &tuning)?;
    let heading = format!(
        "# For HALAY_TUNING. Measured by Halay {} on {} ranks.",
        env!("CARGO_PKG_VERSION"),
        session.world.size()
    );
    let waited = (seconds_waited_for_core() - waited_before) / start.elapsed().as_secs_f64();
    let doubt = describe_busy_host(&session, waited)?;
    let remark = doubt.as_ref().map(|doubt| format!("# Warning: {doubt}.\n")).unwrap_or_default();
    let text = format!("{heading}\n{remark}{tuning}");
    doubt.into_iter().for_each(warn);
    session.on_rank_0(|| replace(path, &text).map_err(|cause| unwritable(1, path, cause)))?;
    let lines: String = tuning.to_string().lines().map(|line| format!("#   {line}\n")).collect();
    session.comment(&format!("{lines}# Saved. Use it with HALAY_TUNING={path:?}"))
}

/// How long this thread has been ready to run while its core ran another, or 0 if that is unknown.
fn seconds_waited_for_core() -> f64 {
    let text = fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    text.split(' ').nth(1).and_then(|field| field.parse().ok()).map_or(0.0, |ns: f64| ns / 1e9)
}

/// On rank 0, a warning if any rank has `waited` for a core for too large a share of the time.
fn describe_busy_host(session: &Session, waited: f64) -> Result<Option<String>, Failure> {
    let shares = session.world.gather_values(&waited, 0)?.unwrap_or_default();
    let worst = shares.into_iter().enumerate().max_by(|a, b| a.1.total_cmp(&b.1));
    Ok(worst.filter(|&(_, share)| share > BUSY).map(|(rank, share)| {
        format!(
            "rank {rank} ({}) waited for a core for {:.0}% of the tuning, so its figures may be far \
             too slow; tune again on idle hosts, with a core for each rank",
            plain(session.world.host_name(rank).unwrap_or_default()),
            100.0 * share
        )
    }))
}

#[derive(Clone, Copy)]
enum Work {
    Allreduce,
    Step,
}

fn join<'a>(options: &'a Options, tuning: &Tuning) -> Result<Session<'a>, Failure> {
    let file =
        NamedTempFile::new().and_then(|file| fs::write(&file, tuning.to_string()).map(|()| file));
    let file = file.map_err(|cause| {
        Failure::failed(format!("cannot write a temporary file: {cause}; set TMPDIR"))
    })?;
    let settings = [
        ("HALAY_TUNING", &*file.path().to_string_lossy()),
        ("HALAY_FUSION_BYTES", &tuning.fusion_bytes.to_string()),
        // The first world has said all that there is to say, and has written its timeline.
        ("HALAY_LOG", "off"),
        ("HALAY_TIMELINE", ""),
    ];
    Session::join_with(options, &settings)
}

/// The seconds that one call takes.
fn trial(session: &Session, work: Work) -> Result<f64, Failure> {
    let world = &session.world;
    let time = |workload: &mut dyn Workload, calls| {
        let timing = Timing { iters: Some(calls), repeats: 1, ..Timing::default() };
        let measured = timing::measure(world, &timing, workload, || ())?;
        session.check_right(measured.wrong).map(|()| measured.median_seconds)
    };
    match work {
        Work::Allreduce => {
            let sum = Collective::f32_sum(Kind::Allreduce, world.size());
            let workload = sum.workload(world, TRIAL_BYTES / size_of::<f32>(), Placement::InPlace);
            time(session.together(workload)?.as_mut(), 4)
        }
        Work::Step => {
            let tensors = Model::Resnet50.tensors();
            time(&mut session.together(Steps::new(world, &tensors, None, false))?, 2)
        }
    }
}

/// The size with the lowest median time, if it is clearly better than `built_in`.
fn choose(trials: Vec<(u64, Vec<f64>)>, built_in: u64) -> u64 {
    let scores = trials.into_iter().map(|(size, mut seconds)| {
        seconds.sort_by(f64::total_cmp);
        (size, seconds[seconds.len() / 2] * if size == built_in { CLEAR_WIN } else { 1.0 })
    });
    scores.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(built_in, |(size, _)| size)
}

/// A job that starts meanwhile sees the old file or the new one, and never a part.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let mut file = draft(path)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(fs::canonicalize(path).as_deref().unwrap_or(path))?;
    Ok(())
}

/// An empty file beside `path`, or beside the target of that link.
fn draft(path: &Path) -> io::Result<NamedTempFile> {
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    if target.as_os_str().as_encoded_bytes().ends_with(b"/") || path.exists() && !target.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    let directory = target.parent().unwrap_or(&target);
    tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(directory)
}

fn unwritable(status: u8, path: &Path, cause: io::Error) -> Failure {
    Failure::new(status, format!("--save-tuning {}: {cause}; give another path", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_win_in_the_median_displaces_the_built_in_size() {
        let against = |seconds: [f64; 3]| choose(vec![(1, seconds.into()), (2, vec![1.0; 3])], 2);
        assert_eq!(against([0.9, 5.0, 0.9]), 1);
        assert_eq!(against([0.99; 3]), 2);
        assert_eq!(against([1.1, 0.1, 1.1]), 2);
    }
}
