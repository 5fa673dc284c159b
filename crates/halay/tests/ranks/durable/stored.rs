//! What releases have written still loads. No file in `tests/fixtures` may be edited.

use std::fs;

use halay::checkpoint::{Checkpoints, Snapshot, State};
use halay::testing::run;
use halay::training::Sampler;
use halay::{World, bf16, f16};
use safetensors::{Dtype, SafeTensors};

use crate::job::assert_says;

/// As `Checkpoints::save` of release 0.1.0 wrote it.
pub const VERSION_1: &[u8] = include_bytes!("../../fixtures/version-1.halay");
const VERSION_2: &[u8] = include_bytes!("../../fixtures/version-2.halay");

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
    for bytes in [VERSION_1, VERSION_2] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("checkpoint-000001.halay"), bytes).unwrap();
        run(2, |world| {
            let mut snapshot = Snapshot::default();
            assert_eq!(Checkpoints::new(folder.path()).load(world, &mut snapshot), Ok(true));
            assert_is_whole(world, &snapshot);
        });
    }
}

#[test]
fn other_readers_of_safetensors_open_what_is_written() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut snapshot) = (folder.path().join("state"), Snapshot::default());
    snapshot.put("a", &[1u8, 2, 3]).unwrap();
    snapshot.put("b", &[0.5f64, 2.0]).unwrap();
    snapshot.put_value("step", &7).unwrap();
    snapshot.write(&path).unwrap();
    let bytes = fs::read(&path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let [a, b, step] = ["a", "b", "step"].map(|name| file.tensor(name).unwrap());
    assert_eq!((a.dtype(), a.data(), step.data()), (Dtype::U8, &[1, 2, 3][..], &[7][..]));
    assert_eq!((b.dtype(), b.shape()), (Dtype::F64, &[2][..]));
    assert_eq!(b.data(), [0.5f64, 2.0].map(f64::to_le_bytes).concat());
    assert_eq!((b.data().as_ptr().addr() - bytes.as_ptr().addr()) % 8, 0);

    snapshot.put("__metadata__", &[0u8]).unwrap();
    assert_says(snapshot.write(&path).unwrap_err(), "cannot hold \"__metadata__\"");
    assert_eq!(fs::read(&path).unwrap(), bytes);
}
