"""Turns the JSON of gpu.py into Markdown tables, which it prints, and an SVG chart.

Several files are merged, and a later figure replaces an earlier one. A contender that gpu.py does not run gets a column
under the name that its file gives it, but no bars, so figures from another source can stand beside a run's.
"""

import argparse
import json
import math
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from xml.sax.saxutils import escape

Workloads = dict[str, dict[str, Any]]

OPERATIONS = {"forward": 4, "backward": 10}  # for each kept pair and each element of a head
TITLES = {"maskl": "MaskL", "flex": "FlexAttention", "cudnn": "cuDNN", "fa2": "FlashAttention-2"}

# The chart has no background, so these are mid-tones, which show on a light page and on a dark one.
COLOURS = {"maskl": "#2f81f7", "flex": "#e08a1e", "cudnn": "#2fa37c", "fa2": "#b083c9"}
INK = "#777f89"
NAMES_WIDTH, PANEL_WIDTH, PANEL_GAP, HEADER_HEIGHT, BAR_HEIGHT, GROUP_GAP = 120, 310, 40, 72, 8, 9


def merge(runs: list[dict[str, Any]]) -> Workloads:
    merged: Workloads = {}
    for run in runs:
        for name, record in run["workloads"].items():
            results = merged.get(name, {}).get("results", {})
            for contender, directions in record.get("results", {}).items():
                results[contender] = results.get(contender, {}) | directions
            merged[name] = merged.get(name, {}) | record | {"results": results}
    return merged


def result_of(record: dict[str, Any], contender: str, direction: str) -> dict[str, Any]:
    return dict(record["results"].get(contender, {}).get(direction, {}))


def teraflops(record: dict[str, Any], contender: str, direction: str) -> float | None:
    ms = result_of(record, contender, direction).get("ms")
    return OPERATIONS[direction] * record["kept_pairs"] * record["dim"] / ms / 1e9 if ms else None


def contenders_in(workloads: Workloads, direction: str) -> list[str]:
    found = [name for record in workloads.values() for name, each in record["results"].items() if direction in each]
    return [name for name in dict.fromkeys([*TITLES, *found]) if name in found]


def markdown(header: list[str], rows: list[list[str]], alignment: str) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (header, *rows)]
    lines.insert(1, "|---|" + f"{alignment}|" * (len(header) - 1))
    return "\n".join(lines)


def time_table(workloads: Workloads, direction: str) -> str:
    contenders = contenders_in(workloads, direction)
    rows, speed_ups = [], []
    for name, record in workloads.items():
        results = [result_of(record, contender, direction) for contender in contenders]
        lost = "failure" in record and not record["results"]
        cells = [f"{each['ms']:.3f}" if "ms" in each else "failed" if each or lost else "" for each in results]
        ours, flex = (teraflops(record, contender, direction) for contender in ("maskl", "flex"))
        rows.append([f"`{name}`", *cells, f"{ours:.0f}" if ours else "", ""])
        if ours and flex:
            speed_ups.append(ours / flex)
            rows[-1][-1] = f"{speed_ups[-1]:.2f}"
    if speed_ups:
        rows.append(["Geometric mean", *[""] * (len(contenders) + 1), f"{geometric_mean(speed_ups):.2f}"])
    titles = [TITLES.get(contender, contender) for contender in contenders]
    return markdown([f"{direction.title()}, ms", *titles, "MaskL's TFLOP/s", "Speed-up over Flex"], rows, "--:")


def workload_table(workloads: Workloads) -> str:
    rows = []
    for name, record in workloads.items():
        if "kept_pairs" in record:
            programs = "; ".join(f"`{record[part]}`" for part in ("mask", "score") if record[part])
            sizes = "{batch} x {length:,}".format(**record), "{heads} over {kv_heads}".format(**record)
            density = record["kept_pairs"] / (record["batch"] * record["heads"] * record["length"] ** 2)
            rows.append([f"`{name}`", programs, *sizes, "{dim}, {dtype}".format(**record), f"{density:.1%}"])
    return markdown(["Workload", "Mask and score", "Batch x tokens", "Heads", "Dim", "Pairs kept"], rows, "---")


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"{attributes and " "}{attributes}>{escape(words)}</text>'


