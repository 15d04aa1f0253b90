"""Runs clang-tidy on C and C++ sources and on device code (.cuh), many at a time.

Nearly all of clang-tidy's time goes to the standard library's and other libraries' headers. So sources that are
compiled alike are joined into one translation unit, which reads those headers once. Joining can itself cause errors,
where two files use one private name, so only what a file gets when it is checked alone counts as a finding.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Recipe:
    """What the sources of one unit must share."""

    flags: tuple[str, ...]
    directory: str
    config: Path
    suffix: str
    target: str


def nearest_config(source: Path) -> Path:
    return next(config for folder in source.parents if (config := folder / ".clang-tidy").exists())


def recipes(build: Path) -> dict[Path, Recipe]:
    found: dict[Path, Recipe] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        output = words.index("-o")
        # The optimisation level means nothing here, and clang-tidy is not to repeat the compiler's warnings, nor can it
        # read GCC's precompiled headers.
        ignored = r"-O|-W(?!p,)|-include$|.*/cmake_pch\.hxx$"
        flags = tuple(word for word in words[1:output] if not re.match(ignored, word))
        source = Path(entry["file"]).resolve()
        if source.is_relative_to(Path.cwd()):
            target = words[output + 1].partition(".dir/")[0]
            found[source] = Recipe(flags, entry["directory"], nearest_config(source), source.suffix, target)
    return found


def device_recipe(source: Path) -> Recipe:
    kernels, builtins = Path("kernels").resolve(), Path(__file__).resolve().with_name("nvrtc_builtins.h")
    language = ("-xcuda", "-std=c++20", "--cuda-device-only", "--cuda-gpu-arch=sm_80", "-nocudainc", "-nocudalib")
    return Recipe((*language, f"-I{kernels}", f"-include{builtins}"), ".", nearest_config(source), ".cu", "kernels")


def run_tidy(*words: str | Path, directory: str | None = None) -> str:
    """What clang-tidy complains of, or nothing."""
    done = subprocess.run(["clang-tidy", "--quiet", *words], cwd=directory, capture_output=True, text=True)
    return (done.stdout or done.stderr or "clang-tidy failed\n") if done.returncode else ""


def check_joined(recipe: Recipe, sources: list[Path]) -> str:
    # clang-tidy takes its settings from the folder of the unit, so the unit appears to lie beside them.
    with tempfile.TemporaryDirectory() as scratch:
        unit, overlay = Path(scratch, "unit"), Path(scratch, "overlay.json")
        unit.write_text("".join(f'#include "{source}"  // NOLINT\n' for source in sources))
        name = recipe.config.with_name("joined" + recipe.suffix)
        file = {"name": str(name), "type": "file", "external-contents": str(unit)}
        overlay.write_text(json.dumps({"version": 0, "use-external-names": False, "roots": [file]}))
        return run_tidy(f"--vfsoverlay={overlay}", name, "--", *recipe.flags, "-w", directory=recipe.directory)


def check(recipe: Recipe, sources: list[Path]) -> list[str]:
    """The findings in `sources`."""
    if not sources:
        return []
    complaints = check_joined(recipe, sources)
    if not complaints or len(sources) == 1:
        return [complaints] if complaints else []
    named = {Path(recipe.directory, name).resolve() for name in re.findall(r"(?m)^(.+?):\d+:\d+: error:", complaints)}
    suspects = [source for source in sources if source in named]
    if not suspects and "[clang-diagnostic-error]" not in complaints:
        return [complaints]  # They are all in headers.
    if len(suspects) in (0, len(sources)):
        suspects = sources[: len(sources) // 2]
    return check(recipe, suspects) + check(recipe, [source for source in sources if source not in suspects])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that holds compile_commands.json")
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()

    known = recipes(args.build)
    groups: dict[Recipe, list[Path]] = defaultdict(list)
    unbuilt: list[tuple[Recipe, list[Path]]] = []
    for source in sorted(source.resolve() for source in args.sources):
        recipe = device_recipe(source) if source.suffix == ".cuh" else known.get(source)
        if recipe:
            groups[recipe].append(source)
        else:  # This build leaves it out, so it borrows a neighbour's flags.
            neighbour = max(known, key=lambda other: len(os.path.commonpath([other, source])))
            unbuilt.append((known[neighbour], [source]))

    with ThreadPoolExecutor(args.jobs) as pool:
        units = sorted([*groups.items(), *unbuilt], key=lambda unit: -len(unit[1]))
        findings = [finding for job in [pool.submit(check, *unit) for unit in units] for finding in job.result()]
    sys.stdout.writelines(dict.fromkeys(findings))
    print(f"clang-tidy checked {len(args.sources)} files: {'FAILED' if findings else 'no findings'}")
    return int(bool(findings))


if __name__ == "__main__":
    raise SystemExit(main())
