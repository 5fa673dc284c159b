"""A line chart as SVG, with nothing to install."""

import math
from collections.abc import Mapping, Sequence
from html import escape

WIDTH, HEIGHT = 720, 420
LEFT, RIGHT, TOP, BOTTOM = 70, 690, 50, 360
# Okabe and Ito's colours. The dashes keep a line in sight where it lies on another.
STYLES = (("#0072b2", "none"), ("#e69f00", "7 7"), ("#009e73", "none"))


def line_chart(
    title: str, labels: tuple[str, str], xs: Sequence[int], lines: Mapping[str, Sequence[float]]
) -> str:
    """`labels` name the axes, and each of up to three `lines` has a value for each of `xs`."""
    highest = max(map(max, lines.values()))
    y_step = math.ceil(highest / 8)
    y_ticks = range(0, math.ceil(highest) + y_step, y_step)

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (x - xs[0] + 0.5) / (xs[-1] - xs[0] + 1), 1)

    def up(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * y / y_ticks[-1], 1)

    parts = [_text(WIDTH / 2, 28, title, 'font-size="18"'), _text(WIDTH / 2, 405, labels[0])]
    parts.append(_text(-(TOP + BOTTOM) / 2, 25, labels[1], 'transform="rotate(-90)"'))
    parts += [_text(across(x), BOTTOM + 22, str(x)) for x in xs]
    for y in y_ticks:
        parts.append(f'<path d="M{LEFT} {up(y)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(_text(LEFT - 10, up(y) + 5, str(y), 'text-anchor="end"'))
    for row, ((name, ys), (colour, dashes)) in enumerate(zip(lines.items(), STYLES, strict=False)):
        pen = f'fill="none" stroke="{colour}" stroke-width="3" stroke-dasharray="{dashes}"'
        points, key_y = [(across(x), up(y)) for x, y in zip(xs, ys, strict=True)], 70 + 22 * row
        parts.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}" {pen}/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>' for x, y in points]
        parts.append(f'<path d="M{LEFT + 15} {key_y}h35" {pen}/>')
        parts.append(_text(LEFT + 58, key_y + 5, name, 'text-anchor="start"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        'font-family="sans-serif" font-size="15" text-anchor="middle">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
