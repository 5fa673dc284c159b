"""Writes results as Markdown, and draws them."""

from collections.abc import Iterable, Mapping, Sequence

from .case import SIZE_LABELS
from .chart import line_chart
from .ratios import Ratio, Row, Target, mean_ratio, meets

ROUNDS_TO_TRUST = 9


def preamble(machine: str, versions: Iterable[str], rounds: int) -> str:
    lines = [
        f"- Machine: {machine}",
        f"- Programs: {'; '.join(versions)}",
        f"- Times are medians of {rounds} interleaved round{'s' * (rounds > 1)}. A ratio is the "
        "peer's time over Halay's, and its spread is the lowest and highest of any round.",
    ]
    if rounds < ROUNDS_TO_TRUST:
        lines.append(f"- Provisional: the targets call for {ROUNDS_TO_TRUST} rounds or more.")
    return "\n".join(lines)


def table(title: str, labels: Sequence[str], rows: Sequence[Row], target: Target) -> str:
    cells = []
    for label, row in zip(labels, rows, strict=True):
        times = [_time(row.halay_us), row.peer, _time(row.peer_us)]
        cells.append([label, *times, *_ratio_cells(row.ratio, target.each_row)])
    if len(rows) > 1:
        mean = _ratio_cells(mean_ratio(rows), target.geometric_mean)
        cells.append(["geometric mean", "", "", "", *mean])
    return "\n".join(
        [
            f"### {title}",
            "",
            "| | Halay (µs) | Fastest peer | Peer (µs) | Ratio | Spread | Target |",
            "|---|--:|---|--:|--:|--:|---|",
            *(f"| {' | '.join(line)} |" for line in cells),
        ]
    )


def plot(cases: Mapping[str, Sequence[Row]]) -> str | None:
    """The ratios of those cases that cover every size, if any does."""
    lines = {
        name: [row.ratio.of_medians for row in rows]
        for name, rows in cases.items()
        if len(rows) == len(SIZE_LABELS)
    }
    title, labels = "Halay against the fastest peer at each size", ("size", "times as fast")
    return line_chart(title, labels, SIZE_LABELS, lines, par=1) if lines else None


def _ratio_cells(ratio: Ratio, least: float | None) -> list[str]:
    verdict = "met" if meets(ratio, least) else "**missed**"
    return [
        f"{ratio.of_medians:.2f}",
        f"{min(ratio.by_round):.2f} to {max(ratio.by_round):.2f}",
        "" if least is None else f"{round(least, 3)}: {verdict}",
    ]


def _time(microseconds: float) -> str:
    return f"{microseconds:,.0f}" if microseconds >= 99.95 else f"{microseconds:#.3g}"
