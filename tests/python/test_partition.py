"""The parts of context parallelism that need no process group."""

import json
import pickle
import subprocess
from pathlib import Path

import maskl
import numpy as np
import pytest
import torch
from maskl.experimental import distributed
from maskl.experimental.distributed._relocate import relocate
from support import raises

DOCUMENTS = "causal && doc[q] == doc[kv]"


def documents(length, median, sigma, seed=0):
    sizes = np.ceil(np.random.default_rng(seed).lognormal(np.log(median), sigma, length))
    return {"doc": np.searchsorted(sizes.cumsum(), np.arange(length), "right")}


def kept_blocks(mask, params, q_len, kv_len, block_size, batch=1, heads=1):
    q, k = (np.broadcast_to(np.float16(0), (batch, heads, length, 64)) for length in (q_len, kv_len))
    return maskl.compile(mask).block_mask(q, k, params=params, block_size=block_size).blocks != 0


@pytest.mark.parametrize(
    ("mask", "params", "most_received"),
    [("causal", {}, 0.751), ("window(4096)", {}, 0.005), (DOCUMENTS, documents(1 << 20, 1000, 2), 0.1)],
    ids=["causal", "window", "documents"],
)
def test_64_ranks_share_a_million_tokens_evenly(mask, params, most_received):
    part = distributed.partition(mask, 1 << 20, 64, params=params)
    assert part.imbalance <= 1.03
    assert np.bincount(part.owners).tolist() == [128] * 64
    assert part.received.sum() <= most_received * 63 * part.length


def test_a_partition_is_true_to_the_block_mask():
    random = np.random.default_rng(0)
    mask = "layout[b, h, q // 8, kv // 8]"
    for _ in range(100):
        length, ranks, size = (int(random.integers(1, most)) for most in (400, 12, 40))
        params = {"layout": random.random((2, 3, 50, 50)) < random.random((50, 1)) ** 4 / 3}
        part = distributed.partition(mask, length, ranks, params=params, batch=2, heads=3, block_size=size)
        kept = kept_blocks(mask, params, length, length, size, 2, 3)
        assert np.ptp(np.bincount(part.owners, minlength=ranks)) <= 1
        assert sorted(torch.cat([part.positions(rank) for rank in range(ranks)]).tolist()) == list(range(length))
        for rank in range(ranks):
            assert part.work[rank] == kept[:, :, part.owners == rank].sum()
            assert np.array_equal(part.needs[rank], kept[:, :, part.owners == rank].any((0, 1, 2)))


def test_any_number_of_ranks_is_balanced():
    for ranks in range(1, 14):
        params = documents(30_000, 300, 1.5, seed=ranks)
        assert distributed.partition(DOCUMENTS, 30_000, ranks, params=params, block_size=16).imbalance <= 1.03


def test_one_long_document_among_short_ones_is_balanced():
    doc = np.repeat(np.arange(1301), [60] * 300 + [6000] + [60] * 1000)
    assert distributed.partition(DOCUMENTS, len(doc), 64, params={"doc": doc}, block_size=16).imbalance <= 1.03


def test_tolerance_trades_balance_for_traffic():
    strict, loose = (distributed.partition("window(4096)", 32768, 4, tolerance=each) for each in (0.01, 0.3))
    assert strict.imbalance <= 1.01 < loose.imbalance <= 1.3
    assert loose.received.sum() == 3 * 4096 < strict.received.sum()


def test_an_empty_sequence_or_mask_is_balanced():
    for part in (distributed.partition("causal", 0, 3), distributed.partition("false", 1000, 3)):
        assert (part.imbalance, part.received.tolist()) == (1, [0, 0, 0])


def test_a_partition_copies_its_parameters_and_can_be_pickled(device):
    doc = torch.arange(1000, device=device) // 300
    part = distributed.partition(DOCUMENTS, 1000, 3, params={"doc": doc})
    doc.zero_()
    again = pickle.loads(pickle.dumps(part))
    assert np.array_equal(again.owners, part.owners)
    assert again._params["doc"].max() == 3


