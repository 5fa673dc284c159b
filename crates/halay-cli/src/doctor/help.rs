//! The end of `halay doctor --help`.

pub const EXAMPLE: &str = "Example:\n  halay doctor -H node1:4,node2:4 python train.py";

pub const CHECKS: &str = "\
Checks (a problem gives exit status 1, and a warning does not):
  ssh            Problem: no login by ssh or srun, or no way to run Halay there
  version        Problem: ranks have different releases. Warning: a host needs another build
  program        Problem: it or its interpreter is missing or not executable
                 Warning: it, or a file among its arguments, differs between hosts
  directory      Warning: the working directory is missing
  settings       Problem: a bad value, or ranks that disagree. Warning: an unknown name
  interfaces     Problem: a filter allows no interface
  ports          Problem: HALAY_PORTS is too short for a host's ranks
  reach          Problem: neither of two hosts can dial the other, or one cannot dial the first
                 Warning: only one direction works
  transfer       Problem: 256 KiB do not get from one host to another and back
  cards          Problem: a dead or slow card, or a slow link between two cards
                 Warning: another MTU, a missing card, or two cards that do not reach each other
  rates          What each card sent and received
  shared memory  Warning: a host's ranks cannot share any
  /dev/shm       Warning: read-only or under 256 MiB free, which hurts NCCL and PyTorch, not Halay
  cpu            Warning: more ranks than their affinity or quota has cores
  rdma           Problem: HALAY_TRANSPORT demands RDMA, and a host has none
                 Warning: a port is active, but cannot be used
  rdma reach     Which of a host's ports reach which of another's
  gpu            Problem: HALAY_GPU=nccl, and there is no driver. Warning: more ranks than GPUs
  nccl           Problem: HALAY_GPU=nccl, and no usable NCCL. Warning: GPUs, and no usable NCCL
  limits         Warning: few open files or processes, or little locked memory beside RDMA
  allreduce      Problem: the ranks cannot meet, or a sum is wrong. It is skipped after a problem
                 with settings, interfaces, ports, reach or transfer

With no -np or hosts, doctor is one rank of whatever started it. Such ranks must connect to each \
other to compare results; if they cannot, each reports on its own host.

With --json, each line has level (ok, warning or problem), check, host, what and fix. The host is \
empty for the job as a whole.";
