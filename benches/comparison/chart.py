"""A line chart as SVG, with nothing to install."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

WIDTH, HEIGHT = 720, 420
LEFT, RIGHT, TOP, BOTTOM = 70, 690, 50, 360
KEY_WIDTH, KEY_HEIGHT = 320, 22
# Okabe and Ito's colours. The dashes keep a line in sight where it lies on another.
STYLES = (
    *(("#0072b2", "none"), ("#e69f00", "7 7"), ("#009e73", "none")),
    *(("#cc79a7", "7 7"), ("#56b4e9", "none"), ("#d55e00", "3 4")),
)

Points = Sequence[Sequence[float]]
# The text at each share of an axis.
Ticks = Mapping[float, str]


def line_chart(
    title: str,
    labels: tuple[str, str],
    xs: Sequence[object],
    lines: Mapping[str, Sequence[float]],
    par: float | None = None,
) -> str:
    """`labels` name the axes, and each of up to six `lines` has a value for each of `xs`.

    Those are evenly spaced. A black line marks the value `par`.
    """
    highest = max(par or 0, *map(max, lines.values()))
    y_step = math.ceil(highest / 8)
    y_ticks = range(0, math.ceil(highest) + y_step, y_step)
    top = y_ticks[-1]

    def across(index: int) -> float:
        return (index + 0.5) / len(xs)

    ticks = ({across(i): str(x) for i, x in enumerate(xs)}, {y / top: str(y) for y in y_ticks})
    placed = {name: [(across(i), y / top) for i, y in enumerate(ys)] for name, ys in lines.items()}
    return _chart(title, labels, ticks, placed, None if par is None else par / top)


def curve_chart(title: str, labels: tuple[str, str], curves: Mapping[str, Points]) -> str:
    """Each of up to six `curves` has points of its own."""
    xs, ys = zip(*(point for curve in curves.values() for point in curve), strict=True)
    (across, x_ticks), (up, y_ticks) = _axis(0, max(xs)), _axis(min(ys), max(ys))
    placed = {name: [(across(x), up(y)) for x, y in curve] for name, curve in curves.items()}
    return _chart(title, labels, (x_ticks, y_ticks), placed, None)


def _axis(least: float, most: float) -> tuple[Callable[[float], float], Ticks]:
    power = 10 ** math.floor(math.log10((most - least) / 8))
    step = next(power * size for size in (1, 2, 5, 10) if (most - least) / (power * size) <= 8)
    first, last = math.floor(least / step), math.ceil(most / step)
    ticks = {(n - first) / (last - first): f"{n * step:g}" for n in range(first, last + 1)}
    return lambda value: (value / step - first) / (last - first), ticks


def _chart(
    title: str,
    labels: tuple[str, str],
    ticks: tuple[Ticks, Ticks],
    lines: Mapping[str, Points],
    par: float | None,
) -> str:
    """Every place is a share of its axis."""
    height = HEIGHT + KEY_HEIGHT * math.ceil(len(lines) / 2) + 10

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * x, 1)

    def up(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * y, 1)

    parts = [_text(WIDTH / 2, 28, title, 'font-size="18"'), _text(WIDTH / 2, 405, labels[0])]
    parts.append(_text(-(TOP + BOTTOM) / 2, 25, labels[1], 'transform="rotate(-90)"'))
    parts += [_text(across(x), BOTTOM + 22, text) for x, text in ticks[0].items()]
    for y, text in ticks[1].items():
        parts.append(f'<path d="M{LEFT} {up(y)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(_text(LEFT - 10, up(y) + 5, text, 'text-anchor="end"'))
    if par is not None:
        parts.append(f'<path d="M{LEFT} {up(par)}H{RIGHT}" stroke="black"/>')
    for row, (name, (colour, dashes)) in enumerate(zip(lines, STYLES, strict=False)):
        pen = f'fill="none" stroke="{colour}" stroke-width="3" stroke-dasharray="{dashes}"'
        points = [(across(x), up(y)) for x, y in lines[name]]
        key_x, key_y = LEFT + KEY_WIDTH * (row % 2), HEIGHT + 12 + KEY_HEIGHT * (row // 2)
        parts.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}" {pen}/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>' for x, y in points]
        parts.append(f'<path d="M{key_x} {key_y}h35" {pen}/>')
        parts.append(_text(key_x + 43, key_y + 5, name, 'text-anchor="start"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="15" text-anchor="middle">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
