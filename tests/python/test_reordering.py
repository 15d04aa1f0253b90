"""A traced mod reaches the compiler as other text than a person would write, and must get the same order of tokens."""

import json
import subprocess
from pathlib import Path

import maskl
import numpy as np
import pytest
import torch

SIDE, REACH, STEP = 256, 8, 8
CLUSTER = torch.randint(0, 40, (SIDE * SIDE,), generator=torch.Generator().manual_seed(0))


def image(b, h, q, kv):
    def place(i):
        return torch.div(i, SIDE, rounding_mode="floor"), torch.remainder(i, SIDE)

    (q_y, q_x), (kv_y, kv_x) = place(q), place(kv)
    return ((q_y.clamp(REACH, SIDE - 1 - REACH) - kv_y).abs() <= REACH) & (
        (q_x.clamp(REACH, SIDE - 1 - REACH) - kv_x).abs() <= REACH
    )


def dilated(b, h, q, kv):
    distance = q - kv
    return (distance >= 0) & (distance < 8192) & (distance % STEP == 0)


def clusters(b, h, q, kv):
    return torch.eq(CLUSTER[kv], CLUSTER[q])


def schedule_of(folder, text, params):
    flags = ["--len", str(SIDE * SIDE), "--heads", "8", "--head-dim", "64", "--backward", "--json"]
    for name, value in params.items():
        if isinstance(value, torch.Tensor):
            np.save(folder / f"{name}.npy", value.numpy())
        flags += ["--bind", f"{name}={folder / name}.npy" if isinstance(value, torch.Tensor) else f"{name}={value}"]
    masklc = Path(maskl.__file__).parent / "bin/masklc"
    report = json.loads(subprocess.run([masklc, "explain", text, *flags], capture_output=True, check=True).stdout)
    return [(part["kernel"], part["rows"], part["keys"]) for part in report["parts"]]


@pytest.mark.parametrize(
    ("mod", "text", "params", "order"),
    [
        (image, "neighbourhood2d(256, 256, 17, 1, 1)", {}, "in a lattice of 256 x 256"),
        (dilated, "window(8192) && q % 8 == kv % 8", {}, "dilated by 8"),
        (clusters, "id[q] == id[kv]", {"id": CLUSTER}, "groups"),
    ],
)
def test_a_traced_mod_gets_the_schedule_of_its_text(tmp_path, mod, text, params, order):
    written = schedule_of(tmp_path, text, params)
    assert all(order in rows for _, rows, _ in written)
    assert schedule_of(tmp_path, *maskl.trace(mod, "cpu")) == written
