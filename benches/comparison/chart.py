"""A line chart as SVG, with nothing to install."""

import math
from collections.abc import Mapping, Sequence
from html import escape

WIDTH, HEIGHT = 720, 420
LEFT, RIGHT, TOP, BOTTOM = 70, 690, 50, 360
KEY_WIDTH, KEY_HEIGHT = 320, 22
# Okabe and Ito's colours. The dashes keep a line in sight where it lies on another.
STYLES = (
    *(("#0072b2", "none"), ("#e69f00", "7 7"), ("#009e73", "none")),
    *(("#cc79a7", "7 7"), ("#56b4e9", "none"), ("#d55e00", "3 4")),
)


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
    height = HEIGHT + KEY_HEIGHT * math.ceil(len(lines) / 2) + 10

    def across(index: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (index + 0.5) / len(xs), 1)

    def up(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * y / y_ticks[-1], 1)

    parts = [_text(WIDTH / 2, 28, title, 'font-size="18"'), _text(WIDTH / 2, 405, labels[0])]
    parts.append(_text(-(TOP + BOTTOM) / 2, 25, labels[1], 'transform="rotate(-90)"'))
    parts += [_text(across(index), BOTTOM + 22, str(x)) for index, x in enumerate(xs)]
    for y in y_ticks:
        parts.append(f'<path d="M{LEFT} {up(y)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(_text(LEFT - 10, up(y) + 5, str(y), 'text-anchor="end"'))
    if par is not None:
        parts.append(f'<path d="M{LEFT} {up(par)}H{RIGHT}" stroke="black"/>')
    for row, ((name, ys), (colour, dashes)) in enumerate(zip(lines.items(), STYLES, strict=False)):
        pen = f'fill="none" stroke="{colour}" stroke-width="3" stroke-dasharray="{dashes}"'
        points = [(across(index), up(y)) for index, y in enumerate(ys)]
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
