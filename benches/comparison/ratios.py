"""From rounds of times to ratios and verdicts. A ratio above 1 means that Halay is faster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

Rounds = Sequence[Sequence[float]]
"""One contender's times, by round and then by row."""


@dataclass(frozen=True)
class Ratio:
    of_medians: float
    by_round: Sequence[float]
    """The same two contenders within each round. Its range is the spread."""


@dataclass(frozen=True)
class Row:
    halay_us: float
    peer: str
    peer_us: float
    ratio: Ratio


@dataclass(frozen=True)
class Target:
    """The least ratios that will do."""

    each_row: float | None = None
    geometric_mean: float | None = None

    def is_met(self, rows: Sequence[Row]) -> bool:
        each_row = all(meets(row.ratio, self.each_row) for row in rows)
        return each_row and meets(mean_ratio(rows), self.geometric_mean)


def meets(ratio: Ratio, least: float | None) -> bool:
    return least is None or ratio.of_medians >= least


def against_fastest(halay: Rounds, peers: Mapping[str, Rounds]) -> list[Row]:
    """Sets each of Halay's rows against the peer with the lowest median in that row.

    Choosing anew in every round would set Halay against the luckiest of many runs instead.
    """
    rows = []
    for index, ours in enumerate(zip(*halay, strict=True)):
        columns = {name: [times[index] for times in rounds] for name, rounds in peers.items()}
        peer_us, peer = min((median(column), name) for name, column in columns.items())
        by_round = [theirs / mine for theirs, mine in zip(columns[peer], ours, strict=True)]
        rows.append(Row(median(ours), peer, peer_us, Ratio(peer_us / median(ours), by_round)))
    return rows


def mean_ratio(rows: Sequence[Row]) -> Ratio:
    """The geometric mean over the rows."""
    rounds = zip(*(row.ratio.by_round for row in rows), strict=True)
    overall = geometric_mean(row.ratio.of_medians for row in rows)
    return Ratio(overall, [geometric_mean(ratios) for ratios in rounds])
