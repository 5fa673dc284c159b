// A `whole` structure has its true size. Of a `leading` one, which only the library allocates, these
// are the first fields.
structures! {
    leading ibv_device {
        _ops: [usize; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
    }
    leading ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
    }
    whole ibv_async_event {
        // The address of a queue, or the number of a port.
        element: usize,
        event_type: c_uint,
    }
    whole ibv_context_ops {
        _before_poll: [usize; 11],
        poll_cq: Option<unsafe extern "C" fn(*mut c_void, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut c_void, c_int) -> c_int>,
        _before_post: [usize; 12],
        post_send: Option<
            unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
        >,
        post_recv: Option<
            unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
        >,
        _after_post: [usize; 5],
    }
    whole ibv_port_attr {
        state: c_uint,
        max_mtu: c_uint,
        active_mtu: c_uint,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
    }
    leading ibv_mr {
        context: *mut ibv_context,
        pd: *mut c_void,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }
    leading ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
    }
    leading ibv_qp {
        context: *mut ibv_context,
        qp_context: *mut c_void,
        pd: *mut c_void,
        send_cq: *mut c_void,
        recv_cq: *mut c_void,
        srq: *mut c_void,
        handle: u32,
        qp_num: u32,
    }
    whole ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    whole ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut c_void,
        recv_cq: *mut c_void,
        srq: *mut c_void,
        cap: ibv_qp_cap,
        qp_type: c_uint,
        sq_sig_all: c_int,
    }
    whole ibv_global_route {
        // In memory order. The C union has the alignment of these.
        dgid: [u64; 2],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
    whole ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }
    whole ibv_qp_attr {
        qp_state: c_uint,
        cur_qp_state: c_uint,
        path_mtu: c_uint,
        path_mig_state: c_uint,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_uint,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }
    whole ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    whole ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: c_uint,
        send_flags: c_uint,
        imm_data: u32 as imm_data_invalidated_rkey_union.imm_data,
        remote_addr: u64 as wr.rdma.remote_addr,
        rkey: u32 as wr.rdma.rkey,
        _other_opcodes: [u32; 19],
    }
    whole ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }
    whole ibv_wc {
        wr_id: u64,
        status: c_uint,
        opcode: c_uint,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32 as imm_data_invalidated_rkey_union.imm_data,
        qp_num: u32,
        src_qp: u32,
        wc_flags: c_uint,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }
}

constants! {
    IBV_ACCESS_LOCAL_WRITE: c_uint = 0x1 as ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
    IBV_ACCESS_REMOTE_WRITE: c_uint = 0x2 as ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
    IBV_ACCESS_RELAXED_ORDERING: c_uint = 0x10_0000 as ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0;
    IBV_FORK_UNNEEDED: c_uint = 2 as IBV_FORK_UNNEEDED;
    IBV_PORT_ACTIVE: c_uint = 4 as ibv_port_state::IBV_PORT_ACTIVE;
    IBV_MTU_256: c_uint = 1 as ibv_mtu::IBV_MTU_256;
    IBV_MTU_4096: c_uint = 5 as ibv_mtu::IBV_MTU_4096;
    IBV_QPF_GRH_REQUIRED: u8 = 1 as in_the_header("IBV_QPF_GRH_REQUIRED");
    IBV_QPT_RC: c_uint = 2 as ibv_qp_type::IBV_QPT_RC;
    IBV_QPS_INIT: c_uint = 1 as ibv_qp_state::IBV_QPS_INIT;
    IBV_QPS_RTR: c_uint = 2 as ibv_qp_state::IBV_QPS_RTR;
    IBV_QPS_RTS: c_uint = 3 as ibv_qp_state::IBV_QPS_RTS;
    IBV_QP_STATE: c_int = 0x1 as ibv_qp_attr_mask::IBV_QP_STATE.0;
    IBV_QP_ACCESS_FLAGS: c_int = 0x8 as ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS.0;
    IBV_QP_PKEY_INDEX: c_int = 0x10 as ibv_qp_attr_mask::IBV_QP_PKEY_INDEX.0;
    IBV_QP_PORT: c_int = 0x20 as ibv_qp_attr_mask::IBV_QP_PORT.0;
    IBV_QP_AV: c_int = 0x80 as ibv_qp_attr_mask::IBV_QP_AV.0;
    IBV_QP_PATH_MTU: c_int = 0x100 as ibv_qp_attr_mask::IBV_QP_PATH_MTU.0;
    IBV_QP_TIMEOUT: c_int = 0x200 as ibv_qp_attr_mask::IBV_QP_TIMEOUT.0;
    IBV_QP_RETRY_CNT: c_int = 0x400 as ibv_qp_attr_mask::IBV_QP_RETRY_CNT.0;
    IBV_QP_RNR_RETRY: c_int = 0x800 as ibv_qp_attr_mask::IBV_QP_RNR_RETRY.0;
    IBV_QP_RQ_PSN: c_int = 0x1000 as ibv_qp_attr_mask::IBV_QP_RQ_PSN.0;
    IBV_QP_MAX_QP_RD_ATOMIC: c_int = 0x2000 as ibv_qp_attr_mask::IBV_QP_MAX_QP_RD_ATOMIC.0;
    IBV_QP_MIN_RNR_TIMER: c_int = 0x8000 as ibv_qp_attr_mask::IBV_QP_MIN_RNR_TIMER.0;
    IBV_QP_SQ_PSN: c_int = 0x1_0000 as ibv_qp_attr_mask::IBV_QP_SQ_PSN.0;
    IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 0x2_0000 as ibv_qp_attr_mask::IBV_QP_MAX_DEST_RD_ATOMIC.0;
    IBV_QP_DEST_QPN: c_int = 0x10_0000 as ibv_qp_attr_mask::IBV_QP_DEST_QPN.0;
    IBV_WR_RDMA_WRITE: c_uint = 0 as ibv_wr_opcode::IBV_WR_RDMA_WRITE;
    IBV_WR_RDMA_WRITE_WITH_IMM: c_uint = 1 as ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM;
    IBV_SEND_SIGNALED: c_uint = 0x2 as ibv_send_flags::IBV_SEND_SIGNALED.0;
    IBV_SEND_SOLICITED: c_uint = 0x4 as ibv_send_flags::IBV_SEND_SOLICITED.0;
    IBV_SEND_INLINE: c_uint = 0x8 as ibv_send_flags::IBV_SEND_INLINE.0;
    IBV_EVENT_CQ_ERR: c_uint = 0 as ibv_event_type::IBV_EVENT_CQ_ERR as c_uint;
    IBV_EVENT_QP_FATAL: c_uint = 1 as ibv_event_type::IBV_EVENT_QP_FATAL as c_uint;
    IBV_EVENT_QP_REQ_ERR: c_uint = 2 as ibv_event_type::IBV_EVENT_QP_REQ_ERR as c_uint;
    IBV_EVENT_QP_ACCESS_ERR: c_uint = 3 as ibv_event_type::IBV_EVENT_QP_ACCESS_ERR as c_uint;
    IBV_EVENT_DEVICE_FATAL: c_uint = 8 as ibv_event_type::IBV_EVENT_DEVICE_FATAL as c_uint;
    IBV_WC_SUCCESS: c_uint = 0 as ibv_wc_status::IBV_WC_SUCCESS;
    IBV_WC_RETRY_EXC_ERR: c_uint = 12 as ibv_wc_status::IBV_WC_RETRY_EXC_ERR;
    IBV_WC_RECV_RDMA_WITH_IMM: c_uint = 129 as ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM;
}
