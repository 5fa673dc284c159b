"""One round of a case: every contender once, with the cores equally far apart for all.

The host of a virtual machine moves its cores, which changes a time twofold. Left to chance, the
fastest of a dozen peers would be whichever most often ran on near ones.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from . import ComparisonError
from .case import Case
from .readings import Reading
from .running import Contender

# Distances within this factor count as the same.
ALIKE = 1.6
# For each contender. A machine that never holds still then gives its latest readings.
MOST_RUNS = 3


def run_round(case: Case, distance_ns: Callable[[], float]) -> dict[str, Reading]:
    """The order is fresh, so that no contender always follows the same one."""
    contenders = [case.halay, *case.peers]
    random.shuffle(contenders)
    if not case.is_brief:
        return {contender.name: _measure(case, contender) for contender in contenders}
    latest: dict[str, Reading] = {}
    by_distance: dict[float, dict[str, Reading]] = {}
    before = distance_ns()
    for _ in range(MOST_RUNS * len(contenders)):
        level = next((known for known in by_distance if _are_alike(known, before)), before)
        alike = by_distance.setdefault(level, {})
        contender = next(contender for contender in contenders if contender.name not in alike)
        latest[contender.name] = _measure(case, contender)
        before = distance_ns()
        if _are_alike(level, before):
            alike[contender.name] = replace(latest[contender.name], distance_ns=level)
        if len(alike) == len(contenders):
            return alike
    return {each.name: latest.get(each.name) or _measure(case, each) for each in contenders}


def by_distance(distances_ns: Sequence[float | None]) -> dict[float | None, list[int]]:
    """Sorts the rounds' numbers by distance. Those with none count only if no round has one."""
    levels: dict[float | None, list[int]] = {}
    for number, distance in enumerate(distances_ns):
        if distance is not None:
            level = next((at for at in levels if at and _are_alike(at, distance)), distance)
            levels.setdefault(level, []).append(number)
    return levels or {None: list(range(len(distances_ns)))}


def _are_alike(one_ns: float, other_ns: float) -> bool:
    return 1 / ALIKE < one_ns / other_ns < ALIKE


def _measure(case: Case, contender: Contender) -> Reading:
    try:
        return case.measure(contender)
    except ComparisonError as error:
        where = f"{case.title}: {contender.name} failed\n$ {contender.shell_line()}"
        raise ComparisonError(f"{where}\n{error}") from error
