"""`halay doctor` on hosts with faults. One pass must name them all, and nothing else."""

import json
import os
import subprocess
from pathlib import Path

from .lab import LAB, NAME, TIMEOUT_S, End
from .sshd import HALAY, SshCluster, node

TWO = f"{node(1)},{node(2)}"


class Doctor(SshCluster):
    def up(self, hosts, *flags, prepare=None):
        """`prepare` has shell commands for the sshd of some hosts."""
        super().up(hosts, *flags)
        for host in range(2, hosts + 1):
            self.serve(host, prepare=(prepare or {}).get(host, ""))

    def examine(self, flags, problems, **settings):
        """`problems` has the host and the check of each one expected."""
        self.read(self.halay(f"doctor --json {flags}", **settings), problems)

    def read(self, end, problems):
        self.findings = [json.loads(line) for line in end.stdout.splitlines()]
        found = [(f["host"], f["check"]) for f in self.findings if f["level"] == "problem"]
        expected = [(node(host) if host else "", check) for host, check in problems]
        self.assertEqual(sorted(found), sorted(expected), end)
        self.assertEqual(end.status, 1 if problems else 0, end)
        for finding in self.findings:
            self.assertEqual(bool(finding["fix"]), finding["level"] != "ok", finding)

    def assert_found(self, level, host, check, what, fix=""):
        key = (level, node(host) if isinstance(host, int) else host, check)
        there = [f for f in self.findings if (f["level"], f["host"], f["check"]) == key]
        matching = [f for f in there if what in f["what"] and fix in (f["fix"] or "")]
        self.assertTrue(matching, there or self.findings)

    def test_decoys_and_useless_names_are_no_problem(self):
        self.up(2, "--decoys")
        (self.home / "hosts").write_text(f"127.0.1.1 {node(1)}\n10.77.0.2 {node(2)}\n")
        self.examine(f"-H {TWO} sh", [], prepare=f"mount --bind {self.home}/hosts /etc/hosts")
        self.assert_found("ok", 1, "name", "resolves to 127.0.1.1")
        self.assert_found("ok", 2, "reach", "1 of 1 other hosts and back, through eno1")
        self.assert_found("ok", "", "allreduce", "2 ranks met")
        self.assert_found("ok", 2, "rates", "eno1 (MTU 1500) sends")
        self.assert_found("warning", 2, "cards", f"ib0 of {node(1)} (no answer), and two hosts")
        end = self.halay(f"doctor -H {TWO},{node(9)}")
        self.assertRegex(end.stdout, rf"PROBLEM  {node(9)}: ssh: .*Could not resolve.*\n +fix: .*$")
        self.assertEqual(end.status, 1)

    def test_faults_of_every_kind_at_once(self):
        super().up(5, "--decoys")
        (self.work / "train").symlink_to("/bin/true")
        (self.work / "data").touch()
        self.serve(2, prepare=self.hide(self.work))
        self.serve(3)
        self.serve(4, "PubkeyAuthentication=no")
        self.shell(3, "ip link set eno1 down; ip link set eno1 name enp5s0; ip link set enp5s0 up")
        flags = f"-H {node(1)}:2,{NAME}[2-5] ./train data"
        problems = [(1, "ports"), (2, "program"), (3, "interfaces"), (4, "ssh"), (5, "ssh")]
        self.examine(flags, problems, HALAY_IFACE="eno1", HALAY_PORTS="40000-40001")
        self.assert_found("problem", 1, "ports", "HALAY_PORTS=40000-40001", "one for each")
        self.assert_found("problem", 2, "program", '"./train" was not found')
        self.assert_found("warning", 2, "program", '"data" is on rank 0')
        self.assert_found("problem", 3, "interfaces", "enp5s0 (10.77.0.3)", "correct or unset")
        self.assert_found("problem", 4, "ssh", "Permission denied", "ssh-copy-id")
        self.assert_found("problem", 5, "ssh", "Connection refused", "--ssh-port")
        self.assert_found("ok", 3, "reach", "2 of 2")

    def test_no_host_answers(self):
        super().up(2)
        self.examine(f"-H {node(2)}", [(2, "ssh")])

    def test_a_filter_that_allows_only_a_dead_interface(self):
        self.up(2, "--decoys")
        self.examine(f"-H {TWO}", [(1, "reach"), (2, "reach")], NCCL_SOCKET_IFNAME="ib")
        self.assert_found("problem", 2, "reach", "NCCL_SOCKET_IFNAME=ib", "HALAY_IFACE=eno1")

    def test_a_switch_with_a_smaller_mtu(self):
        self.up(2)
        for host in (1, 2):
            self.shell(host, "ip link set eno1 mtu 9000 gso_max_segs 1")
        flags = f"-H {TWO} --rsh '{LAB}/netlab rsh'"
        self.examine(flags, [(1, "transfer"), (2, "transfer")])
        self.assert_found("problem", 1, "transfer", node(2), "MTU")

    def test_hosts_that_admit_only_ssh_as_containers_on_private_bridges_do(self):
        self.up(2)
        for host in (1, 2):
            self.drop_input(host, "iif eno1 tcp flags == syn tcp dport != { 22, 40000-40007 }")
        self.examine(f"-H {TWO}", [(1, "reach"), (2, "reach")])
        for fix in ("HALAY_PORTS", "host networking"):
            self.assert_found("problem", 1, "reach", "eno1 10.77.0.2:", fix)
        self.examine(f"-H {TWO}", [], HALAY_PORTS="40000-40007")

    def test_one_direction_is_enough_except_to_the_first_host(self):
        self.up(2)
        self.drop_input(2, "iif eno1 tcp flags == syn tcp dport != 22")
        self.examine(f"-H {TWO}", [])
        self.assert_found("warning", 1, "reach", "the other direction works")
        self.examine(f"-H {node(2)},{node(1)}", [(1, "reach")])
        self.assert_found("problem", 1, "reach", node(2), "list another host first")

    def test_a_firewalled_host_gets_one_verdict(self):
        super().up(4)
        flags = f"-H {NAME}[1-4] --rsh '{LAB}/netlab rsh'"
        self.drop_input(3, "iif eno1 tcp flags == syn")
        self.examine(flags, [])
        (warning,) = (f for f in self.findings if f["level"] == "warning")
        self.assertEqual((warning["host"], warning["check"]), (node(3), "reach"))
        self.assert_found("ok", 3, "cards", "eno1")
        self.on_switch("ip link set port3 nomaster")
        self.examine(flags, [(3, "reach")])
        self.assert_found("problem", 3, "reach", "no other host gets through to it")
        self.assertEqual(sum(f["level"] != "ok" for f in self.findings), 1, self.findings)

    def test_hosts_with_no_address_family_in_common(self):
        super().up(2)
        self.shell(1, "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6")
        self.shell(2, "ip -4 address flush dev eno1; ip address add fd77::2/64 dev eno1 nodad")
        self.examine(f"-H {TWO} --rsh '{LAB}/netlab rsh'", [(1, "reach"), (2, "reach")])
        self.assert_found("problem", 1, "reach", "fd77::2", "IPv4 or IPv6")

    def test_a_login_script_that_changes_a_setting(self):
        self.up(2)
        (self.home / "root/.bashrc").write_text("export HALAY_ALGO=ring\n")
        self.examine(f"-H {TWO}", [(0, "settings")])
        self.assert_found("problem", "", "settings", "HALAY_ALGO is auto on rank 0; ring on rank 1")

    def test_cramped_containers_with_one_name(self):
        cramped = (
            "hostname box; ulimit -n 100; taskset -pc 0 $$ >&2; mount -t tmpfs -o {} x /dev/shm"
        )
        self.up(3, prepare={2: cramped.format("size=64m"), 3: cramped.format("ro")})
        self.examine(f"-H {node(2)}:3,{node(3)}", [])
        self.assert_found("warning", "box (rank 0)", "/dev/shm", "only 64 MiB", "--shm-size")
        self.assert_found("warning", "box (rank 3)", "/dev/shm", "Read-only")
        self.assert_found("warning", "box (rank 0)", "cpu", "ranks: 3", "more cores")
        self.assert_found("warning", "box (rank 3)", "limits", "open files is 100", "ulimit -n")
        self.assert_found("ok", "box (rank 0)", "shared memory", "mapped")

    def test_a_cpu_quota(self):
        root = Path("/sys/fs/cgroup")
        first_version = (root / "cpu").is_dir()
        group = root / ("cpu" if first_version else "") / NAME
        group.mkdir()
        self.addCleanup(group.rmdir)
        (group / ("cpu.cfs_quota_us" if first_version else "cpu.max")).write_text("50000")
        # The lab's hosts have no control groups in their /sys.
        script = f'echo $$ > {group}/cgroup.procs; exec "$0" doctor --json -np 4'
        done = subprocess.run(["sh", "-ec", script, HALAY], capture_output=True, timeout=TIMEOUT_S)
        self.read(End(done.returncode, done.stdout.decode(), done.stderr.decode()), [])
        self.assert_found("warning", os.uname().nodename, "cpu", "CPU quota", "--cpus")

    def test_under_another_launcher(self):
        self.up(2, "--decoys")
        mpirun = ["mpirun.openmpi", "--allow-run-as-root", "-H", TWO, "-mca", "oob_tcp_if_include"]
        mpirun += ["eno1", "-mca", "plm_rsh_agent", f"{LAB}/netlab rsh"]
        self.read(self.finish(self.start(1, [*mpirun, HALAY, "doctor", "--json"])), [])
        self.assert_found("ok", 2, "reach", "through eno1")

    def test_a_rank_that_never_starts(self):
        super().up(2)
        doctor = [HALAY, "doctor", "--json"]
        rank = self.start_rank(0, [1, 2], doctor, HALAY_START_TIMEOUT=1)
        self.read(self.finish(rank), [(0, "allreduce")])
        self.assert_found("problem", "", "allreduce", "rank 1 did not arrive")
