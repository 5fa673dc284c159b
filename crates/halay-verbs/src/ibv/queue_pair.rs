//! A reliable connection, with a completion queue and an event channel of its own.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, null_mut};
use std::sync::Arc;

use rustix::fs::{OFlags, fcntl_setfl};

use super::library::{done, made};
use super::sys::*;
use super::{Device, Region};
use crate::choice::{Options, PortSettings, Route};

/// What fits in a work request of 256 bytes on Mellanox devices, beside its headers.
const INLINE_BYTES: u32 = 220;
const POLLED_AT_ONCE: usize = 16;
/// 0.64 ms, and no end of tries. Credits see to it that a receive is always posted.
const NOT_READY_TIMER: u8 = 12;
const NOT_READY_TRIES: u8 = 7;

pub struct QueuePair {
    device: Arc<Device>,
    /// Each of these is null until it is made.
    channel: *mut ibv_comp_channel,
    completions: *mut c_void,
    raw: *mut ibv_qp,
    operations: ibv_context_ops,
    port: PortSettings,
    inline_bytes: u32,
    /// Whether the device has refused an event for landings alone, as Azure's MANA does.
    signals_everything: bool,
    polled: [ibv_wc; POLLED_AT_ONCE],
}

/// An RDMA write, which also delivers `immediate` to the peer's completion queue.
pub struct Write<'a> {
    pub source: Option<Source<'a>>,
    pub remote_address: u64,
    pub remote_key: u32,
    pub immediate: u32,
    /// If given, the write completes under this number, and so do all before it.
    pub signal: Option<u64>,
}

/// Some bytes of a region.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub region: &'a Region,
    pub bytes: &'a [u8],
}

pub enum Completion {
    /// The peer's device has the writes up to the one with this number.
    Written(u64),
    /// A write has landed here, with this immediate value.
    Landed(u32),
    /// The peer's device acknowledged nothing, however often it was tried.
    Unanswered,
    Failed(String),
}

