//! An open device, and memory that is registered with it.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, mem, process, slice};

use parking_lot::Mutex;
use rustix::fs::{OFlags, fcntl_setfl};

use super::Pages;
use super::library::{Library, done, fork_copies_pinned_pages, made};
use super::sys::*;

const CONTAINER_FIX: &str =
    "in a container, give docker --device=/dev/infiniband --cap-add=IPC_LOCK";

/// A context and its protection domain.
pub struct Device {
    pub(super) library: &'static Library,
    pub(super) context: NonNull<ibv_context>,
    pub(super) domain: NonNull<c_void>,
    /// Its fatal events: the address of the queue, unless the whole device failed, and what happened.
    pub(super) failures: Mutex<Vec<(Option<usize>, &'static CStr)>>,
    opener: u32,
}

/// What a port says about itself that sysfs does not.
#[derive(Clone, Copy)]
pub struct PortLimits {
    pub is_active: bool,
    pub mtu_bytes: u32,
    pub message_bytes: u32,
    /// A virtual function has no LID of its own, so packets to and from it need a GID.
    pub needs_gid: bool,
}

/// What others may do with registered memory.
#[derive(Clone, Copy)]
pub enum Access {
    /// The device may read what it holds now. It may be mapped read-only.
    Read,
    /// The device may read it, whatever is written to it later.
    Send,
    /// A peer may write it. With `relaxed`, the bytes of one write may land in any order.
    Receive { relaxed: bool },
}

/// A registration.
pub struct Region {
    raw: NonNull<ibv_mr>,
    pub(super) device: Arc<Device>,
    pub(super) addresses: Range<usize>,
    /// If they are Halay's own, it holds them.
    pages: Option<Arc<Pages>>,
    pub(super) local_key: u32,
    pub remote_key: u32,
}

// SAFETY: libibverbs' objects may be used from any thread, and from several at once.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}
// SAFETY: as above.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Device {
    /// The error gives the cause and the fix.
    pub fn open(name: &str) -> Result<Arc<Self>, String> {
        let library = Library::load().map_err(|why| {
            format!("libibverbs cannot be loaded ({why}); install rdma-core, or libibverbs1 and ibverbs-providers")
        })?;
        let context = open_context(library, name)?;
        // SAFETY: the context is open.
        let domain =
            made(unsafe { (library.ibv_alloc_pd)(context.as_ptr()) }).map_err(|error| {
                // SAFETY: nothing was made from the context.
                unsafe { (library.ibv_close_device)(context.as_ptr()) };
                format!("{name} gives no protection domain: {error}; {CONTAINER_FIX}")
            })?;
        let failures = Mutex::default();
        let device = Device { library, context, domain, failures, opener: process::id() };
        fcntl_setfl(device.events(), OFlags::NONBLOCK)
            .map_err(|error| format!("{name} has no queue of events: {error}; {CONTAINER_FIX}"))?;
        Ok(Arc::new(device))
    }

    pub fn port(&self, number: u8) -> io::Result<PortLimits> {
        // Later releases add fields, which this entry point is not meant to write; there is room.
        let mut attributes = [ibv_port_attr::default(); 2];
        // SAFETY: the context is open, and the structure is zeroed as this entry point wants.
        done(unsafe {
            (self.library.ibv_query_port)(self.context.as_ptr(), number, attributes.as_mut_ptr())
        })?;
        let [port, _] = attributes;
        Ok(PortLimits {
            is_active: port.state == IBV_PORT_ACTIVE,
            mtu_bytes: 256 << (port.active_mtu.clamp(IBV_MTU_256, IBV_MTU_4096) - IBV_MTU_256),
            message_bytes: port.max_msg_sz,
            needs_gid: port.flags & IBV_QPF_GRH_REQUIRED != 0,
        })
    }

    /// Pins `pages`, which counts against `ulimit -l`.
    pub fn register(self: &Arc<Self>, pages: &Arc<Pages>, access: Access) -> io::Result<Region> {
        if !fork_copies_pinned_pages() {
            pages.hide_from_children()?;
        }
        let start = pages.start().expose_provenance();
        let mut region = self.register_addresses(start..start + pages.bytes(), access)?;
        region.pages = Some(pages.clone());
        Ok(region)
    }

