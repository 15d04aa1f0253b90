"""Turns the JSON of gpu.py into Markdown tables, which it prints, and an SVG chart.

Several files are merged, and a later figure replaces an earlier one. SDPA's figure is that of its best back end. The
floor is the longer of the kept pairs' operations and the bytes that must move, at the peaks of the card's data sheet.
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from gpu_chart import DIRECTIONS, TITLES, Row, chart

Workloads = dict[str, dict[str, Any]]

PEAKS = {"NVIDIA H100 80GB HBM3": (989, 3.35), "NVIDIA H200": (989, 4.8)}  # dense 16-bit TFLOP/s, and TB/s


def merge(runs: list[dict[str, Any]]) -> Workloads:
    merged: Workloads = {}
    for run in runs:
        for name, record in run["workloads"].items():
            results = merged.get(name, {}).get("results", {})
            for contender, directions in record.get("results", {}).items():
                results[contender] = results.get(contender, {}) | directions
            merged[name] = merged.get(name, {}) | record | {"results": results}
    return merged


def row_of(name: str, record: dict[str, Any], peaks: tuple[float, float]) -> Row:
    row = Row(name, record.get("kind") or "Others", {}, {})
    if not record["results"]:
        row.ms["maskl", "forward"] = None
    for contender, directions in record["results"].items():
        for direction, result in directions.items():
            key = contender.split(".")[0], direction
            row.ms[key] = min(filter(None, [row.ms.get(key), result.get("ms")]), default=None)
            if work := record["work"].get(direction):
                row.floor[direction] = max(work["operations"] / peaks[0], work["bytes"] / peaks[1]) / 1e9
    return row


def markdown(header: list[str], rows: list[list[str]], alignment: str) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (header, *rows)]
    lines.insert(1, "|---|" + f"{alignment}|" * (len(header) - 1))
    return "\n".join(lines)


def time_table(rows: list[Row]) -> str:
    def cell(row: Row, contender: str, direction: str) -> str:
        ms = row.floor.get(direction, 0) if contender == "floor" else row.ms.get((contender, direction), 0)
        return "failed" if ms is None else f"{ms:#.3g}".rstrip(".") if ms else ""

    titles = TITLES | {"floor": "Floor"}
    columns = [*[(contender, direction) for direction in DIRECTIONS for contender in titles], ("maskl", "plan")]
    header = [f"MaskL {direction}" if contender == "maskl" else titles[contender] for contender, direction in columns]
    lines = [[f"`{row.name}`", *[cell(row, *column) for column in columns]] for row in rows]
    return markdown(["ms", *header], lines, "--:")


def summary(rows: list[Row]) -> str:
    lines = []
    for direction in DIRECTIONS:
        for others, title in [
            (["sdpa"], "SDPA"),
            (["flex"], "FlexAttention"),
            (["sdpa", "flex"], "the better of them"),
        ]:
            if found := [each for row in rows if (each := row.speed_up(direction, others))]:
                lines.append(
                    f"- {direction.title()} is {geometric_mean(found):.1f} times as fast as {title}, in the geometric "
                    f"mean of {len(found)} workloads, and slower on {sum(each < 1 for each in found)}."
                )
    return "\n".join(lines)


def workload_table(workloads: Workloads) -> str:
    rows = []
    for name, record in workloads.items():
        if "density" in record:
            programs = "; ".join(f"`{record[part]}`" for part in ("mask", "score") if record[part])
            sizes = ["{batch} x {length:,} x {kv_len:,}", "{heads}/{kv_heads} x {dim}", "{dtype}", "{density:.1%}"]
            rows.append([f"`{name}`", programs, *[each.format(**record) for each in sizes]])
    return markdown(
        ["Workload", "Mask and score", "Batch x queries x keys", "Heads x dim", "Keys", "Kept"], rows, "---"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="where to write the chart")
    parser.add_argument("--peaks", type=float, nargs=2, metavar=("TFLOP/S", "TB/S"), help="for another card")
    args = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in args.runs]
    machine = next((run["machine"] for run in runs if run.get("machine")), None)
    if machine is None:
        raise SystemExit("There are no results")
    peaks = args.peaks or PEAKS.get(machine["gpu"])
    if peaks is None:
        raise SystemExit(f"The floor needs the --peaks of an {machine['gpu']}")

    workloads = merge(runs)
    rows = [row_of(name, record, peaks) for name, record in workloads.items()]
    cudnn = f"{machine['cudnn'] // 10000}.{machine['cudnn'] // 100 % 100}"
    print(f"One {machine['gpu']}, with PyTorch {machine['torch']} and cuDNN {cudnn}.", end=" ")
    print(f"The floor is at {peaks[0]:g} TFLOP/s and {peaks[1]:g} TB/s.", end="\n\n")
    print(time_table(rows), summary(rows), workload_table(workloads), sep="\n\n")
    if args.chart:
        args.chart.write_text(chart(rows, machine["gpu"]))


if __name__ == "__main__":
    main()