def bar(x: float, y: float, width: float, height: float, contender: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:.1f}" height="{height:g}" fill="{COLOURS[contender]}"/>'


def chart(workloads: Workloads, directions: list[str], gpu: str) -> str:
    """A panel for each direction, on one scale, with a group of bars for each workload."""
    speeds = {
        (name, contender, direction): speed
        for name, record in workloads.items()
        for contender in COLOURS
        for direction in directions
        if (speed := teraflops(record, contender, direction))
    }
    if not speeds:
        raise SystemExit("There are no times to draw")
    tick = 200 if max(speeds.values()) > 400 else 50
    full_scale = math.ceil(max(speeds.values()) / tick) * tick
    lefts = {direction: NAMES_WIDTH + at * (PANEL_WIDTH + PANEL_GAP) for at, direction in enumerate(directions)}

    groups, y = [], HEADER_HEIGHT
    for name in dict.fromkeys(name for name, _, _ in speeds):
        present = [each for each in COLOURS if any((name, each, direction) in speeds for direction in directions)]
        groups.append(text(NAMES_WIDTH - 8, y + len(present) * BAR_HEIGHT / 2 + 4, name, 'text-anchor="end"'))
        for contender in present:
            for direction, left in lefts.items():
                if speed := speeds.get((name, contender, direction)):
                    width = round(speed / full_scale * PANEL_WIDTH, 1)
                    groups.append(bar(left, y, width, BAR_HEIGHT - 1, contender))
                    if contender == "maskl":
                        groups.append(text(left + width + 4, y + BAR_HEIGHT - 1, f"{speed:.0f}", 'font-size="10"'))
            y += BAR_HEIGHT
        y += GROUP_GAP

    frame, x = [], NAMES_WIDTH
    for contender in COLOURS:
        if any(contender == each for _, each, _ in speeds):
            frame += [bar(x, 6, 10, 10, contender), text(x + 15, 15, TITLES[contender])]
            x += 35 + 7 * len(TITLES[contender])
    for direction, left in lefts.items():
        frame.append(text(left, HEADER_HEIGHT - 28, direction.title(), 'font-weight="bold" font-size="13"'))
        for value in range(0, full_scale + 1, tick):
            at = left + value / full_scale * PANEL_WIDTH
            frame.append(f'<path d="M{at:.1f} {HEADER_HEIGHT - 6}V{y}" stroke="{INK}" stroke-opacity="0.3"/>')
            frame.append(text(round(at, 1), HEADER_HEIGHT - 10, str(value), 'text-anchor="middle" font-size="10"'))
    caption = f"TFLOP/s on the pairs that the mask keeps, on one {gpu}"
    frame.append(text(NAMES_WIDTH, y + 18, caption))

    width, height = NAMES_WIDTH + len(OPERATIONS) * (PANEL_WIDTH + PANEL_GAP), y + 26
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" font-family="system-ui, sans-serif" font-size="12" fill="{INK}">'
    )
    return "\n".join([opening, f"<title>{escape(caption)}</title>", *frame, *groups, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="where to write the chart")
    args = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in args.runs]
    workloads = merge(runs)
    directions = [direction for direction in OPERATIONS if contenders_in(workloads, direction)]
    if not directions:
        raise SystemExit("There are no results")

    machine = next(run["machine"] for run in runs if run.get("machine"))
    cudnn = f"{machine['cudnn'] // 10000}.{machine['cudnn'] // 100 % 100}"
    print(f"One {machine['gpu']}, with PyTorch {machine['torch']} and cuDNN {cudnn}.", end="\n\n")
    print(*[time_table(workloads, direction) for direction in directions], workload_table(workloads), sep="\n\n")
    if args.chart:
        args.chart.write_text(chart(workloads, directions, machine["gpu"]))


if __name__ == "__main__":
    main()