    /// Pins the pages that are at `addresses` now. If others come to be there, the device goes on
    /// using these.
    pub fn register_addresses(
        self: &Arc<Self>,
        addresses: Range<usize>,
        access: Access,
    ) -> io::Result<Region> {
        let start = ptr::with_exposed_provenance_mut::<u8>(addresses.start);
        let (domain, bytes) = (self.domain.as_ptr(), addresses.len());
        let (flags, relaxed) = match access {
            Access::Read => (0, false),
            // Without local write, a page that was never touched could be pinned as the zero page.
            Access::Send => (IBV_ACCESS_LOCAL_WRITE, false),
            Access::Receive { relaxed } => {
                (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE, relaxed)
            }
        };
        // SAFETY: the kernel checks the addresses, and nobody has the key yet. Only the newer entry
        // point takes optional flags, and it drops those that the kernel does not know.
        let raw = made(unsafe {
            match self.library.ibv_reg_mr_iova2.filter(|_| relaxed) {
                Some(register) => {
                    let flags = flags | IBV_ACCESS_RELAXED_ORDERING;
                    register(domain, start.cast(), bytes, start.addr() as u64, flags)
                }
                None => (self.library.ibv_reg_mr)(domain, start.cast(), bytes, flags),
            }
        })?;
        // SAFETY: the library has just filled it in.
        let ibv_mr { lkey, rkey, .. } = unsafe { raw.read() };
        Ok(Region {
            raw,
            device: self.clone(),
            addresses,
            pages: None,
            local_key: lkey,
            remote_key: rkey,
        })
    }

    /// Whether this is a forked child, in which destroying an object would destroy the parent's.
    pub fn is_inherited(&self) -> bool {
        self.opener != process::id()
    }
}

impl Region {
    /// Where a peer finds the first byte.
    pub fn address(&self) -> u64 {
        self.addresses.start as u64
    }
}

fn open_context(library: &Library, name: &str) -> Result<NonNull<ibv_context>, String> {
    let mut count = 0;
    // SAFETY: it writes the count.
    let list = made(unsafe { (library.ibv_get_device_list)(&mut count) })
        .map_err(|error| format!("libibverbs lists no devices: {error}; {}", unlisted_fix()))?;
    // SAFETY: the list has `count` devices, each with a terminated name. One that is open outlives
    // the list.
    let opened = unsafe {
        let devices = slice::from_raw_parts(list.as_ptr(), usize::try_from(count).unwrap_or(0));
        let is_named = |device: &&*mut ibv_device| {
            CStr::from_ptr((***device).name.as_ptr()).to_bytes() == name.as_bytes()
        };
        let opened =
            devices.iter().find(is_named).map(|&device| made((library.ibv_open_device)(device)));
        (library.ibv_free_device_list)(list.as_ptr());
        opened
    };
    opened
        .ok_or_else(|| format!("libibverbs does not list {name}; {}", unlisted_fix()))?
        .map_err(|error| format!("{name} will not open: {error}; check the permissions in /dev/infiniband; {CONTAINER_FIX}"))
}

fn unlisted_fix() -> String {
    match std::fs::read_dir("/dev/infiniband").is_ok_and(|mut nodes| nodes.next().is_some()) {
        true => format!("install its driver (ibverbs-providers); {CONTAINER_FIX}"),
        false => format!("/dev/infiniband is missing: load ib_uverbs; {CONTAINER_FIX}"),
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: all that was made from these held a reference to `self`, and is gone.
            unsafe {
                (self.library.ibv_dealloc_pd)(self.domain.as_ptr());
                (self.library.ibv_close_device)(self.context.as_ptr());
            }
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: it is registered, and this is its only owner.
        let deregister = || unsafe { (self.device.library.ibv_dereg_mr)(self.raw.as_ptr()) };
        if self.device.is_inherited() || deregister() != 0 {
            // The address must not come to mean other memory. A child may not even have the pages.
            mem::forget(self.pages.take());
        }
    }
}
