"""The rows that have a target, as an SVG chart."""

import math
from html import escape

from measuring import Row

LEFT, WIDTH, STEP = 480, 360, 24
MOST = 8


def place(factor: float) -> float:
    return LEFT + WIDTH / 2 * (1 + math.log(min(max(factor, 1 / MOST), MOST), MOST))


def draw(rows: list[Row]) -> str:
    """Each bar runs from the target, to the left where it is met."""
    aimed = [(row, row.target) for row in rows if row.target]
    height = STEP * (len(aimed) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {height}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for factor, label in (1 / 4, "4 times better"), (1, "target"), (4, "4 times worse"):
        parts.append(f'<text x="{place(factor):.0f}" y="18" text-anchor="middle">{label}</text>')
        parts.append(f'<path d="M{place(factor):.0f} 26V{height - 8}" stroke="{"black" if factor == 1 else "#ccc"}"/>')
    for index, (row, target) in enumerate(aimed):
        ratio, y = row.ours / row.theirs, STEP * (index + 2)
        end = place(target / ratio if row.is_more_better else ratio / target)
        left, right = sorted([end, place(1)])
        label = escape(row.measure.rsplit(", ", 1)[0].replace("`", ""))
        unit = " (memory)" if "peak" in row.measure else ""
        colour = "#c2410c" if "missed" in row.verdict() else "#1d6fa5"
        parts.append(
            f'<text x="{LEFT - 10}" y="{y}" text-anchor="end">{label}{unit}, to {escape(row.peer.strip("`"))}</text>'
        )
        parts.append(
            f'<rect x="{left:.0f}" y="{y - 12}" width="{max(right - left, 2):.0f}" height="15" fill="{colour}"/>'
        )
        parts.append(f'<text x="890" y="{y}" text-anchor="end">{ratio:.2f}×</text>')
    return "\n".join([*parts, "</svg>\n"])
