//! What a tuning file changes.

use std::{fs, thread};

use halay::testing::run_with;
use halay::{Builder, DType, ErrorKind, Op, World};
use halay_core::settings::{FabricKind, Tuning};
use tempfile::NamedTempFile;

/// Rounds cost so much here, and bytes so little, that the fewest rounds win at any size.
const DISTANT: Tuning = Tuning {
    fabric: FabricKind::SharedMemory,
    latency_us: 1e6,
    message_us: 0.001,
    gbytes_s: 1e4,
    step_bytes: 4099,
    fusion_bytes: 0,
};

fn tuned(tuning: Tuning) -> (Builder, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, tuning.to_string()).unwrap();
    (Builder::new().set("HALAY_LOG", "off").set("HALAY_TUNING", file.path().display()), file)
}

#[test]
fn the_route_changes_on_the_measured_fabric_alone() {
    let route = |builder: &Builder| {
        run_with(builder, 4, |world| world.route(DType::F32, Op::Sum, 1 << 24).to_string())
            .remove(0)
    };
    let (builder, _file) = tuned(DISTANT);
    assert!(!route(&Builder::new()).starts_with("exchange"));
    assert!(route(&builder).starts_with("exchange"));
    let over_tcp = |builder: Builder| route(&builder.set("HALAY_TRANSPORT", "tcp"));
    assert_eq!(over_tcp(builder), over_tcp(Builder::new()));
}

#[test]
fn the_step_size_changes_no_bits() {
    let sum = |world: &World| {
        let gradient = (0..100_000).map(|index| 1.0 / (1 + index + 7 * world.rank()) as f32);
        let pending = world.submit("fc1").allreduce(Vec::from_iter(gradient), Op::Sum);
        pending.unwrap().wait().unwrap()
    };
    let expected = run_with(&Builder::new(), 3, sum);
    for step_bytes in [4099, 50_001, 16 << 20] {
        let (builder, _file) = tuned(Tuning { step_bytes, ..DISTANT });
        assert!(run_with(&builder, 3, sum) == expected, "{step_bytes}");
    }
}

#[test]
fn the_fusion_size_is_the_files_unless_one_is_given() {
    // A rank that has joined answers for all of the other's tensors at once, so they can be fused.
    let batches = |builder: &Builder| {
        let step = |world: &World| {
            let submit =
                |index| world.submit(format!("t{index}")).allreduce(1f32, Op::Sum).unwrap();
            let pending = Vec::from_iter((0..100).filter(|_| world.rank() == 0).map(submit));
            world.barrier().unwrap();
            pending.into_iter().for_each(|pending| assert_eq!(pending.wait().unwrap(), 1.0));
            world.join().unwrap();
            world.counters().named_batches
        };
        run_with(builder, 2, step)[0]
    };
    let (builder, _file) = tuned(DISTANT);
    assert!(batches(&builder) >= 100);
    assert!(batches(&builder.set("HALAY_FUSION_BYTES", "1M")) < 100);
}

#[test]
fn ranks_with_different_constants_do_not_start() {
    let (builder, _file) = tuned(DISTANT);
    let builder = builder.coordinator(format!("@tuning-{}", std::process::id())).secret("sesame");
    thread::scope(|threads| {
        for builder in [builder.clone().rank(0, 2), builder.rank(1, 2).set("HALAY_TUNING", "")] {
            threads.spawn(|| {
                let error = builder.init().unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Setting);
                assert!(error.to_string().contains("disagree on HALAY_TUNING"), "{error}");
            });
        }
    });
}
