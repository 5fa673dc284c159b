//! `halay bench --save-tuning`, and jobs that load its file.

use std::fs;
use std::os::unix::fs::symlink;

use halay_core::settings::{FabricKind, Tuning};
use rustix::thread::sched_getcpu;

use crate::harness::{HALAY, finish, halay, isolated};

const BRIEF: &str = "bench barrier --repeats 1 --repeat-ms 1";
const BUSY: &str = "waited for a core";

#[test]
fn a_saved_file_loads_and_is_warned_about_on_another_fabric() {
    for (flags, fabric, elsewhere) in [
        ("-np 3 --transport shm", FabricKind::SharedMemory, "tcp"),
        ("-np 2 --transport tcp", FabricKind::Loopback, "shm"),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let (file, link) = (directory.path().join("file"), directory.path().join("link"));
        fs::write(&file, "old").unwrap();
        symlink(&file, &link).unwrap();
        let mut save = halay(&format!("{BRIEF} {flags} --json --save-tuning link"));
        save.current_dir(&directory).env("TMPDIR", directory.path());
        let done = finish(&mut save).failed(0, "");
        assert_eq!(done.stdout.len(), 1);
        assert!(done.stderr.iter().all(|line| line.contains(BUSY)), "{done:?}");
        assert!(link.is_symlink() && fs::read_dir(&directory).unwrap().count() == 2);
        assert_eq!(fs::read_to_string(&file).unwrap().parse::<Tuning>().unwrap().fabric, fabric);

        finish(halay(&format!("{BRIEF} {flags}")).env("HALAY_TUNING", &file)).succeeded();
        let mut misplaced = halay(&format!("{BRIEF} -np 2 --transport {elsewhere}"));
        let done = finish(misplaced.env("HALAY_TUNING", &file)).failed(0, "has no effect");
        assert_eq!(done.stderr.len(), 1);
    }
}

#[test]
fn ranks_that_wait_for_a_core_save_their_figures_with_a_warning() {
    let directory = tempfile::tempdir().unwrap();
    let mut save = isolated("taskset");
    save.args(["-c", &sched_getcpu().to_string(), HALAY]).args(BRIEF.split(' '));
    save.args(["-np", "2", "--save-tuning", "file"]).current_dir(&directory);
    assert_eq!(finish(&mut save).failed(0, BUSY).stderr.len(), 1);
    let text = fs::read_to_string(directory.path().join("file")).unwrap();
    assert!(text.contains(BUSY) && text.parse::<Tuning>().is_ok(), "{text}");
}

#[test]
fn a_tuning_that_cannot_be_saved_is_refused_before_any_output() {
    let directory = tempfile::tempdir().unwrap();
    for (flags, message) in [
        ("--save-tuning file", "needs 2 ranks"),
        ("-np 2 --save-tuning absent/file", "No such file"),
        ("-np 2 --save-tuning absent/", "not a plain file"),
        ("-np 2 --save-tuning .", "not a plain file"),
    ] {
        let done = finish(halay(&format!("{BRIEF} {flags}")).current_dir(&directory));
        let done = done.failed(2, message);
        assert_eq!((done.stdout.len(), done.stderr.len()), (0, 1));
    }
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}
