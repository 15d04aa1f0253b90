"""Finds the NVRTC that NVIDIA's wheels install, which is the one that torch ships."""

import importlib.util
import os


def directories() -> list[str]:
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    candidates = (os.path.join(root, wheel, "lib") for root in roots for wheel in ("cu13", "cuda_nvrtc"))
    return [directory for directory in candidates if os.path.isdir(directory)]
