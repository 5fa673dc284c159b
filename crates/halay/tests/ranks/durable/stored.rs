//! What releases have written still loads. No file in `tests/fixtures` may be edited.

use std::fs;

use halay::checkpoint::{Checkpoints, Snapshot, State};
use halay::testing::run;
use halay::training::Sampler;
use halay::{World, bf16, f16};

/// As `Checkpoints::save` of release 0.1.0 wrote it.
pub const VERSION_1: &[u8] = include_bytes!("../../fixtures/version-1.halay");

fn assert_is_whole(world: &World, snapshot: &Snapshot) {
    macro_rules! assert_tensors {
        ($($type:ident $elements:expr),*) => {
            $(assert_eq!(snapshot.tensor::<$type>(stringify!($type)).unwrap(), $elements);)*
        };
    }
    assert_tensors!(
        f16 [f16::MIN, f16::ONE], bf16 [bf16::MIN, bf16::ONE],
        f32 [1.0, -2.5, 0.125], f64 [f64::MIN, 0.1],
        i8 [i8::MIN, 1], u8 [u8::MAX, 1, 2], i16 [i16::MIN, 1], u16 [u16::MAX, 1],
        i32 [i32::MIN, 1], u32 [u32::MAX, 1], i64 [i64::MIN, 1], u64 [u64::MAX, 1]
    );
    assert_eq!(snapshot.tensor::<f32>("empty").unwrap(), [0.0; 0]);
    assert_eq!(snapshot.value("step"), Ok(1000u64));
    assert_eq!(snapshot.value("größe \"a\""), Ok(("adam".to_owned(), Some(0.5), vec![1u8, 2])));
    let (mut saved, mut expected) = (Sampler::in_order(10), Sampler::shuffled(10, 7));
    saved.restore(snapshot).unwrap();
    expected.next_epoch();
    expected.next_batch(world, 2);
    assert_eq!((saved, snapshot.entries().count()), (expected, 16));
}

#[test]
fn a_checkpoint_of_each_version_loads_with_every_type_and_value() {
    for bytes in [VERSION_1] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("checkpoint-000001.halay"), bytes).unwrap();
        run(2, |world| {
            let mut snapshot = Snapshot::default();
            assert_eq!(Checkpoints::new(folder.path()).load(world, &mut snapshot), Ok(true));
            assert_is_whole(world, &snapshot);
        });
    }
}
