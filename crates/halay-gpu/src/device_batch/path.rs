//! Choosing between NCCL and host memory, in the same way on every member.
//!
//! A set of one rank uses no NCCL under `HALAY_GPU=auto`. An average of integers goes through host
//! memory, because NCCL's sum could overflow.

use std::collections::HashMap;

use halay_core::settings::{Encryption, GpuPath};
use halay_core::{Error, ErrorKind, Op, Result};
use halay_cuda::nccl::{UniqueId, Version, interface};
use halay_engine::Operation;

use crate::device_queue::{DeviceQueue, Gpu};
use halay_runtime::call::invalid;
use halay_runtime::context::Context;
use halay_runtime::signature::fingerprint;

const CARD_WORDS: usize = 4;
const ID_WORDS: usize = size_of::<UniqueId>() / size_of::<u64>();

#[derive(Clone, Copy)]
pub enum Path {
    Host,
    Nccl(Terms),
    /// A set of one, whose buffers stay on the GPU and need no NCCL.
    Alone,
}

/// What the members must share to use NCCL.
#[derive(Clone, Copy)]
pub struct Terms {
    pub id: UniqueId,
    /// The least of their fusion buffers.
    pub capacity: usize,
}

/// What a member has.
#[derive(Clone, Copy, Default)]
pub struct Capabilities {
    bus_address: u64,
    /// Of the name that the user has told NCCL for its host, or 0.
    host_name: u64,
    /// 0 with none.
    nccl: u64,
    allows_sharing: bool,
}

/// Refuses what would need host memory, if the user has ruled that out.
pub fn check_demand(context: &Context, operation: &Operation) -> Result<()> {
    match nccl_lacks(operation).filter(|_| context.job.settings.gpu == GpuPath::Nccl) {
        Some(lack) => Err(invalid(format!("NCCL lacks {lack}, and HALAY_GPU=nccl; unset that"))),
        None => Ok(()),
    }
}

pub fn takes_nccl(gpu: &Gpu, context: &Context, operation: &Operation) -> bool {
    nccl_lacks(operation).is_none()
        && gpu.device_queue().is_some_and(|device_queue| device_queue.has_communicator(context.id))
}

/// What NCCL does not do, or not with the results that Halay promises.
fn nccl_lacks(&Operation { kind, dtype, reduction, .. }: &Operation) -> Option<String> {
    Some(match (reduction.op, dtype.is_float()) {
        _ if !kind.reduces() => return None,
        (Op::Adasum, _) => "Adasum".into(),
        _ if reduction.quantises() => "quantisation".into(),
        (op, _) if op.is_bitwise() => "bitwise reductions".into(),
        (Op::Average, false) => format!("an average of {dtype} that cannot overflow"),
        (_, false) if reduction.scales() => format!("scaling of {dtype}"),
        _ if interface::data_type(dtype).is_none() => format!("reductions of {dtype}"),
        _ => return None,
    })
}

impl Path {
    /// `known` is what the channel has found. With `None`, it must find out first.
    pub fn choose(
        context: &Context,
        device_queue: Option<&DeviceQueue>,
        operation: &Operation,
        has_absentees: bool,
        known: Option<Path>,
    ) -> Option<Path> {
        match context.job.settings.gpu {
            GpuPath::Host => return Some(Path::Host),
            GpuPath::Nccl => return known,
            GpuPath::Auto => {}
        }
        if context.size() == 1 && (operation.dtype.is_float() || !operation.reduction.scales()) {
            return Some(Path::Alone);
        }
        let Some(lack) = nccl_lacks(operation) else {
            // A rank that has joined may have no GPU now, and one later.
            return known.or(has_absentees.then_some(Path::Host));
        };
        if let Some(device_queue) = device_queue.filter(|_| context.rank == 0) {
            let message = format_args!(
                "NCCL lacks {lack}, so such calls go through host memory, which is slower"
            );
            device_queue.announce(context, "operation", message);
        }
        Some(Path::Host)
    }
}

