"""The cases of quantisation: its allreduce, a DDP step, and training to the end.

Each prints Markdown, and returns whether its targets are met.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any

from comparison.chart import curve_chart
from comparison.peers import MALLOC
from comparison.programs import ROOT, fashion_mnist, halay_over, peer_directory, rust_programs
from comparison.running import run

from .contenders import REPEAT_MS, launched
from .lab import NAME, Lab

LEAST_SPEEDUPS = {"int8": 3.5, "int4": 6.5}
MOST_EXCESS_LOSS = {"int8": 0.005, "int4": 0.015}
PCCL = "PCCL's 8 bits"
SEEDS = (0, 1, 2)
TIMEOUT_S = 900

Row = dict[str, Any]


def allreduce(rounds: int, _: Path | None) -> bool:
    print(
        "\n## quantised\n\n| Cards | Size | Uncompressed (ms) | Compression | Time (ms) | Ratio |"
    )
    print("|---|--:|--:|---|--:|--:|")
    labs = [
        (Lab(4, 1, [1000]), [4, 16, 64], ["int8", PCCL]),
        (Lab(4, 1, [500]), [4, 16, 64], ["int4"]),
        (Lab(8, 1, [250]), [4, 16], ["int8", "int4"]),
    ]
    met = [_sweep(lab, sizes, ways, rounds) for lab, sizes, ways in labs]
    return all(met)


def ddp_step(rounds: int, _: Path | None) -> bool:
    lab, ways = (
        Lab(4, 1, [1000]),
        ["gloo ddp", "gloo fp16", "halay ddp", "halay fp16", "halay int8"],
    )
    with lab.running():
        runs = [
            {way: _python(lab, "transformer_step.py", *way.split())[0]["time_us"] for way in ways}
            for _ in range(rounds)
        ]
    times = {way: median(each[way] for each in runs) / 1e3 for way in ways}
    print("\n## quantised-step\n\n| Way | Step (ms) |\n|---|--:|")
    print(*(f"| {way} | {ms:.0f} |" for way, ms in times.items()), "", sep="\n")
    targets = {"gloo ddp": 2.0, "gloo fp16": 1.3}
    ratios = {rival: times[rival] / times["halay int8"] for rival in targets}
    for rival, least in targets.items():
        print(f"- Against {rival}: {ratios[rival]:.2f}, {_verdict(ratios[rival] >= least)}")
    return all(ratios[rival] >= least for rival, least in targets.items())


def training(_: int, plots: Path | None) -> bool:
    print("\n## quantised-training\n\n| Model | Way | Held-out loss, by seed | Excess | Time (s) |")
    print("|---|---|---|--:|--:|")
    lab = Lab(4, 1, [500])
    with lab.running():
        met = [_train(lab, model, plots) for model in ("convnet", "transformer")]
    return all(met)


CASES: Mapping[str, Callable[[int, Path | None], bool]] = {
    "quantised": allreduce,
    "quantised-step": ddp_step,
    "quantised-training": training,
}


def _sweep(lab: Lab, sizes_mib: Sequence[int], ways: Sequence[str], rounds: int) -> bool:
    times: dict[tuple[str, int], list[float]] = {}
    with lab.running():
        for way in ["none", *ways] * rounds:
            for row in _allreduces(lab, [str(size << 20) for size in sizes_mib], way):
                timed = row.get("out_of_place", row)["time_us"] / 1e3
                times.setdefault((way, row["bytes"]), []).append(timed)
    all_met = True
    for way, size in (key for key in times if key[0] != "none"):
        plain, own = median(times["none", size]), median(times[way, size])
        is_met = plain / own >= LEAST_SPEEDUPS.get(way, 0)
        all_met &= is_met
        verdict = f": {_verdict(is_met)}" if way in LEAST_SPEEDUPS else ""
        cells = [f"{lab.hosts} of {lab.mbits_s[0]} Mbit/s", f"{size >> 20} MiB", f"{plain:.1f}"]
        cells += [way, f"{own:.1f}", f"{plain / own:.2f}{verdict}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    return all_met


def _allreduces(lab: Lab, sizes: Sequence[str], way: str) -> list[Row]:
    """A compressed call in place is timed alone, which the limiter's burst would flatter."""
    if way == PCCL:
        lab.use_congestion_control("reno")
        home = peer_directory("pccl")
        glibc = home / "x86_64-conda-linux-gnu/sysroot/lib64"
        program = [f"{glibc}/ld-linux-x86-64.so.2", "--library-path", f"{glibc}:{home}/lib"]
        program += [f"{home}/bin/python", f"{ROOT}/benches/peers/pccl_allreduce.py", *sizes]
        return _rows(lab, program, {"MASTER_ADDR": f"{NAME}1", "OMP_NUM_THREADS": "1", **MALLOC})
    bench = [rust_programs()["halay"], "bench", "allreduce", "--sizes", ",".join(sizes), "--json"]
    bench += ["-w", "0", "--repeats", "1", "--repeat-ms", str(REPEAT_MS)]
    flags = ["--in-place-only"] if way == "none" else ["--compress", way]
    return _rows(lab, [*bench, *flags], {})


