"""What containers take away: shared memory, privileges, addresses, unique names and cores."""

import os
import resource
import shutil
import subprocess
from pathlib import Path

from .lab import BENCH, NAME, Cluster, after, bench

HERE = Path(__file__).parent


class Confinement(Cluster):
    def test_a_small_full_or_read_only_dev_shm(self):
        self.up(1)
        shm = f"/run/netlab/{NAME}/shm1"
        for script in (
            f"mount -o remount,size=64m {shm}",
            f"fallocate -l 64M {shm}/full",
            f"rm {shm}/full; mount -o remount,ro {shm}",
        ):
            subprocess.run(script, shell=True, check=True)
            job = self.start(1, [*bench("8,128M"), "-np", "8"])
            self.assert_reduced([self.finish(job)], 8, "over shm\n")

    def test_a_killed_job_leaves_no_file(self):
        self.up(1)
        hosts, endless = [1] * 8, bench(",".join(["4M"] * 1000))
        command = after(f"cd {self.home}", endless)
        ranks = [self.start_rank(rank, hosts, command, TMPDIR=self.home) for rank in range(8)]
        self.assertIn('"transport":"shm"', ranks[0].stdout.readline())
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.wait()
        self.assertEqual(self.shell(1, f"find /dev/shm {self.home} -mindepth 1"), "")

    def test_an_unprivileged_user_who_can_write_nowhere(self):
        self.up(2)
        self.home.chmod(0o777)
        program = shutil.copy(BENCH[0], self.home)
        # A remount with `bind` changes only this process's own view of a file system.
        places = f"/ /dev/shm $(stat -c %m /tmp /run {self.home})"
        seal = f'for place in {places}; do mount -o remount,bind,ro "$place"; done'
        nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups --bounding-set -all"
        jail = after(seal, [*nobody.split(), "--no-new-privs"])
        attempt = self.finish(self.start(1, [*jail, "touch", self.home / "file"]))
        self.assert_failed([attempt], "Read-only")
        command = [*jail, program, *BENCH[1:]]
        self.assert_reduced(self.by_hand([1, 1, 2], command), 3, "over shm+tcp")
        self.assert_reduced([self.finish(self.start(1, [*command, "-np", "2"]))], 2, "over shm")

    def test_host_names_and_process_numbers_that_repeat(self):
        self.up(2)
        box = ["unshare", "--uts", "--pid", "--kill-child"]
        command = [*box, *after("hostname box; test $$ = 1", BENCH)]
        ends = self.by_hand([1, 2, 1, 2], command)
        self.assert_reduced(ends, 4, "4 ranks on 2 hosts (box, box), over shm+tcp")

    def test_shared_memory_is_used_only_after_a_test_of_it(self):
        self.up(1)
        strict = self.home / "strict"
        subprocess.run(["gcc", HERE / "without_memfd.c", "-o", strict], check=True)
        ends = self.by_hand([1, 1], [strict, *BENCH])
        self.assert_reduced(ends, 2, f"2 ranks on {NAME}1, over tcp")
        self.assertEqual(ends[1].stderr.count("cannot share memory with rank 0"), 1)