impl Capabilities {
    pub fn own(context: &Context, device_queue: Option<&DeviceQueue>) -> Result<Capabilities> {
        let Some(device_queue) = device_queue else {
            return Err(demanded("this rank has joined before any call on a GPU; make one first"));
        };
        let nccl = match device_queue.nccl(context) {
            Err(error) if context.job.settings.gpu == GpuPath::Nccl => {
                return Err(error.during("HALAY_GPU=nccl"));
            }
            nccl => nccl.ok(),
        };
        Ok(Capabilities {
            bus_address: device_queue.device.bus_address()?,
            host_name: (nccl.and_then(|nccl| nccl.host_name()))
                .map_or(0, |name| fingerprint(name.bytes().map(u64::from))),
            nccl: nccl.map_or(0, |nccl| nccl.version.0 as u64),
            allows_sharing: nccl.is_some_and(|nccl| nccl.allows_sharing()),
        })
    }

    fn read(words: &[u64]) -> Capabilities {
        let (bus_address, host_name, nccl) = (words[0], words[1], words[2]);
        Capabilities { bus_address, host_name, nccl, allows_sharing: words[3] == 1 }
    }
}

impl From<Capabilities> for Vec<u64> {
    fn from(Capabilities { bus_address, host_name, nccl, allows_sharing }: Capabilities) -> Self {
        vec![bus_address, host_name, nccl, allows_sharing.into()]
    }
}

impl Terms {
    /// This member's words, whose greatest over all members are the terms, unless the members'
    /// `cards` rule NCCL out.
    pub fn offer(
        context: &Context,
        device_queue: Option<&DeviceQueue>,
        cards: &[u64],
    ) -> Result<Option<Vec<u64>>> {
        let Some(device_queue) = device_queue else { return Ok(None) };
        let cards: Vec<_> = cards.chunks_exact(CARD_WORDS).map(Capabilities::read).collect();
        if let Some((speaker, obstacle)) = obstacle(context, device_queue, &cards) {
            if context.job.settings.gpu == GpuPath::Nccl {
                return Err(demanded(&obstacle));
            }
            if speaker == context.rank {
                let message =
                    format_args!("GPU buffers go through host memory, which is slower: {obstacle}");
                device_queue.announce(context, "path", message);
            }
            return Ok(None);
        }
        if context.rank == 0 && context.spans_hosts() {
            let message = "GPU tensors travel between hosts in the clear, over NCCL";
            device_queue.inform(context, "encryption", message);
        }
        let capacity = device_queue.workspace(context)?.fusion.bytes() as u64;
        let id = if context.rank == 0 { device_queue.unique_id(context)? } else { [0; _] };
        let id: [u64; ID_WORDS] = bytemuck::cast(id);
        Ok(Some(id.into_iter().chain([!capacity]).collect()))
    }

    pub fn read(words: &[u64]) -> Terms {
        let id = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words[..ID_WORDS]));
        Terms { id, capacity: !words[ID_WORDS] as usize }
    }
}

/// Why NCCL cannot serve, and the member that can best say so.
fn obstacle(
    context: &Context,
    device_queue: &DeviceQueue,
    cards: &[Capabilities],
) -> Option<(usize, String)> {
    let label = |rank| context.label(context.global(rank));
    if context.job.settings.encryption == Encryption::Required && context.spans_hosts() {
        return Some((
            0,
            "NCCL does not encrypt between hosts; unset HALAY_ENCRYPT=required".into(),
        ));
    }
    if let Some(rank) = cards.iter().position(|card| card.nccl == 0) {
        let why = device_queue.nccl(context).err().map(|error| error.to_string());
        return Some((rank, format!("{}: {}", label(rank), why.unwrap_or_default())));
    }
    if let Some(rank) = cards.iter().position(|card| card.nccl != cards[0].nccl) {
        let [first, other] = [0, rank].map(|rank| Version(cards[rank].nccl as i32));
        let (a, b) = (label(0), label(rank));
        return Some((
            0,
            format!("{a} has NCCL {first}, and {b} has {other}; install one release"),
        ));
    }
    let mut users = HashMap::new();
    let place = |(card, &host): (&Capabilities, &usize)| {
        ((card.host_name == 0).then_some(host), card.host_name, card.bus_address)
    };
    let mut gpus = cards.iter().zip(&context.hosts).map(place).enumerate();
    let (first, second) = gpus.find_map(|(rank, gpu)| Some((users.insert(gpu, rank)?, rank)))?;
    let (a, b) = (label(first), label(second));
    (!cards.iter().all(|card| card.allows_sharing))
        .then(|| (0, format!("{a} and {b} share a GPU, which NCCL refuses; give each its own")))
}

fn demanded(obstacle: &str) -> Error {
    Error::new(ErrorKind::Device, format!("HALAY_GPU=nccl, but {obstacle}, or unset HALAY_GPU"))
}
