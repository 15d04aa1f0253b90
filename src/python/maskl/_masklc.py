"""The masklc command: runs the program that the package carries."""

import os
import sys

from maskl import _nvrtc


def main() -> None:
    program = os.path.join(os.path.dirname(__file__), "bin", "masklc")
    searched = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *_nvrtc.directories()])
    os.execve(program, ["masklc", *sys.argv[1:]], {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(searched)})
