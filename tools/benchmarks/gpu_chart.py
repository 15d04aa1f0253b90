"""Draws each contender's time as a multiple of the floor, on a logarithmic axis, which all workloads share."""

import math
from itertools import groupby
from typing import NamedTuple
from xml.sax.saxutils import escape

DIRECTIONS = ("forward", "backward")
TITLES = {"maskl": "MaskL", "sdpa": "SDPA", "flex": "FlexAttention"}

# The chart has no background, so these are mid-tones, which show on a light page and on a dark one.
COLOURS = {"maskl": "#2f81f7", "sdpa": "#2fa37c", "flex": "#e08a1e"}
INK, LOSS = "#777f89", "#e5484d"
OUTLINES = {"maskl": "m-4 0a4 4 0 0 0 8 0a4 4 0 0 0-8 0", "sdpa": "m-3.5-3.5h7v7h-7z", "flex": "m0-5l5 9h-10z"}
NAMES_WIDTH, AXIS_WIDTH, PANEL_WIDTH, HEADER_HEIGHT, ROW_HEIGHT = 135, 280, 360, 58, 14


class Row(NamedTuple):
    name: str
    kind: str
    ms: dict[tuple[str, str], float | None]
    """By contender and direction. None stands for a failure."""
    floor: dict[str, float]

    def speed_up(self, direction: str, others: list[str]) -> float | None:
        """MaskL's, over the best of the others."""
        ours = self.ms.get(("maskl", direction))
        theirs = [ms for other in others if (ms := self.ms.get((other, direction)))]
        return min(theirs) / ours if ours and theirs else None


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:g}"{attributes and " "}{attributes}>{escape(words)}</text>'


def mark(x: float, y: float, contender: str) -> str:
    return f'<path class="{contender}" d="M{x:.1f} {y:g}{OUTLINES[contender]}" fill="{COLOURS[contender]}"/>'


def line(x: float, y: float, step: str, opacity: float) -> str:
    return f'<path d="M{x:.1f} {y:g}{step}" stroke="{INK}" stroke-opacity="{opacity}"/>'


def chart(rows: list[Row], gpu: str) -> str:
    multiples = [ms / row.floor[key[1]] for row in rows for key, ms in row.ms.items() if ms and key[1] in row.floor]
    if not multiples:
        raise SystemExit("There are no times to draw")
    reach = math.log10(max(*multiples, 10))
    lefts = {direction: NAMES_WIDTH + at * PANEL_WIDTH for at, direction in enumerate(DIRECTIONS)}
    anchored = 'text-anchor="end"'

    def place(direction: str, multiple: float) -> float:
        return lefts[direction] + math.log10(multiple) / reach * AXIS_WIDTH

    body, y = [], HEADER_HEIGHT
    for kind, members in groupby(rows, lambda row: row.kind):
        y += ROW_HEIGHT + 2
        body.append(text(2, y + 4, kind, 'font-weight="bold"'))
        for row in members:
            y += ROW_HEIGHT
            body.append(text(12, y + 4, row.name.replace("_", " ")))
            for direction, floor in row.floor.items():
                body.append(line(lefts[direction], y, f"h{AXIS_WIDTH}", 0.2))
                for contender in reversed(TITLES):
                    if ms := row.ms.get((contender, direction)):
                        body.append(mark(place(direction, ms / floor), y, contender))
                if gain := row.speed_up(direction, ["sdpa", "flex"]):
                    style = f'{anchored} fill="{LOSS if gain < 1 else COLOURS["maskl"]}"'
                    body.append(text(lefts[direction] + AXIS_WIDTH + 50, y + 4, f"{gain:#.3g}".rstrip("."), style))

    frame, x = [], NAMES_WIDTH
    for contender, title in TITLES.items():
        frame += [mark(x, 10, contender), text(x + 9, 14, title)]
        x += 32 + 7 * len(title)
    for direction, left in lefts.items():
        frame.append(text(left, HEADER_HEIGHT - 20, direction.title(), 'font-weight="bold" font-size="13"'))
        frame.append(text(left + AXIS_WIDTH + 50, HEADER_HEIGHT + 10, "speed-up", f'{anchored} font-size="10"'))
        for multiple in [step * 10**power for power in range(math.ceil(reach) + 1) for step in (1, 3)]:
            if math.log10(multiple) <= reach:
                at, label = place(direction, multiple), f"{multiple}x" if multiple > 1 else "floor"
                frame.append(line(at, HEADER_HEIGHT + 2, f"V{y + 7}", 0.3 if multiple > 1 else 1))
                frame.append(text(at, HEADER_HEIGHT - 3, label, 'text-anchor="middle" font-size="10"'))
    caption = (
        f"Time over the floor, on one {gpu}: left is faster. The speed-up is MaskL's over the better of the others."
    )
    frame.append(text(NAMES_WIDTH, y + 26, caption))

    width, height = NAMES_WIDTH + len(DIRECTIONS) * PANEL_WIDTH - 20, y + 34
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" font-family="system-ui, sans-serif" font-size="11" fill="{INK}">'
    )
    return "\n".join([opening, f"<title>{escape(caption)}</title>", *frame, *body, "</svg>\n"])
