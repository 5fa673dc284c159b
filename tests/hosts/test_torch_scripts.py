"""Scripts that were written for torchrun, under `halay run` on several hosts."""

import os

from .sshd import SshCluster, node

PYTHON = f"{os.environ['PEERS']}/pytorch/bin/python"
GLOO = """import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(os.environ["MASTER_ADDR"], total.item())
dist.destroy_process_group()"""
SHOW = ["sh", "-c", "echo $MASTER_ADDR $MASTER_PORT"]


class MasterAddress(SshCluster):
    def setUp(self):
        self.up(3, "--decoys")
        self.serve(2)
        self.serve(3)

    def test_gloo_forms_one_job_on_a_first_host_that_only_ssh_can_name(self):
        (self.ssh / "config").write_text("Host left\nHostName 10.77.0.2\n")
        end = self.halay(f"run -H left,{node(1)},{node(3)}", PYTHON, "-c", GLOO)
        self.assertEqual(self.lines(end), [f"[{rank}] 10.77.0.2 6" for rank in range(3)])

    def test_it_obeys_the_filters_and_the_range_of_ports(self):
        self.drop_input(1, "iif eno1 tcp flags == syn tcp dport != 40000-40005")
        job = f"run -H {node(1)},{node(2)}"
        end = self.halay(job, *SHOW, HALAY_PORTS="40000-40005")
        self.assertEqual(self.lines(end), [f"[{rank}] 10.77.0.1 40005" for rank in range(2)])
        self.assertEqual(end.stderr, "")
        end = self.halay(job, *SHOW, NCCL_SOCKET_IFNAME="ib")
        self.assertEqual([line.split()[1] for line in self.lines(end)], ["10.78.0.1"] * 2)
        self.assertIn(f"warning: {node(2)} cannot dial {node(1)} at port", end.stderr)
