"""Strikes jobs with seeded faults, and checks that each ends with the right rank blamed."""

import argparse
import contextlib
import itertools
import queue
import statistics
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from .job import PEER_TIMEOUT_S, Job, Tools
from .judge import Failure, complaints, failures
from .network import Network
from .plan import LOSSES, PHASES, Plan, draw


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m tests.chaos", description=__doc__)
    add = parser.add_argument
    add("programs", help="the directory that holds halay and chaos-rank, such as target/debug")
    add("--faults", type=int, default=500, help="how many, each with the next seed (500)")
    add("--seed", type=int, default=0, help="the first seed (0)")
    add("--transport", help="HALAY_TRANSPORT for every job, in place of shm and tcp by turns")
    add("--phase", choices=PHASES, help="pass over the seeds that strike in another")
    add("--one-host", action="store_true", help="signals alone, which need no root or namespaces")
    add("--scale", type=float, default=1, help="multiplies every timeout and delay (1)")
    add("--jobs", type=int, default=6, help="how many run at once (6)")
    add("--verbose", action="store_true", help="print what every rank said")
    return parser.parse_args()


def main() -> int:
    options = arguments()
    tools = Tools(f"{options.programs}/chaos-rank", f"{options.programs}/halay", options.scale)
    seeds = itertools.count(options.seed)
    drawn = (draw(seed, options.transport, options.one_host) for seed in seeds)
    wanted = (plan for plan in drawn if options.phase in (None, plan.phase))
    plans = list(itertools.islice(wanted, options.faults))
    networks: queue.Queue[Network | None] = queue.Queue()

    def play(plan: Plan) -> tuple[list[str], list[Failure]]:
        network = networks.get()
        try:
            with Job(plan, tools, network) as job:
                story = job.play()
        finally:
            networks.put(network)
        found = complaints(plan, story)
        said = [f"[{rank}] {line}" for rank, lines in story.lines.items() for line in lines]
        details = found + said if found or options.verbose else []
        errors = failures(plan, story)
        took = f"; {max(error.after_s for error in errors):.2f} s" if errors else ""
        print("\n    ".join([f"{'FAILED' if found else 'ok'}: {plan}{took}", *details]), flush=True)
        return found, errors

    with contextlib.ExitStack() as stack:
        for _ in range(min(options.jobs, options.faults)):
            networks.put(None if options.one_host else stack.enter_context(Network()))
        pool = ThreadPoolExecutor(options.jobs)
        stack.callback(pool.shutdown, cancel_futures=True)
        outcomes = list(pool.map(play, plans))

    summarise(plans, [errors for _, errors in outcomes], options.scale)
    failed = [plan.seed for plan, (found, _) in zip(plans, outcomes, strict=True) if found]
    print(f"{len(plans) - len(failed)} of {len(plans)} faults ended as they should")
    if failed:
        print(f"replay one of the seeds {failed} with --seed N --faults 1")
    return bool(failed)


def summarise(plans: list[Plan], errors: list[list[Failure]], scale: float) -> None:
    """Prints how long the last rank of each job that had formed took to name the fault."""
    slowest = defaultdict(list)
    for plan, own in zip(plans, errors, strict=True):
        if times := [error.after_s for error in own if error.kind == "PeerLost"]:
            slowest["loss" if plan.fault in LOSSES else plan.fault].append(max(times))
    print(f"seconds until the last rank knew, with HALAY_PEER_TIMEOUT={PEER_TIMEOUT_S * scale:g}:")
    for fault, times in sorted(slowest.items()):
        median = statistics.median(times)
        print(f"    {fault}: median {median:.2f}, worst {max(times):.2f}, of {len(times)} jobs")
    causes = Counter(e.kind if e.loss == "None" else e.loss for own in errors for e in own)
    print("errors:", ", ".join(f"{count} {cause}" for cause, count in causes.most_common()))


sys.exit(main())
