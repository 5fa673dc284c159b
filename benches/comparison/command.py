"""The command line, and the loop over rounds."""

import argparse
import json
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import ComparisonError, machine, programs, ratios, report
from .case import TIMEOUT_S, Case
from .cases import CASES, GROUPS
from .readings import Reading
from .rounds import by_distance, run_round
from .running import Contender, exit_on_signals, run

Results = dict[str, list[Reading]]
"""One case's readings, by contender and then by round."""


def main() -> int:
    """Returns 0 if every target is met, and 1 if one is missed or cannot be measured."""
    options = _parse_arguments()
    exit_on_signals()
    try:
        return 0 if _compare(options) else 1
    except (ComparisonError, OSError) as error:
        print(f"compare: {error}", file=sys.stderr)
        return 1


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Builds Halay, installs its peers, runs them interleaved, and prints the "
        "ratios as Markdown. Exits with 1 if a run fails or a target is missed."
    )
    add = parser.add_argument
    choices = ", ".join([*CASES, *GROUPS])
    add("cases", nargs="*", metavar="CASE", help=f"any of {choices} (default: all)")
    add("--rounds", type=int, default=9, metavar="N", help="runs of each contender (default: 9)")
    add("--json", type=Path, metavar="FILE", help="keep every command and every round's times")
    add("--plots", type=Path, metavar="DIR", help="draw the ratios by size, as SVG files")
    add("--host-network", action="store_true", help="do without a private network namespace")
    options = parser.parse_args()
    options.cases = [name for word in options.cases for name in GROUPS.get(word, [word])]
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {choices}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no directory {options.json.parent}")
    if options.plots and not options.plots.is_dir():
        parser.error(f"--plots: there is no directory {options.plots}")
    return options


def _compare(options: argparse.Namespace) -> bool:
    cases = {name: CASES[name]() for name in options.cases or CASES}
    halay_version = programs.halay_version()
    if not options.host_network:
        machine.enter_private_network()

    results: dict[str, Results] = {name: {} for name in cases}
    # Rounds go outermost: a passing disturbance then spoils one round of a case, not all.
    for number in range(1, options.rounds + 1):
        for name, case in cases.items():
            start = time.monotonic()
            for contender, reading in run_round(case, _core_distance_ns).items():
                results[name].setdefault(contender, []).append(reading)
            seconds = time.monotonic() - start
            print(f"round {number} of {options.rounds}: {name}, {seconds:.0f} s", file=sys.stderr)
        if options.json:
            options.json.write_text(_raw_json(halay_version, cases, results))

    libraries = {runs[0].library for case in results.values() for runs in case.values()} - {""}
    versions = [halay_version, *sorted(libraries)]
    print(report.preamble(machine.description(), versions, options.rounds))
    all_met, commonest = True, {}
    for name, case in cases.items():
        levels = by_distance([run.distance_ns for run in results[name][case.halay.name]])
        for distance_ns, numbers in sorted(levels.items(), key=lambda level: len(level[1])):
            rows = commonest[name] = _against_fastest(case, results[name], numbers)
            all_met &= case.target.is_met(rows)
            apart = (
                f", cores {distance_ns:.0f} ns apart (rounds: {len(numbers)})"
                if distance_ns
                else ""
            )
            print(f"\n{report.table(case.title + apart, case.rows, rows, case.target)}")
    if options.plots:
        for group in ("allreduce", "collectives"):
            if chart := report.plot(
                {name: commonest[name] for name in GROUPS[group] if name in cases}
            ):
                (options.plots / f"{group}.svg").write_text(chart)
    return all_met


def _core_distance_ns() -> float:
    cores = machine.two_cores().split(",")
    return float(run(Contender("the probe", [programs.core_distance(), *cores]), TIMEOUT_S))


def _against_fastest(case: Case, results: Results, rounds: Sequence[int]) -> list[ratios.Row]:
    times = {who: [runs[number].times_us for number in rounds] for who, runs in results.items()}
    halay_times = times.pop(case.halay.name)
    return ratios.against_fastest(halay_times, times)


def _raw_json(halay_version: str, cases: Mapping[str, Case], results: Mapping[str, Results]) -> str:
    def describe(case: Case, runs: Results) -> dict[str, object]:
        contenders = {
            contender.name: {
                "command": contender.shell_line(),
                "library": runs[contender.name][0].library or halay_version,
                "rounds_us": [run.times_us for run in runs[contender.name]],
            }
            for contender in (case.halay, *case.peers)
        }
        distances_ns = [run.distance_ns for run in runs[case.halay.name]]
        return {"rows": case.rows, "core_distances_ns": distances_ns, "contenders": contenders}

    described = {name: describe(case, results[name]) for name, case in cases.items()}
    return json.dumps({"machine": machine.description(), "cases": described}, indent=1) + "\n"
