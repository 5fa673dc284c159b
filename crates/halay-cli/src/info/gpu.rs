//! The driver, the GPUs and NCCL, as a rank would find them.

use std::env;
use std::path::PathBuf;

use halay_bootstrap::Choice;
use halay_cuda::nccl::Nccl;
use halay_cuda::{Device, Driver};

const GIB: f64 = (1u64 << 30) as f64;

pub fn survey() -> Vec<Choice> {
    let library = env::var_os("HALAY_NCCL_LIB").filter(|path| !path.is_empty()).map(PathBuf::from);
    let mut found = gpus();
    let nccl = Nccl::load(library.as_deref());
    found.push(choice(
        "NCCL",
        nccl.map(|nccl| (nccl.version.to_string(), nccl.path.display().to_string())),
    ));
    found
}

/// The driver, and then each GPU. Only a context can tell what is free, so it briefly has one.
pub fn gpus() -> Vec<Choice> {
    let driver = Driver::load();
    let count = driver.as_ref().map_or(0, |driver| driver.devices);
    let plural = if count == 1 { "" } else { "s" };
    let driver = driver
        .map(|driver| (format!("CUDA {}", driver.version), format!("{count} GPU{plural} visible")));
    let gpu = |number| {
        let described = Device::open(number).and_then(|device| {
            let [free, total] = device
                .room()
                .map(|room| [room.free, room.total].map(|bytes| bytes as f64 / GIB))?;
            Ok((device.name()?, format!("{free:.1} of {total:.1} GiB free")))
        });
        choice(&format!("GPU {number}"), described)
    };
    [choice("driver", driver)].into_iter().chain((0..count).map(gpu)).collect()
}

fn choice(name: &str, found: halay::Result<(String, String)>) -> Choice {
    let taken = found.is_ok();
    let (value, why) = found.unwrap_or_else(|error| (String::new(), error.to_string()));
    Choice { name: name.into(), value, taken, why }
}
