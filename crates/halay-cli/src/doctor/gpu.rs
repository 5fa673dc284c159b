//! Whether a host's GPU buffers could travel. A host with no GPU is sound, unless NCCL is demanded.

use std::io;

use halay_bootstrap::Choice;
use halay_bootstrap::checkup::{Finding, Group, Level};
use halay_core::settings::{GpuPath, Settings};
use halay_cuda::Driver;
use halay_cuda::nccl::Nccl;

use crate::info::gpu::gpus;

/// One rank looks for each host, since looking takes a context on every GPU.
pub fn check(group: &Group, settings: &Settings) -> io::Result<Vec<Finding>> {
    let hosts = group.gather(&std::fs::read("/proc/sys/kernel/hostname").unwrap_or_default())?;
    let mut neighbours = (0..group.size).filter(|&rank| hosts[rank] == hosts[group.rank]);
    Ok(match neighbours.next() == Some(group.rank) {
        true => examine(settings, 1 + neighbours.count()),
        false => Vec::new(),
    })
}

fn examine(settings: &Settings, ranks: usize) -> Vec<Finding> {
    let is_demanded = settings.gpu == GpuPath::Nccl;
    let level = if is_demanded { Level::Problem } else { Level::Warning };
    let lack = |check, error: String| Finding {
        level,
        ..Finding::of_error(check, error, "check nvidia-smi")
    };
    if !is_demanded && !Driver::is_installed() {
        return vec![Finding::ok(
            "gpu",
            "there is no NVIDIA driver, so only CPU buffers can travel",
        )];
    }
    let finding = |Choice { name, value, taken, why }| match taken {
        true => Finding::ok("gpu", format_args!("{name}: {value}, {why}")),
        false => lack("gpu", why),
    };
    let mut found: Vec<_> = gpus().into_iter().map(finding).collect();
    let count = found.len() - 1;
    if settings.gpu == GpuPath::Host || (count == 0 && !is_demanded) {
        return found;
    }
    if ranks > count {
        let why = format!(
            "there are more ranks than GPUs ({ranks} and {count}), so NCCL cannot serve them"
        );
        found.push(lack("gpu", format!("{why}; start a rank for each GPU")));
    }
    found.push(match Nccl::load(settings.nccl_library.as_deref()) {
        Ok(nccl) => {
            Finding::ok("nccl", format_args!("{} at {}", nccl.version, nccl.path.display()))
        }
        Err(error) => lack("nccl", error.to_string()),
    });
    found
}
