"""eval, blocks and show."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest


def png_shades(path):
    """The palette index of each pixel."""
    data, chunks = Path(path).read_bytes(), {}
    assert data[:8] == b"\x89PNG\r\n\x1a\n"
    at = 8
    while at < len(data):
        (size,) = struct.unpack_from(">I", data, at)
        body = data[at + 4 : at + 8 + size]
        assert struct.unpack_from(">I", data, at + 8 + size) == (zlib.crc32(body),)
        chunks[body[:4]] = body[4:]
        at += size + 12
    width, height = struct.unpack_from(">II", chunks[b"IHDR"])
    return np.frombuffer(zlib.decompress(chunks[b"IDAT"]), np.uint8).reshape(height, width + 1)[:, 1:]


@pytest.mark.parametrize("shift", ["0", "b", "h", "3 * b - h"])
def test_eval_writes_every_plane_of_the_mask(masklc, shift):
    b, h, q, kv = np.indices((2, 3, 7, 5))
    wanted = q + eval(shift, {"b": b, "h": h}) >= kv
    words = ["eval", f"q + {shift} >= kv", "--batch", 2, "--heads", 3, "--q-len", 7, "--kv-len", 5, "--q-offset", 0]
    got = masklc.array(*words)
    assert got.dtype == bool and np.array_equal(got, wanted)
    assert masklc.json(*words)["kept"] == wanted.sum()


def test_eval_prints_a_small_mask(masklc):
    assert masklc("eval", "window(2)", "--len", 3).stdout.startswith("100\n110\n011\n")


def test_eval_refuses_a_dense_million(masklc):
    assert "masklc blocks" in masklc.error("eval", "causal", "--len", "1M", "-o", "mask.npy")


@pytest.mark.parametrize(
    "flags, kept",
    [
        (["--q-offset", 2], [3, 3]),
        (["--q-offset", "end"], [6, 6]),
        (["--q-offset", "[1,4]"], [2, 5]),
        (["--q-offset", 0, "--kv-offset", -3], [4, 4]),
    ],
)
def test_offsets_move_positions(masklc, flags, kept):
    mask = masklc.array("eval", "causal", "--batch", 2, "--q-len", 1, "--kv-len", 6, *flags)
    assert mask.sum((1, 2, 3)).tolist() == kept


def test_blocks_match_the_dense_mask(masklc):
    words = ["window(40) || kv < 30 * h", "--batch", 2, "--heads", 2, "--len", 100]
    dense = masklc.array("eval", *words)
    any_kept, all_kept = (
        op.reduceat(op.reduceat(dense, range(0, 100, 16), 2), range(0, 100, 24), 3)
        for op in (np.logical_or, np.logical_and)
    )
    wanted = any_kept.astype(np.uint8) + all_kept
    got = masklc.array("blocks", *words, "--block", "16x24")
    assert got.dtype == np.uint8 and np.array_equal(got, wanted)
    counts = masklc.json("blocks", *words, "--block", "16x24")
    assert [counts[kind] for kind in ("empty", "partial", "full")] == np.bincount(wanted.ravel()).tolist()


def test_blocks_counts_the_tiles_that_no_proof_decides(masklc):
    assert masklc.json("blocks", "causal", "--len", "2k")["evaluated"] <= 16
    assert masklc.json("blocks", "hash(q, kv) % 2 == 0", "--len", 512, "--heads", 2)["evaluated"] == 32


def test_a_read_out_of_range_is_refused_unless_it_is_trusted(masklc):
    words = ["eval", "t[q + 1] > kv", "--bind", "t=[1,2,3]", "--len", 3]
    assert masklc.json(*words, "--trust-reads")["kept"] == 5
    assert "index 3 is out of range" in masklc.error(*words)
    assert "index 3 is out of range" in masklc.error(*words, "--check-reads")


def test_show_draws_a_small_mask_pair_by_pair(masklc):
    assert masklc("show", "window(2)", "--len", 3).stdout.startswith("██····\n████··\n··████\n")


def test_show_draws_the_chosen_sequence_and_head(masklc):
    assert masklc("show", "kv == 2 * b + h", "--len", 4, "--sequence", 1, "--head", 1).stdout.startswith("······██\n")


def test_a_png_holds_the_mask(masklc):
    masklc("show", "causal", "--len", 16, "--size", 64, "-o", "mask.png")
    assert np.array_equal(png_shades("mask.png") > 0, np.tri(16, dtype=bool).repeat(4, 0).repeat(4, 1))


def test_a_thin_window_still_shows_at_a_million_tokens(masklc):
    report = masklc.json("show", "window(100)", "--len", "1M", "--size", 128, "-o", "mask.png")
    shades = png_shades("mask.png")
    assert shades.diagonal().all() and not np.triu(shades, 1).any() and not np.tril(shades, -2).any()
    assert report["density"] == pytest.approx(100 / 2**20, rel=0.1)
    assert report["tiles_skipped"] == 1 - (2 * 8192 - 1) / 8192**2


def test_sampled_density_respects_lengths_and_offsets(masklc):
    mask = "(kv - kv_offset) % 8 == 0 && q - q_offset < q_len // 2 && kv < kv_len"
    report = masklc.json("show", mask, "--len", "4k", "--q-offset", 5, "--kv-offset", 1024)
    assert report["density"] == pytest.approx(1 / 8 * 1 / 2 * 3 / 4)
