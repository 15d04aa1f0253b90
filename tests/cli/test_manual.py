"""The commands in the README and the manual run, and print what those pages say.

In a `console` block, commands follow "$ ", and "..." in their output stands for any text.
"""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from test_masks import png_shades

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
PAGES_RUN = [ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in ("masklc", "training", "gpu"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def shell(masklc, script):
    path = f"{masklc.program.parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    return subprocess.run(["bash", "-ec", script], env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("page", PAGES_RUN, ids=lambda page: page.name)
def test_examples_print_what_the_page_says(masklc, page):
    examples = [example for block in blocks(page, "console") for example in re.split(r"(?m)^\$ ", block)[1:]]
    assert examples
    for example in examples:
        command, wanted = re.split(r"(?<!\\)\n", example, maxsplit=1)
        done = shell(masklc, command)
        assert (done.returncode != 0) == wanted.startswith("masklc: error"), done.stderr
        got = done.stderr if done.returncode else done.stdout
        assert re.fullmatch(re.escape(wanted).replace(re.escape("..."), ".*"), got, re.DOTALL), f"{command}\n{got}"


def test_the_gallery_shows_what_its_commands_draw(masklc):
    done = shell(masklc, "".join(blocks(ROOT / "docs" / "gallery.md", "sh")))
    assert done.returncode == 0, done.stderr
    kept = sorted((ROOT / "docs" / "gallery").iterdir())
    assert [picture.name for picture in kept] == sorted(picture.name for picture in Path().glob("*.png"))
    for picture in kept:
        assert np.array_equal(png_shades(picture), png_shades(picture.name)), picture.name


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