// SAFETY: libibverbs' objects may be used from any thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// One that takes receives, but is not connected yet.
    pub fn new(
        device: &Arc<Device>,
        port: PortSettings,
        (sends, receives): (u32, u32),
        options: &Options,
    ) -> io::Result<Self> {
        let (library, context) = (device.library, device.context.as_ptr());
        let sends = if port.split_above_bytes.is_some() { 2 * sends } else { sends };
        let mut pair = QueuePair {
            device: device.clone(),
            channel: null_mut(),
            completions: null_mut(),
            raw: null_mut(),
            // SAFETY: the context is open, and its table does not change.
            operations: unsafe { (*context).ops },
            port,
            inline_bytes: 0,
            signals_everything: false,
            polled: Default::default(),
        };
        // SAFETY: each call gets live objects, and dropping `pair` destroys those made so far. The
        // completion queue has room for every request, which an error completes all at once.
        unsafe {
            pair.channel = made((library.ibv_create_comp_channel)(context))?.as_ptr();
            let entries = (sends + receives) as c_int;
            pair.completions =
                made((library.ibv_create_cq)(context, entries, null_mut(), pair.channel, 0))?
                    .as_ptr();
        }
        fcntl_setfl(pair.events(), OFlags::NONBLOCK)?;
        // No query tells how much a device takes inline.
        let inline_bytes = if options.inline { INLINE_BYTES } else { 0 };
        pair.create(sends, receives, inline_bytes).or_else(|_| pair.create(sends, receives, 0))?;
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index: port.partition_index,
            port_num: port.number,
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE,
            ..Default::default()
        };
        pair.modify(attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)?;
        Ok(pair)
    }

    pub fn number(&self) -> u32 {
        // SAFETY: `new` made it.
        unsafe { (*self.raw).qp_num }
    }

    /// Connects to the queue pair `peer`. On RoCE it blocks while the kernel finds the neighbour.
    pub fn connect(
        &mut self,
        route: &Route,
        peer: u32,
        (sent, expected): (u32, u32),
        options: &Options,
    ) -> io::Result<()> {
        let mut path = ibv_ah_attr {
            dlid: route.lid,
            sl: options.service_level,
            port_num: self.port.number,
            ..Default::default()
        };
        if let Some((own_index, theirs)) = route.gids {
            let bits = theirs.to_bits();
            path.is_global = 1;
            path.grh = ibv_global_route {
                dgid: [(bits >> 64) as u64, bits as u64].map(u64::to_be),
                flow_label: 0,
                sgid_index: own_index,
                hop_limit: u8::MAX,
                traffic_class: self.port.traffic_class,
            };
        }
        let receiving = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: path,
            path_mtu: IBV_MTU_256 + (route.mtu_bytes.clamp(256, 4096) / 256).ilog2(),
            dest_qp_num: peer,
            rq_psn: expected,
            max_dest_rd_atomic: 1,
            min_rnr_timer: NOT_READY_TIMER,
            ..Default::default()
        };
        let mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.modify(receiving, mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)?;
        let sending = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            sq_psn: sent,
            max_rd_atomic: 1,
            timeout: options.timeout,
            retry_cnt: options.retries,
            rnr_retry: NOT_READY_TRIES,
            ..Default::default()
        };
        let mask = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT;
        self.modify(sending, mask | IBV_QP_RNR_RETRY)
    }

    /// Each write from the peer uses up one receive, which needs no buffer.
    pub fn post_receive(&mut self) -> io::Result<()> {
        let post = self.operations.post_recv.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the request is read during the call alone, and names no memory.
        done(unsafe { post(self.raw, &mut ibv_recv_wr::default(), &mut null_mut()) })
    }

    /// The device reads the source later. If its region is gone by then, the connection fails.
    pub fn post_write(&mut self, write: Write) -> io::Result<()> {
        let post = self.operations.post_send.ok_or(io::ErrorKind::Unsupported)?;
        let mut piece = ibv_sge::default();
        let mut request = ibv_send_wr {
            wr_id: write.signal.unwrap_or(0),
            opcode: IBV_WR_RDMA_WRITE_WITH_IMM,
            send_flags: IBV_SEND_SOLICITED | write.signal.map_or(0, |_| IBV_SEND_SIGNALED),
            imm_data: write.immediate.to_be(),
            remote_addr: write.remote_address,
            rkey: write.remote_key,
            ..Default::default()
        };
        if let Some(Source { region, bytes }) = write.source {
            let start = bytes.as_ptr().expose_provenance();
            if start < region.addresses.start || start + bytes.len() > region.addresses.end {
                return Err(io::ErrorKind::InvalidInput.into());
            }
            let length = bytes.len().try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
            piece = ibv_sge { addr: start as u64, length, lkey: region.local_key };
            request.num_sge = 1;
        }
        request.sg_list = &mut piece;
        let inline =
            if (1..=self.inline_bytes).contains(&piece.length) { IBV_SEND_INLINE } else { 0 };
        let mut last = request;
        // Switches may spread a plain write over several paths, but not one with an immediate.
        if self.port.split_above_bytes.is_some_and(|most| piece.length > most) {
            (request.opcode, request.send_flags, last.num_sge) = (IBV_WR_RDMA_WRITE, 0, 0);
            request.next = &mut last;
        }
        request.send_flags |= inline;
        // SAFETY: the requests are read during the call alone, as are inline bytes.
        done(unsafe { post(self.raw, &mut request, &mut null_mut()) })
    }

    /// Some of the completions that are waiting, oldest first. None means that none are.
    pub fn poll(&mut self) -> io::Result<impl ExactSizeIterator<Item = Completion>> {
        let poll = self.operations.poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the array has room for as many as are asked for.
        let count =
            unsafe { poll(self.completions, POLLED_AT_ONCE as c_int, self.polled.as_mut_ptr()) };
        let polled = usize::try_from(count).ok().and_then(|count| self.polled.get(..count));
        let describe = self.device.library.ibv_wc_status_str;
        // Of a failed one, only the status and the vendor's code are valid.
        let read = move |entry: &ibv_wc| match (entry.status, entry.opcode) {
            (IBV_WC_SUCCESS, IBV_WC_RECV_RDMA_WITH_IMM) => {
                Completion::Landed(u32::from_be(entry.imm_data))
            }
            (IBV_WC_SUCCESS, _) => Completion::Written(entry.wr_id),
            (IBV_WC_RETRY_EXC_ERR, _) => Completion::Unanswered,
            (status, _) => {
                // SAFETY: it returns a static string for any number.
                let text = unsafe { CStr::from_ptr(describe(status)) }.to_string_lossy();
                Completion::Failed(format!(
                    "{text} (status {status}, vendor code {:#x})",
                    entry.vendor_err
                ))
            }
        };
        Ok(polled.ok_or_else(|| io::Error::other("the completion queue failed"))?.iter().map(read))
    }

    /// Makes [`events`](Self::events) readable at the next landing or failure, and if `writes_too`,
    /// when a write completes. Poll afterwards, since an earlier completion does not count.
    pub fn request_event(&mut self, writes_too: bool) -> io::Result<()> {
        let request = self.operations.req_notify_cq.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue is alive.
        let ask =
            |landings_only: bool| done(unsafe { request(self.completions, landings_only.into()) });
        if !writes_too && !self.signals_everything {
            if ask(true).is_ok() {
                return Ok(());
            }
            self.signals_everything = true;
        }
        ask(false)
    }

    /// What a fatal event said, once the device's [were taken](Device::take_events).
    pub fn failure(&self) -> Option<&'static CStr> {
        self.device.failure(self.objects())
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel, and so its descriptor, lives as long as `self`.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }

    pub fn clear_events(&mut self) {
        let library = self.device.library;
        // SAFETY: the channel does not block, and has this one queue. Each event is acknowledged at
        // once, or destroying the queue would wait for that.
        unsafe {
            while (library.ibv_get_cq_event)(self.channel, &mut null_mut(), &mut null_mut()) == 0 {
                (library.ibv_ack_cq_events)(self.completions, 1);
            }
        }
    }

    /// Whether the port still says that it is up.
    pub fn is_port_active(&self) -> bool {
        self.device.port(self.port.number).is_ok_and(|port| port.is_active)
    }

    pub fn is_inherited(&self) -> bool {
        self.device.is_inherited()
    }

    fn create(&mut self, sends: u32, receives: u32, inline_bytes: u32) -> io::Result<()> {
        let mut attributes = ibv_qp_init_attr {
            send_cq: self.completions,
            recv_cq: self.completions,
            cap: ibv_qp_cap {
                max_send_wr: sends,
                max_recv_wr: receives,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: inline_bytes,
            },
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        let create = self.device.library.ibv_create_qp;
        // SAFETY: the domain and the queue are alive.
        self.raw = made(unsafe { create(self.device.domain.as_ptr(), &mut attributes) })?.as_ptr();
        // HiSilicon's driver lowers the size, with no error.
        self.inline_bytes = inline_bytes.min(attributes.cap.max_inline_data);
        Ok(())
    }

    fn objects(&self) -> [usize; 2] {
        [self.raw.addr(), self.completions.addr()]
    }

    fn modify(&mut self, mut attributes: ibv_qp_attr, mask: c_int) -> io::Result<()> {
        let modify = self.device.library.ibv_modify_qp;
        // SAFETY: the queue pair is alive.
        done(unsafe { modify(self.raw, ptr::from_mut(&mut attributes), IBV_QP_STATE | mask) })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let library = self.device.library;
        if self.is_inherited() {
            return;
        }
        // SAFETY: each is destroyed once, and before what it was made from.
        unsafe {
            if !self.raw.is_null() {
                (library.ibv_destroy_qp)(self.raw);
            }
            if !self.completions.is_null() {
                (library.ibv_destroy_cq)(self.completions);
            }
            if !self.channel.is_null() {
                (library.ibv_destroy_comp_channel)(self.channel);
            }
        }
        self.device.forget_failures(self.objects());
    }
}
