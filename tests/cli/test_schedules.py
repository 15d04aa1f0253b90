"""explain, and the layouts that it shares with bench and emit."""

import numpy as np
import pytest

Q_LENS, KV_LENS = [1, 300, 0, 2], [700, 340, 9, 130]
STEP = ["--q-lens", Q_LENS, "--kv-lens", KV_LENS, "--q-offset", "end", "--heads", 4, "--kv-heads", 2, "--head-dim", 64]
LAYOUTS = [
    [],
    ["--layout", "packed"],
    ["--q-layout", "packed"],
    ["--page-size", 7, "--e4m3", "--sinks"],
    ["--layout", "paged", "--q-layout", "contiguous", "--batch-invariant", "--value-dim", 32],
]


def window(q_len, kv_len, size=100):
    distance = np.arange(kv_len - q_len, kv_len)[:, None] - np.arange(kv_len)
    return (distance >= 0) & (distance < size)


def assert_counts(part, planes):
    rows, columns = part["tile"]
    tiles = [
        plane[top : top + rows, left : left + columns]
        for plane in planes
        for top in range(0, plane.shape[0], rows)
        for left in range(0, plane.shape[1], columns)
    ]
    visited = [tile.size for tile in tiles if tile.any()]
    kept = sum(plane.sum() for plane in planes)
    assert (part["visited_tiles"], part["kept_pairs"], part["kept_is_exact"]) == (len(visited), kept, True)
    assert part["kept_share"] == pytest.approx(kept / sum(visited))
    assert part["within_sequences"] == pytest.approx(np.mean(visited) / (rows * columns))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_explain_counts_what_the_visited_tiles_keep(masklc, arch):
    flags = ["--bind", "w=[50, 333]", "--len", 700, "--batch", 3, "--heads", 2, "--backward", "--arch", arch]
    report = masklc.json("explain", "window(w[h])", *flags)
    assert report["arch"] == arch and [part["pass"] for part in report["parts"]] == ["forward", "backward"]
    assert ("Hopper" in report["parts"][0]["kernel"]) == (arch == "sm_90a")
    for part in report["parts"]:
        assert_counts(part, 3 * [window(700, 700, 50), window(700, 700, 333)])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_part_is_judged_on_its_own_sequences(masklc, layout):
    parts = masklc.json("explain", "window(100) && kv < kv_len", *STEP, *layout)["parts"]
    assert sorted(n for part in parts for n in range(part["queries"][0], part["queries"][1] + 1)) == [*range(1, 301)]
    for part in parts:
        fewest, most = part["queries"]
        assert_counts(part, 4 * [window(n, m) for n, m in zip(Q_LENS, KV_LENS, strict=True) if fewest <= n <= most])


def test_packed_tokens_keep_their_places_when_pairs_are_counted(masklc):
    doc = np.arange(330) // 70
    np.save("doc.npy", doc)
    mask = "causal && doc[q_start + q] == doc[kv_start + kv]"
    parts = masklc.json("explain", mask, "--bind", "doc=doc.npy", "--lens", "130,200", "--layout", "packed")["parts"]
    assert_counts(parts[0], [np.tril(ids[:, None] == ids) for ids in (doc[:130], doc[130:])])


def test_explain_shows_split_kv_and_that_batch_invariance_forgoes_it(masklc):
    words = ["explain", "true", "--q-len", 1, "--kv-len", "32k", "--heads", 8, "--kv-heads", 2, "--page-size", 16]
    (free,), (invariant,) = (masklc.json(*words, *flags)["parts"] for flags in ([], ["--batch-invariant"]))
    assert free["split"] > 1 and "pages" in free["keys"] and free["rivals"] and "cheapest" in free["reason"]
    assert invariant["split"] == 1 and invariant["expected_us"] > free["expected_us"]


def test_explain_classifies_the_scores_reads(masklc):
    reads = masklc.json("explain", "causal", "--score", "score + a[kv] + t[q - kv]", "--len", 256)["reads"]
    assert sorted(reads) == ["a[kv]: a vector by key", "t[q - kv]: by diagonal"]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_bench_runs_every_layout(masklc, layout):
    report = masklc.json("bench", "window(100)", *STEP, *layout)
    assert report["kept_pairs"] == 4 * sum(window(n, m).sum() for n, m in zip(Q_LENS, KV_LENS, strict=True))
    assert (report["kv_dtype"] == "e4m3") == ("--e4m3" in layout)


def test_bench_times_packed_backward(masklc):
    report = masklc.json("bench", "causal", "--lens", "5,40", "--layout", "packed", "--head-dim", 16, "--backward")
    assert report["q_shape"] == [45, 1, 16] and report["backward_ms"] > 0


def test_emit_follows_the_cache(masklc):
    caches = [[], ["--page-size", 16], ["--e4m3"], ["--layout", "paged", "--e4m3"]]
    assert len({masklc("emit", "cuda", "causal", *flags).stdout for flags in caches}) == len(caches)


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--lens", "4,5", "--batch", 3], "3 sequences"),
        (["--lens", "4,9", "--len", 8], "room for 8"),
        (["--lens", "4,-1"], "from 0"),
        (["--lens", "4.5,1"], "int32 or int64"),
        (["--q-lens", "1,2", "--kv-lens", "30,2"], "q_offset"),
        (["--page-size", 16, "--backward"], "paged"),
    ],
)
def test_layouts_that_do_not_fit_are_refused(masklc, flags, cause):
    assert cause in masklc.error("explain", "causal", *flags)
