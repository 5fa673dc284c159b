"""`halay run` and `halay bench` over real ssh."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

from .lab import BENCH, BYTES, NAME
from .sshd import HALAY, SshCluster, node, wait_for

TWO = f"{node(1)},{node(2)}"
WHO = ["sh", "-c", "echo $(id -un)@$(hostname)"]
GRACE_S = 5
# A rank, its child, and an orphan in a session of its own. All but the child ignore SIGTERM.
FAMILY = """sh -c 'echo $$; exec sleep 600' &
    trap '' INT TERM
    (setsid sh -c 'echo $$; exec sleep 600' &)
    echo $$; exec sleep 600"""
# It refuses the options that came with OpenSSH 7.6, as 7.4 does.
OLD_SSH = """#!/bin/sh
case "$*" in
*RemoteCommand*) echo "command-line: line 0: Bad configuration option: remotecommand" >&2 ;;
*accept-new*) echo 'command-line line 0: unsupported option "accept-new".' >&2 ;;
*) exec /usr/bin/ssh "$@" ;;
esac
exit 255
"""


class Logins(SshCluster):
    def test_each_host_has_its_own_port_user_and_key(self):
        self.up(4)
        self.make_key("other")
        self.serve(2, port=2201)
        self.serve(3, port=2202, key="other")
        self.serve(4, "PubkeyAuthentication=no", "PasswordAuthentication=yes")
        hosts = f"ann@{node(2)}:1\n{node(3)} user=bo port=2202 key={self.home}/other\n"
        (self.work / "hosts").write_text(hosts)
        end = self.halay("run --hostfile hosts -p 2201", *WHO)
        self.assertEqual(self.lines(end), [f"[0] ann@{node(2)}", f"[1] bo@{node(3)}"])

        (self.work / "hosts").write_text(f"{hosts}{node(4)} port=22\n")
        start = time.monotonic()
        end = self.halay("run --hostfile hosts -p 2201", *WHO)
        self.assertLess(time.monotonic() - start, 10)
        self.assert_failed([end], f"halay: {node(4)}: ", "Permission denied (", "ssh-copy-id")
        self.assertEqual((end.stdout, end.stderr.count("\n")), ("", 1))

    def test_a_jump_host_cannot_prompt_either(self):
        self.up(3)
        self.serve(2, "PubkeyAuthentication=no", "PasswordAuthentication=yes")
        end = self.halay(f"run -H {node(3)} --rsh 'ssh -J {node(2)}' true")
        self.assert_failed([end], f"halay: {node(3)}: the login failed")

    def test_logins_that_a_busy_jump_host_drops_are_tried_again(self):
        self.up(3)
        gateway = self.serve(2, "MaxStartups=2")
        self.serve(3)
        jump = f"Host gpu*\nHostName {node(3)}\nProxyJump {node(2)}\n"
        (self.ssh / "config").write_text(f"{jump}Host *\nStrictHostKeyChecking accept-new\n")
        end = self.halay("run -H gpu[0-7] hostname")
        self.assertEqual(self.lines(end), [f"[{rank}] {node(3)}" for rank in range(8)])
        self.assertIn("MaxStartups", gateway.read_text())

    def test_what_a_jump_host_refuses_for_good_is_tried_once(self):
        self.up(3)
        gateway = self.serve(2, "LogLevel=VERBOSE")
        (self.ssh / "config").write_text("StrictHostKeyChecking accept-new\n")
        cases = [
            (f"stranger@{node(2)}", node(3), "Permission denied ("),
            (node(2), node(3), "Connection refused"),
            (node(2), "no..such", "the jump host knows this name"),
        ]
        for logins, (jump, host, text) in enumerate(cases, 1):
            self.assert_failed([self.halay(f"run -H {host} --rsh 'ssh -J {jump}' true")], text)
            self.assertEqual(gateway.read_text().count("Connection from"), logins)

    def test_login_shells_that_are_not_bash_and_that_print_things(self):
        self.up(2)
        self.serve(2)
        chatter = "printf 'Welcome\\nno line end'; sh -c 'echo quota exceeded >&2'\n"
        for path in ("root/.bashrc", "bo/.cshrc", "cy/.config/fish/config.fish", "di/.zshenv"):
            (self.home / path).parent.mkdir(parents=True, exist_ok=True)
            (self.home / path).write_text(chatter)
        users = ["root", "ann", "bo", "cy", "di"]
        end = self.halay("run -H " + ",".join(f"{user}@{node(2)}" for user in users), *WHO)
        expected = [f"[{rank}] {user}@{node(2)}" for rank, user in enumerate(users)]
        self.assertEqual((self.lines(end), end.stderr), (expected, ""))

    def test_a_new_host_key_is_accepted_unless_the_user_is_strict_and_a_changed_one_never(self):
        self.up(2)
        self.serve(2)
        known_hosts, old_ssh = self.ssh / "known_hosts", self.work / "ssh"
        old_ssh.write_text(OLD_SSH)
        old_ssh.chmod(0o755)
        for ssh in ("ssh", old_ssh):
            job = f"run -H {node(2)} --rsh {ssh} true"
            (self.ssh / "config").write_text("StrictHostKeyChecking yes\n")
            self.assert_failed([self.halay(job)], "Host key verification failed", "known_hosts")
            (self.ssh / "config").unlink()
            for _new_and_then_known in range(2):
                self.assertEqual((self.lines(self.halay(job)), known_hosts.exists()), ([], True))
            known_hosts.write_text(f"{node(2)} {(self.home / 'key.pub').read_text()}")
            self.assert_failed([self.halay(job)], "Host key verification failed", "ssh-keygen -R")
            known_hosts.unlink()

    def test_hosts_as_people_write_them(self):
        self.up(4)
        for host in (2, 3, 4):
            self.serve(host)
        lines = [
            "\ufeff# rack one",
            node(1),
            f"{node(2)}:2,",
            "",
            f"{node(1)}\tslots=2  # again",
            "n[03-04]",
        ]
        (self.ssh / "config").write_text(
            "".join(f"Host n0{i}\nHostName {node(i)}\n" for i in (3, 4))
        )
        (self.work / "hosts").write_bytes("\r\n".join(lines).encode())
        expected = [f"[{rank}] {node(host)}" for rank, host in enumerate([1, 1, 1, 2, 2, 3, 4])]
        self.assertEqual(self.lines(self.halay("run -hostfile hosts hostname")), expected)
        (self.work / "hosts").write_text(f"{node(1)}\n{node(2)} slots=two\n")
        end = self.halay("run -hostfile hosts hostname")
        self.assertEqual((end.status, end.stdout), (2, ""))
        self.assertIn('hosts: line 2: "slots=two"', end.stderr)


class Ranks(SshCluster):
    def setUp(self):
        self.up(2)

    def test_arguments_and_variables_arrive_as_they_are(self):
        self.serve(2)
        words = ["", "a  b", "it's", '{"k": ["v"]}', "$HOME `id` *", "two\nlines", "\udcff", "-np"]
        show = "import json, os, sys; print(json.dumps([os.environ['ODD'], *sys.argv[1:]]))"
        flags = f"run -H {node(1)},bo@{node(2)} /usr/bin/python3 -c"
        end = self.halay(flags, show, *words, ODD="".join(words))
        received = [json.loads(line[4:]) for line in self.lines(end)]
        self.assertEqual(received, [["".join(words), *words]] * 2)

    def test_values_and_the_pass_stay_off_command_lines(self):
        self.serve(2)
        script = "echo $PLAIN $GIVEN ${HALAY_COURIER#*:}; exec sleep 600"
        job = self.launch(f"run -H {TWO} -x GIVEN=barley sh -c", script, PLAIN="sesame")
        plain, given, secret = self.read_lines(job, 2)[1].encode().split()[1:]
        self.assertEqual((plain, given, len(secret)), (b"sesame", b"barley", 32))
        here, there = self.command_lines(1), self.command_lines(2)
        self.assertTrue(b"BatchMode" in here and b"agent" in there, (here, there))
        self.assertEqual([(here + there).count(text) for text in (plain, secret)], [0, 0])
        # The launcher's own has it, and so has its fork, the keeper.
        self.assertEqual((here.count(given), there.count(given)), (2, 0))

    def test_a_program_that_one_host_lacks(self):
        (self.work / "train").symlink_to("/bin/sleep")
        self.serve(2, prepare=self.hide(self.work))
        end = self.halay(f"run -H {TWO} ./train 600")
        self.assertEqual(end.status, 127)
        self.assertIn(f'cannot start "./train" as rank 1 ({node(2)}): No such file', end.stderr)

    def test_a_working_directory_that_one_host_lacks(self):
        (self.work / "deep").mkdir()
        self.serve(2, prepare=self.hide(self.work))
        end = self.halay(f"run -H {TWO} pwd", prepare="cd deep")
        self.assertEqual(self.lines(end), [f"[0] {self.work}/deep", f"[1] {self.home}/root"])
        self.assertIn(f"warning: {node(2)} cannot enter the working directory", end.stderr)

    def test_a_virtual_environment_and_relative_paths(self):
        self.serve(2)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.work / "v"], check=True)
        (self.work / "data").write_text("found")
        (self.work / "train.py").write_text("import sys; print(sys.prefix, open('data').read())")
        end = self.halay(f"run -H {TWO} python train.py", prepare=". v/bin/activate")
        self.assertEqual(self.lines(end), [f"[{rank}] {self.work}/v found" for rank in (0, 1)])

    def test_a_rank_0_elsewhere_reads_the_terminal(self):
        self.serve(2)
        job = self.launch(f"run -H {node(2)},{node(1)} head -n 1")
        os.write(self.terminal, b"typed\n")
        self.assertEqual(self.lines(self.finish(job)), ["[0] typed"])

    def test_the_innermost_launcher_wins(self):
        self.serve(2)
        outer = {"OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_SIZE": 9, "HALAY_SIZE": 7}
        outer |= {"HALAY_COORDINATOR": "@outer", "SLURM_PROCID": 0, "SLURM_NTASKS": 4}
        end = self.halay(f"run -H {TWO} --untagged", *BENCH, **outer)
        self.assert_reduced([end], 2, "2 ranks on 2 hosts")
        mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-np", "3"]
        end = self.halay(f"run -H {node(2)} --untagged", *mpirun, *BENCH)
        self.assert_reduced([end], 3, f"3 ranks on {node(2)}")
        end = self.halay(f"run -H {TWO} env -u HALAY_RANK", *BENCH)
        self.assert_failed([end], "HALAY_RANK is not set")


class Endings(SshCluster):
    def setUp(self):
        self.up(2)
        self.serve(2)

    def start_families(self, **settings):
        job = self.launch(f"run -H {TWO} sh -c", FAMILY, **settings)
        return job, self.announced(job, 6)

    def ended(self, processes):
        return len(select.select(processes, [], [], 0)[0])

    def test_ctrl_c_leaves_nothing_after_the_grace(self):
        job, processes = self.start_families()
        start = time.monotonic()
        os.write(self.terminal, b"\x03")
        self.assertEqual((self.finish(job).status, self.ended(processes)), (130, 6))
        self.assertGreater(time.monotonic() - start, GRACE_S)

    def test_a_second_ctrl_c_skips_the_grace(self):
        job, processes = self.start_families()
        start = time.monotonic()
        os.write(self.terminal, b"\x03")
        self.wait_until(lambda: self.ended(processes) == 2)
        os.write(self.terminal, b"\x03")
        self.assertEqual((self.finish(job).status, self.ended(processes)), (130, 6))
        self.assertLess(time.monotonic() - start, GRACE_S)

    def test_a_launcher_that_is_killed_leaves_nothing(self):
        job, processes = self.start_families()
        job.kill()
        for process in processes:
            wait_for(process)
        self.wait_until(lambda: b"agent" not in self.command_lines(2))

    def test_a_launcher_that_loses_its_link_leaves_nothing(self):
        job, processes = self.start_families(HALAY_PEER_TIMEOUT=1)
        self.shell(1, "ip link set eno1 down")
        self.assert_failed([self.finish(job)], f"halay: {node(2)}: it has been silent for 3s")
        self.assertEqual(self.ended(processes), 6)
        self.assertNotIn(b"agent", self.command_lines(2))

    def test_an_outage_within_the_timeout_is_not_a_lost_link(self):
        """TCP tries again after 3.2 s and 6.4 s, so ssh is silent for longer than the timeout."""
        drop = "chain input { type filter hook input priority 0; iifname != lo drop; }"
        outage = f"nft 'table inet outage {{ {drop}; }}'; sleep 4.2; nft flush ruleset"
        rank = f'[ "$HALAY_RANK" = 1 ] || {{ {outage}; }}; exec "$@"'
        end = self.halay(f"run -H {TWO} sh -c", rank, "sh", *BENCH, HALAY_PEER_TIMEOUT=5)
        self.assertEqual(end.status, 0, end)

    def test_a_quiet_job_is_not_a_lost_link(self):
        self.assertEqual(self.halay(f"run -H {TWO} sleep 4", HALAY_PEER_TIMEOUT=1).status, 0)

    def test_the_last_lines_give_the_rank_that_failed_its_host_and_its_stderr(self):
        for ending, status in (("exit 7", 7), ("kill -KILL $$", 137), ("kill -SEGV $$", 139)):
            script = f"""ulimit -c 0; [ $HALAY_RANK = 2 ] && {{ echo why >&2; {ending}; }}
                trap 'echo knock-on >&2; exit 1' TERM; sleep 600 & wait"""
            start = time.monotonic()
            end = self.halay(f"run -H {node(1)}:2,{node(2)}:2 sh -c", script)
            self.assertLess(time.monotonic() - start, GRACE_S)
            self.assertEqual((end.status, end.stderr.count("knock-on")), (status, 3), end)
            said, verdict = end.stderr.splitlines()[-2:]
            self.assertEqual(said, f"halay: rank 2 ({node(2)}) said: why")
            self.assertIn(f"halay: rank 2 ({node(2)}) failed first", verdict)

    def test_news_that_comes_late_is_put_in_its_place(self):
        job = self.launch(f"run -H {TWO} sh -c", "echo $$; exec sleep 600")
        near, far = self.announced(job, 2)
        self.drop_input(1, "tcp sport 22")
        for host, rank in ((2, far), (1, near)):
            signal.pidfd_send_signal(rank, signal.SIGUSR1)
            # An agent collects a keeper after it has reported the rank's end.
            self.wait_until(lambda host=host: "rank-keeper" not in self.child_processes(host))
        self.shell(1, "nft flush ruleset")
        self.assert_failed([self.finish(job)], f"rank 1 ({node(2)}) failed first")

    def child_processes(self, host):
        return self.shell(host, f"ps -o comm= --ppid $(ip netns pids {node(host)} | paste -sd,)")


class Jobs(SshCluster):
    def test_mnist_with_no_flag_about_the_network(self):
        self.up(2, "--decoys")
        self.serve(2)
        mnist = [os.environ["MNIST"], "--data", os.environ["MNIST_DATA"], "--epochs", "1"]
        end = self.halay(f"run -np 2 -H {TWO}", *mnist)
        self.assertIn("2 of 2 identical bit for bit", "".join(self.lines(end)))
        self.assertRegex(end.stdout, r"accuracy (7[5-9]|8\d)")
        self.assertIn("over tcp through eno1\n", end.stderr)
        self.assertGreater(self.sent_bytes(2, "eno1"), 100 << 20)

    def test_names_that_only_ssh_knows_or_that_resolve_to_loopback(self):
        self.up(3, "--decoys")

        def own_name_only(host):
            (self.home / f"hosts{host}").write_text(f"127.0.1.1 {node(host)}\n")
            return f"mount --bind {self.home}/hosts{host} /etc/hosts"

        self.serve(2, port=2201, prepare=own_name_only(2))
        self.serve(3, prepare=own_name_only(3))
        config = "Host left\nHostName 10.77.0.2\nPort 2201\nHost right\nHostName 10.77.0.3\n"
        (self.ssh / "config").write_text(f"{config}Host *\nRequestTTY force\n")
        for hosts in (f"{node(1)},left,right", "right:2,left"):
            end = self.halay(f"run -H {hosts} --untagged", *BENCH, prepare=own_name_only(1))
            self.assert_reduced([end], 3, "through eno1\n")

    def test_two_jobs_at_once_behind_a_firewall(self):
        self.up(2, "--decoys")
        self.serve(2)
        for host in (1, 2):
            self.drop_input(host, "iif eno1 tcp flags == syn tcp dport != { 22, 40000-40005 }")
        flags = f"run -np 4 -H {TWO} --untagged"
        for job in [self.launch(flags, *BENCH, HALAY_PORTS="40000-40005") for _ in range(2)]:
            self.assert_reduced([self.finish(job)], 4, "over shm+tcp through eno1\n")

    def test_a_filter_moves_all_but_ssh_to_its_interface(self):
        self.up(2, "--decoys")
        self.serve(2)
        for command in ("add br1 up type bridge", "set ib1 master br1", "set ib2 master br1"):
            subprocess.run(["ip", "-n", f"{NAME}-switch", "link", *command.split()], check=True)
        end = self.halay(f"run -H {TWO} --untagged --network-interface eno1", *BENCH)
        self.assert_reduced([end], 2, "through eno1\n")
        self.assertLess(self.sent_bytes(2, "ib0"), BYTES / 50)
        for host in (1, 2):
            self.drop_input(host, "iif eno1 tcp flags == syn tcp dport != 22")
        end = self.halay(f"run -H {TWO} --untagged", *BENCH, NCCL_SOCKET_IFNAME="ib")
        self.assert_reduced([end], 2, "through ib0\n")

    def test_bench_on_a_host_that_cannot_see_the_checkout(self):
        self.up(2)
        checkout = Path(__file__).resolve().parents[2]
        self.serve(2, prepare=f"{self.hide(Path(HALAY).parent)}; {self.hide(checkout)}")
        size, received = Path(HALAY).stat().st_size, []
        for _ in range(2):
            before = self.sent_bytes(1, "eno1")
            flags = ["-H", f"ann@{node(2)},{node(1)}"]
            end = self.halay("", *BENCH[1:], *flags, prepare=f"cd {checkout}/docs")
            self.assert_reduced([end], 2, "halay: ")
            received.append(self.sent_bytes(1, "eno1") - before)
        self.assertAlmostEqual((received[0] - received[1]) / size, 1, delta=0.2)
        self.assertEqual((self.home / "ann/.cache/halay").stat().st_mode & 0o777, 0o700)

    def test_a_host_where_little_can_be_written_or_run(self):
        self.up(2)
        prepare = f"""{self.hide(Path(HALAY).parent)}
            mount -t tmpfs -o ro tmpfs {self.home}/ann
            mount -t tmpfs -o size=64k tmpfs /var/tmp
            mount --rbind /tmp /tmp; mount -o remount,bind,ro /tmp"""
        self.serve(2, prepare=prepare)
        noexec = "mount -t tmpfs -o noexec tmpfs /dev/shm"
        self.serve(2, port=2201, prepare=f"{prepare}\n{noexec}")
        flags = ["-H", f"{node(1)},ann@{node(2)}"]
        self.assert_reduced([self.halay("", *BENCH[1:], *flags)], 2, "through eno1")
        end = self.halay("", *BENCH[1:], *flags, "--ssh-port", "2201")
        self.assert_failed([end], node(2), "none of these can hold a program", "install")
