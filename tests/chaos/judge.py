"""Whether a job that was struck ended as it should."""

import json
import re
from dataclasses import dataclass

from .job import Story
from .plan import LOSSES, Plan


@dataclass
class Failure:
    """A rank's error."""

    rank: int
    after_s: float
    kind: str
    loss: str
    # The rank at fault, or the two ends of a path.
    named: list[int]
    text: str


def failures(plan: Plan, story: Story) -> list[Failure]:
    found = []
    for rank in range(len(plan.hosts)):
        for line in story.lines[rank]:
            if line.startswith("failed "):
                at, kind, loss, named, text = line.removeprefix("failed ").split("|", 4)
                after_s = float(at) - story.struck_at
                loss = loss.removeprefix("Some(").removesuffix(")")
                found.append(Failure(rank, after_s, kind, loss, json.loads(named), text))
    return found


def complaints(plan: Plan, story: Story) -> list[str]:
    errors = failures(plan, story)
    found = [f"wrong blame on rank {e.rank}: {e.text}" for e in errors if not is_fair(plan, e)]
    if story.hangs:
        found.append("a hang")
    if story.orphans:
        found.append(f"orphans: {story.orphans}")
    if any("wrong" in lines for lines in story.lines.values()):
        found.append("a wrong sum")
    if plan.has_launcher:
        return found + launcher_complaints(plan, story)
    survivors = set(range(len(plan.hosts))) - (set() if plan.fault in LOSSES else plan.struck)
    finished = {rank for rank in survivors if "done" in story.lines[rank]}
    if silent := survivors - finished - {error.rank for error in errors}:
        found.append(f"no word from ranks {sorted(silent)}")
    return found


def launcher_complaints(plan: Plan, story: Story) -> list[str]:
    last_lines = story.lines[None]
    if plan.phase == "shutdown" and "done" in story.lines[plan.victim] and not last_lines:
        return []
    naming = [line for line in last_lines if re.search(rf"\brank {plan.victim}\b", line)]
    verdicts = [line for line in last_lines if "failed first" in line]
    if naming and len(verdicts) == 1 and (plan.fault == "stop" or verdicts[0] in naming):
        return []
    return [f"the launcher does not give the first cause once: {last_lines}"]


def is_fair(plan: Plan, error: Failure) -> bool:
    named, struck = set(error.named), plan.struck
    if error.after_s < -1 or error.kind not in ("PeerLost", "Start"):
        return False
    if error.kind == "Start":
        return is_fair_in_start_up(plan, error)
    if plan.fault == "pair":
        return bool(named & struck and named & plan.ranks_on(plan.other_host))
    if plan.fault in LOSSES and len(error.named) == 2:
        # Only a third host can tell which end of a path is cut off, and only while it runs.
        may_not_know = len(set(plan.hosts)) == 2 or plan.phase in ("start-up", "shutdown")
        return may_not_know and len(named & struck) == 1
    return len(named) == 1 and named <= struck


def is_fair_in_start_up(plan: Plan, error: Failure) -> bool:
    """Until the job has formed there are no witnesses, so a rank can say only whom it misses."""
    named = set(error.named) or listed(error.text)
    if plan.fault in LOSSES and error.rank in plan.struck:
        return bool(named)
    if error.loss == "BrokenPath":
        return bool(named & plan.struck)
    suspects = plan.struck | (plan.ranks_on(plan.other_host) if plan.fault == "pair" else set())
    return bool(named) and named <= suspects


def listed(text: str) -> set[int]:
    """The ranks with which `text` begins, as in "ranks 1-3, 5 did not arrive"."""
    start = re.match(r"ranks? ([-\d, ]+)", text)
    runs = re.findall(r"(\d+)(?:-(\d+))?", start[1]) if start else []
    return {rank for first, last in runs for rank in range(int(first), int(last or first) + 1)}