class Bridges(Cluster):
    """Hosts 3 and 4 stand for containers, on the private bridges of hosts 1 and 2."""

    def setUp(self):
        self.up(4)
        for host in (1, 2):
            self.shell(host + 2, "ip link delete eno1")
            self.shell(
                host,
                f"""ip link add docker0 up type veth peer name eth0 netns {NAME}{host + 2}
                ip address add 172.17.0.1/16 dev docker0
                echo 1 > /proc/sys/net/ipv4/ip_forward""",
            )
            self.translate(host, "postrouting", "oif eno1 masquerade")
            self.bring_up(host + 2, "eth0")
            self.shell(host + 2, "ip address add 172.17.0.2/16 dev eth0")
            self.shell(host + 2, "ip route add default via 172.17.0.1")

    def translate(self, host, hook, rule):
        chain = f"chain {hook} {{ type nat hook {hook} priority 0; {rule}; }}"
        self.shell(host, f"echo 'table ip gate {{ {chain}; }}' | nft -f -")

    def publish(self, host, port):
        self.translate(host, "prerouting", f"iif eno1 tcp dport {port} dnat to 172.17.0.2")

    def run_job(self, second=None, **settings):
        settings["HALAY_COORDINATOR"] = f"{NAME}1:40000"
        own = [settings, settings | (second or {})]
        ranks = [self.start_rank(rank, [3, 4], **own[rank]) for rank in (0, 1)]
        return [self.finish(rank) for rank in ranks]

    def test_with_no_port_published(self):
        # To rank 1 this is no different from a rank 0 that has yet to start.
        _, guest = self.run_job(HALAY_START_TIMEOUT=2)
        self.assert_failed([guest], "cannot reach rank 0", "host networking", "publish")

    def test_with_only_the_coordinator_published(self):
        self.publish(1, 40000)
        self.assert_failed(self.run_job(), "cannot reach rank 0", "host networking", "publish")

    def test_with_one_rank_published(self):
        self.publish(1, 40000)
        self.publish(2, 40001)
        ends = self.run_job({"HALAY_PORTS": 40001, "HALAY_ADVERTISE": f"{NAME}2"})
        self.assert_reduced(ends, 2, "over tcp through eth0")


class FewCores(Cluster):
    CALLS = 2000
    # A rank that spun while another needed its core would use up a millisecond or more a call.
    MOST_CPU_S = CALLS * 500e-6

    def setUp(self):
        self.up(1)
        self.one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]

    def half_a_core(self):
        """What to put before a command, to run it in a new control group with that quota."""
        if Path("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").exists():
            groups = Path("/proc/self/cgroup").read_text().splitlines()
            own = next(line for line in groups if "cpu" in line.split(":")[1].split(","))
            parent = Path("/sys/fs/cgroup/cpu" + own.split(":")[2])
            group = (parent if parent.is_dir() else Path("/sys/fs/cgroup/cpu")) / NAME
            setting, quota = "cpu.cfs_quota_us", "50000"
        else:
            Path("/sys/fs/cgroup/cgroup.subtree_control").write_text("+cpu")
            group, setting, quota = Path("/sys/fs/cgroup") / NAME, "cpu.max", "50000 100000"
        group.mkdir()
        self.addCleanup(group.rmdir)
        (group / setting).write_text(quota)
        return after(f"echo $$ > {group}/cgroup.procs", [])

    def start_within(self, limit, command):
        # Not through `netlab exec`, which mounts a /sys with no control groups in it.
        network = ["nsenter", f"--net=/run/netns/{NAME}1"]
        return self.spawn([*limit, *network, *command])

    def test_waiting_ranks_leave_the_core_to_those_with_work(self):
        for limit, ranks in ((self.one_core, 8), (self.half_a_core(), 4)):
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            job = self.start_within(limit, [*bench("8,8", self.CALLS // 2), "-np", str(ranks)])
            self.assert_reduced([self.finish(job)], ranks, "over shm")
            now = resource.getrusage(resource.RUSAGE_CHILDREN)
            cpu_s = now.ru_utime + now.ru_stime - before.ru_utime - before.ru_stime
            self.assertLess(cpu_s / ranks, self.MOST_CPU_S)

    def test_threads_respect_affinity_and_quota(self):
        def starts_workers(limit):
            # A lone rank shares out its copy from one buffer to the other.
            copying = [word for word in bench(",".join(["4M"] * 1000)) if word != "--in-place-only"]
            rank = self.start_within(limit, copying)
            self.assertIn('"wrong":0', rank.stdout.readline())
            threads = len(list(Path(f"/proc/{rank.pid}/task").iterdir()))
            rank.kill()
            rank.wait()
            return threads > 1

        self.assertEqual(starts_workers([]), len(os.sched_getaffinity(0)) > 1)
        self.assertFalse(starts_workers(self.one_core))
        self.assertFalse(starts_workers(self.half_a_core()))
