"""Kills `mnist` at seeded moments, and compares its result with an undisturbed run's."""

import argparse
import os
import queue
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

RANKS = 4
STEPS_AN_EPOCH = 235
PATIENCE_S = 300
# Each worker says who it is, and then becomes the program.
ANNOUNCE = ["sh", "-c", 'echo "is $$"; exec "$@"', "sh"]


class Job:
    """A launcher, and its lines as they come."""

    def __init__(self, options, launch, flags):
        mnist = [options.programs / "mnist", "--data", options.data, "--epochs", options.epochs]
        command = [options.programs / "halay", "run", *launch, *ANNOUNCE, *mnist, *flags]
        self.process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.lines = queue.Queue()
        self.log = ""
        self.workers = {}
        threading.Thread(target=self.read, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for handle in self.workers.values():
            os.close(handle)

    def read(self):
        for line in self.process.stdout:
            if announced := re.fullmatch(r"\[(\d+)\] is (\d+)\n", line):
                self.workers[int(announced[1])] = os.pidfd_open(int(announced[2]))
            self.lines.put((time.monotonic(), line))
        self.lines.put((time.monotonic(), ""))

    def wait_for(self, pattern):
        """The time and the match of the next line that fits, or None at the end."""
        while True:
            at, line = self.lines.get(timeout=PATIENCE_S)
            self.log += line
            if not line:
                self.lines.put((at, line))
                return None
            if match := re.search(pattern, line):
                return at, match

    def expect(self, pattern):
        return self.wait_for(pattern) or sys.exit(f"{self.log}the job ended before {pattern!r}")

    def kill(self, worker):
        signal.pidfd_send_signal(self.workers[worker], signal.SIGKILL)

    def finish(self):
        self.wait_for("(?!)")
        if self.process.wait() != 0:
            sys.exit(f"{self.log}the job failed")
        return self.log


def undisturbed(options, launch, flags):
    """The log, and the seconds that training took."""
    with Job(options, launch, flags) as job:
        start, _ = job.expect("training from")
        return job.finish(), time.monotonic() - start


def accuracy(log):
    return float(re.findall(r"accuracy ([\d.]+)%", log)[-1])


def await_full_group(job):
    """Its workers by rank, once it trains."""
    while re.findall(r"on (\d+) ranks", job.log)[-1:] != [str(RANKS)]:
        job.expect("training from")
    listed = re.findall(r"has workers (.*) as ranks", job.log)[-1]
    runs = [[int(end) for end in run.split("-")] for run in listed.split(", ")]
    return [worker for run in runs for worker in range(run[0], run[-1] + 1)]


def elastic(options, dice, _folder):
    hosts = "; ".join(f"echo 127.0.0.{host + 2}" for host in range(RANKS))
    launch = ["-np", RANKS, "--min-np", 2, "--max-np", RANKS, "--host-discovery-script", hosts]
    launch += ["--blacklist-cooldown-range", 0, 0]
    calm, seconds = undisturbed(options, launch, [])
    pauses, victims = [], []
    with Job(options, launch, []) as job:
        for kill in range(options.kills):
            workers = await_full_group(job)
            time.sleep(dice.uniform(0, 0.5 * seconds / options.kills))
            victims.append(0 if kill % 4 == 0 else dice.randrange(RANKS))
            killed = time.monotonic()
            job.kill(workers[victims[-1]])
            job.expect("was killed by SIGKILL")
            pauses.append(job.expect("training from")[0] - killed)
        await_full_group(job)
        log = job.finish()

    epochs = set(re.findall(r"epoch (\d+):.* 60000 images once each", log))
    print(
        f"elastic: {len(victims)} kills and rejoins, {victims.count(0)} of rank 0; "
        f"{len(epochs)} of {options.epochs} epochs used each image once; "
        f"accuracy {accuracy(log)}% against {accuracy(calm)}%; training resumed "
        f"{statistics.median(pauses):.2f} s after a kill (median), {max(pauses):.2f} s at most"
    )
    return len(epochs) == options.epochs and abs(accuracy(log) - accuracy(calm)) <= 1


def drafts(directory):
    return set(directory.glob(".halay-draft-*"))


def entries(path):
    """A checkpoint's tensors and values. Its header is left out, since that names its run."""
    file = path.read_bytes()
    return file[8 + int.from_bytes(file[:8], "little") :]


def checkpoints(options, dice, folder):
    launch = ["-np", 2]
    calm, seconds = undisturbed(options, launch, ["--checkpoint", folder / "calm"])
    directory, steps, in_saves = folder / "upset", [], 0
    for kill in range(options.kills):
        with Job(options, launch, ["--checkpoint", directory]) as job:
            steps.append(int(job.expect(r"training from step (\d+)")[1][1]))
            time.sleep(dice.uniform(0, seconds / options.kills))
            # A draft that an earlier kill left must not pass for this run's.
            earlier = drafts(directory)
            while kill % 2 and job.process.poll() is None and drafts(directory) <= earlier:
                time.sleep(0.0002)
            job.kill(0)
            job.process.kill()
            job.wait_for("(?!)")
        in_saves += bool(drafts(directory) - earlier)
    with Job(options, launch, ["--checkpoint", directory]) as job:
        log = job.finish()

    last = [entries(max(run.glob("*.halay"))) for run in (folder / "calm", directory)]
    sums = [re.search(r"CRC (\w+)", text)[1] for text in (calm, log)]
    print(
        f"checkpoints: {options.kills} kills, {in_saves} of them during a save; resumed at steps "
        f"{steps[1:]} of {options.epochs * STEPS_AN_EPOCH}; weights' CRC {sums[1]} against "
        f"{sums[0]}; the last saved states are {'identical' if last[0] == last[1] else 'different'}"
    )
    return sums[0] == sums[1] and last[0] == last[1] and in_saves > 0 and steps[-1] > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["elastic", "checkpoints"])
    parser.add_argument("programs", type=Path, help="the directory of halay and mnist")
    parser.add_argument("data", type=Path, help="that of Fashion-MNIST")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    trial = {"elastic": elastic, "checkpoints": checkpoints}[options.trial]
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not trial(options, random.Random(options.seed), Path(folder)))


if __name__ == "__main__":
    main()