def _train(lab: Lab, model: str, plots: Path | None) -> bool:
    runs = {
        "Halay": [f"{way}:{seed}" for way in ("none", *MOST_EXCESS_LOSS) for seed in SEEDS],
        "Gloo": ["none:0", "fp16:0", "powersgd:0"],
    }
    results: dict[tuple[str, str], list[Row]] = {}
    for name, ways in runs.items():
        for row in _python(lab, "training.py", name.lower(), model, str(fashion_mnist()), *ways):
            results.setdefault((name, row["way"]), []).append(row)
    plain, all_met = [row["held_out_loss"] for row in results["Halay", "none"]], True
    for (name, way), rows in results.items():
        losses = [row["held_out_loss"] for row in rows]
        excess = mean(losses) / mean(plain[: len(losses)]) - 1
        verdict, seconds = "", median(row["curve"][-1][0] for row in rows)
        if way in MOST_EXCESS_LOSS:
            is_met = excess <= max(MOST_EXCESS_LOSS[way], (max(plain) - min(plain)) / mean(plain))
            all_met, verdict = all_met and is_met, f": {_verdict(is_met)}"
        shown = ", ".join(f"{loss:.4f}" for loss in losses)
        print(f"| {model} | {name}, {way} | {shown} | {excess:+.2%}{verdict} | {seconds:.1f} |")
    if plots is not None:
        curves = {", ".join(key): rows[0]["curve"] for key, rows in results.items()}
        title = f"A small {model} on {lab.hosts} hosts at {lab.mbits_s[0]} Mbit/s"
        chart = curve_chart(title, ("seconds", "training loss"), curves)
        (plots / f"compression-{model}.svg").write_text(chart)
    return all_met


def _python(lab: Lab, script: str, back_end: str, *arguments: str) -> list[Row]:
    """Halay's sockets leave BBR, which is slow on these hosts, so Gloo's do too."""
    lab.use_congestion_control("reno")
    settings = {"MASTER_ADDR": f"{NAME}1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "eno1"}
    settings.update(MALLOC, WORLD_SIZE=str(lab.ranks), OMP_NUM_THREADS="1")
    program = [str(halay_over("pytorch") / "python"), str(ROOT / "benches/peers" / script)]
    with_rank = ["sh", "-c", 'RANK=$OMPI_COMM_WORLD_RANK exec "$@"', "-"]
    return _rows(lab, [*with_rank, *program, back_end, *arguments], settings)


def _rows(lab: Lab, program: Sequence[str], settings: Mapping[str, str]) -> list[Row]:
    output = run(launched(program[0], lab, "mpiexec.openmpi", program, settings), TIMEOUT_S)
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"
