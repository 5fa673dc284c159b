"""Hosts with real sshd. Users, keys and ssh's files are all the test's own."""

import os
import select
import shlex
import subprocess
import time
from pathlib import Path

from .lab import LAB, NAME, TIMEOUT_S, Cluster

HALAY = os.environ["HALAY"]
# Each user's number and login shell.
USERS = {
    "root": (0, "/bin/bash"),
    "ann": (61001, "/bin/dash"),
    "bo": (61002, "/bin/tcsh"),
    "cy": (61003, "/usr/bin/fish"),
    "di": (61004, "/bin/zsh"),
}


def node(number):
    return f"{NAME}{number}"


def wait_for(stream):
    assert select.select([stream], [], [], TIMEOUT_S)[0], "nothing happened"


class SshCluster(Cluster):
    """Jobs are launched on host 1, as root, from the directory `self.work`."""

    def up(self, hosts, *flags):
        super().up(hosts, *flags)
        self.home.chmod(0o755)
        self.work = self.home / "work"
        self.work.mkdir()
        self.make_key("host_key")
        self.make_key("key")
        accounts = ["sshd:*:61000:61000::/run/sshd:/usr/sbin/nologin"]
        for user, (number, shell) in USERS.items():
            (self.home / user).mkdir()
            os.chown(self.home / user, number, number)
            accounts.append(f"{user}:*:{number}:{number}::{self.home / user}:{shell}")
        (self.home / "passwd").write_text("\n".join(accounts) + "\n")
        self.ssh = self.home / "root/.ssh"
        self.ssh.mkdir(mode=0o700)
        (self.home / "key").rename(self.ssh / "id_ed25519")

    def make_key(self, name):
        command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.home / name]
        subprocess.run(command, check=True)

    def with_accounts(self, prepare, command):
        script = f'mount --bind {self.home}/passwd /etc/passwd\n{prepare}\nexec "$@"'
        return ["sh", "-ec", script, "sh", *command]

    def serve(self, host, *options, port=22, key="key", prepare=""):
        """Starts sshd after the shell commands `prepare`, whose mounts its logins share.

        Returns the path of its log.
        """
        log = self.ssh / f"sshd-{host}-{port}.log"
        options = [
            *options,
            f"Port={port}",
            f"HostKey={self.home}/host_key",
            f"AuthorizedKeysFile={self.home}/{key}.pub",
            "PidFile=none",
            "StrictModes=no",
        ]
        sshd = ["/usr/sbin/sshd", "-D", "-f", "/dev/null", "-e", *(f"-o{o}" for o in options)]
        log.touch()
        prepare = f"exec 2>{log}; mount -t tmpfs -o mode=755 tmpfs /run; mkdir /run/sshd\n{prepare}"
        process = self.start(host, self.with_accounts(prepare, sshd))
        self.wait_until(lambda: "listening" in log.read_text() or process.poll() is not None)
        self.assertIsNone(process.poll(), log.read_text())
        return log

    def hide(self, path):
        """For `prepare`: makes a directory look empty."""
        return f"mount -t tmpfs -o mode=755 tmpfs {path}"

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)

    def launch(self, flags, *command, prepare="", **settings):
        """Starts `halay` on a terminal, where a prompt would wait for ever."""
        self.terminal, far_end = os.openpty()
        self.addCleanup(os.close, self.terminal)
        words = ["env", "--default-signal", "setsid", "-c", HALAY, *shlex.split(flags), *command]
        words = self.with_accounts(f"cd {self.work}\n{prepare}", words)
        environment = {"PATH": os.environ["PATH"], "HOME": self.home / "root", **settings}
        process = subprocess.Popen(
            [LAB / "netlab", "exec", "--name", NAME, "1", *words],
            env={name: str(value) for name, value in environment.items()},
            stdin=far_end,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        os.close(far_end)
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def halay(self, flags, *command, **settings):
        return self.finish(self.launch(flags, *command, **settings))

    def lines(self, end):
        """The sorted output of a job that ended well."""
        self.assertEqual(end.status, 0, end)
        return sorted(end.stdout.splitlines())

    def read_lines(self, job, count):
        """Reads a byte at a time, so that `finish` gets the rest."""
        text = b""
        while text.count(b"\n") < count:
            wait_for(job.stdout)
            byte = os.read(job.stdout.fileno(), 1)
            self.assertTrue(byte, byte or self.finish(job))
            text += byte
        return sorted(text.decode().splitlines())

    def announced(self, job, count):
        """Handles on the processes whose ids end the next lines. Each is readable once it ends."""
        handles = [os.pidfd_open(int(line.split()[-1])) for line in self.read_lines(job, count)]
        for handle in handles:
            self.addCleanup(os.close, handle)
        return handles

    def command_lines(self, host):
        """Those of every process on `host`."""
        listed = subprocess.run(["ip", "netns", "pids", node(host)], capture_output=True, text=True)
        paths = [Path("/proc", pid, "cmdline") for pid in listed.stdout.split()]
        return subprocess.run(["cat", *paths], capture_output=True).stdout

    def drop_input(self, host, rule):
        chain = f"chain input {{ type filter hook input priority 0; {rule} drop; }}"
        self.shell(host, f"echo 'table inet wall {{ {chain}; }}' | nft -f -")