@pytest.mark.parametrize(
    ("code", "message", "arguments", "keywords"),
    [
        ("argument", "length must be an int", ("causal", -1, 2), {}),
        ("argument", "ranks must be an int", ("causal", 10, 0), {}),
        ("argument", "block_size must be an int", ("causal", 10, 2), {"block_size": 1.5}),
        ("argument", "tolerance must be", ("causal", 10, 2), {"tolerance": float("nan")}),
        ("argument", "reads b, so its partition needs batch=", ("kv < b", 10, 2), {}),
        ("argument", "reads num_heads, so its partition needs heads=", ("kv < num_heads", 10, 2), {}),
        ("argument", "params must be a dict", ("causal", 10, 2), {"params": [1]}),
        ("binding", "runs from 0 to 9", (DOCUMENTS, 10, 2), {"params": {"doc": torch.zeros(5)}}),
        ("syntax", "mask:1:", ("q >=", 10, 2), {}),
    ],
)
def test_bad_arguments_are_refused(code, message, arguments, keywords):
    with raises(code, message):
        distributed.partition(*arguments, **keywords)


def relocated(mask, params, rows, columns, length):
    text = relocate(mask, frozenset(params), None, frozenset())
    places = {text.q_positions: rows.astype(np.int32), text.kv_positions: columns.astype(np.int32)}
    return text.mask, {**params, **places, text.length: length}


@pytest.mark.parametrize(
    ("mask", "params"),
    [
        ("window(9) || band(-20, 30) || (chunk(7) && prefix(50))", {}),
        ("q_idx + kv_idx < q_len + q_offset + kv_start && kv > kv_len // 3;", {}),
        ("causal[q] || prefix(causal[kv])", {"causal": np.arange(100) % 3 == 0}),
        ("def window(q_) = q_ < kv; let causal = !causal; causal && window(seq) # q \u2265 kv", {"seq": 30}),
        ("shard0_q + q < shard1_length * kv", {"shard0_q": 1.5, "shard1_length": 2}),
        ("count(t, 1, q) == segment(s, kv) || kv in s", {"t": np.arange(100) % 30, "s": np.array([0, 10, 55])}),
    ],
    ids=["prelude", "built-in names", "a bound causal", "definitions", "names like ours", "rows"],
)
def test_scattered_tokens_keep_their_positions(mask, params):
    rows, columns = (np.flatnonzero(np.random.default_rng(seed).random(100) < 0.5) for seed in (0, 1))
    expected = kept_blocks(mask, params, 100, 100, 1)[0, 0][rows][:, columns]
    assert 0 < expected.mean() < 1
    assert np.array_equal(kept_blocks(*relocated(mask, params, rows, columns, 100), *expected.shape, 1)[0, 0], expected)


@pytest.mark.parametrize("mask", ["window(1000) || kv < 4", DOCUMENTS, "hash(q // 64, kv // 64) % 50 == 0"])
def test_the_prover_decides_a_ranks_tiles(mask, tmp_path):
    params = documents(16384, 2000, 0.8) if mask == DOCUMENTS else {}
    part = distributed.partition(mask, 16384, 4, params=params)
    rows, columns = part.positions(1).numpy(), np.flatnonzero(part.needs[1].repeat(128))
    text, params = relocated(mask, params, rows, columns, part.length)
    flags = ["--json", "--device=cpu", f"--q-len={len(rows)}", f"--kv-len={len(columns)}"]
    for name, value in params.items():
        np.save(tmp_path / f"{name}.npy", value)
        flags += ["--bind", f"{name}={tmp_path / name}.npy"]
    masklc = Path(maskl.__file__).parent / "bin/masklc"
    report = json.loads(subprocess.run([masklc, "blocks", text, *flags], capture_output=True, check=True).stdout)
    assert 0 < report["evaluated"] == report["partial"]
