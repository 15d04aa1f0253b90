"""run and bench."""

import numpy as np
import pytest

FILES = ["--q", "q.npy", "--k", "k.npy", "--v", "v.npy", "--device", "cpu"]


def save_operands(dtype, q_len=70):
    rng = np.random.default_rng(0)
    shapes = {"q": (2, 4, q_len, 16), "k": (2, 2, 70, 16), "v": (2, 2, 70, 16)}
    operands = [rng.standard_normal(shape).astype(dtype) for shape in shapes.values()]
    for name, operand in zip(shapes, operands, strict=True):
        np.save(f"{name}.npy", operand)
    return operands


def causal_attention(q, k, v, scale):
    k, v = (x.astype(float).repeat(2, 1) for x in (k, v))
    weights = np.exp(scale * q.astype(float) @ k.swapaxes(2, 3)) * np.tri(70)
    return weights @ v / weights.sum(-1, keepdims=True), np.log(weights.sum(-1))


@pytest.mark.parametrize(
    "saved, flags, written, tolerance",
    [
        ("f4", [], "f4", 1e-5),
        ("f8", [], "f4", 1e-5),
        ("f2", [], "f2", 6e-4),
        ("f4", ["--dtype", "fp16"], "f2", 2e-3),
        ("f4", ["--dtype", "bf16"], "f4", 2e-2),
    ],
)
def test_run_matches_numpy_on_files(masklc, saved, flags, written, tolerance):
    wanted, lse = causal_attention(*save_operands(saved), scale=0.5)
    got = masklc.array("run", "causal", *FILES, *flags, "--scale", 0.5, "--lse", "lse.npy")
    assert got.dtype == written
    assert np.linalg.norm(got - wanted) < tolerance * np.linalg.norm(wanted)
    assert np.linalg.norm(np.load("lse.npy") - lse) < tolerance * np.linalg.norm(lse)


def test_backward_is_verified_and_timed(masklc):
    program = ["causal", "--score", "score + slope[h] * (kv - q)", "--bind", "slope=[0.1, 0.02]", "--gradient", "slope"]
    flags = [*program, "--len", 150, "--heads", 2, "--head-dim", 16, "--dropout", 0.2, "--backward", "--device", "cpu"]
    errors = masklc.json("run", *flags, "--verify")["verify_gradients"]["errors"]
    assert len(errors) == 4 and 0 < min(errors.values()) <= max(errors.values()) < 2e-5
    assert masklc.json("bench", *flags)["backward_ms"] > 0


def test_files_that_do_not_fit_are_refused(masklc):
    q, k, _ = save_operands("f4")
    assert "in the files it is 4" in masklc.error("run", "causal", *FILES, "--heads", 8)
    np.save("k.npy", k[:, :, :9])
    assert "[2, 2, 9, 16]" in masklc.error("run", "causal", *FILES)
    np.save("k.npy", k.astype("f2"))
    assert "--dtype" in masklc.error("run", "causal", *FILES)
    np.save("q.npy", q[0])
    assert "[batch, heads, length, dim]" in masklc.error("run", "causal", *FILES)


def test_random_input_is_standard_normal_and_seeded(masklc):
    words = ["run", "q == kv", "--len", "1k", "--device", "cpu"]  # each query copies its own value
    values = masklc.array(*words)
    assert [values.mean(), values.var(), (values**4).mean()] == pytest.approx([0, 1, 3], abs=0.06)
    assert np.array_equal(masklc.array(*words), values)
    assert abs(np.corrcoef(masklc.array(*words, "--seed", 1).ravel(), values.ravel())[0, 1]) < 0.02


@pytest.mark.parametrize("dtype, bound", [("bf16", 4e-3), ("fp16", 6e-4), ("fp32", 1e-5)])
def test_verify_applies_the_bound_of_the_dtype(masklc, dtype, bound):
    words = ["run", "q > kv", "--score", "softcap(score, c)", "--bind", "c=5.0", "--len", 129, "--heads", 2]
    report = masklc.json(*words, "--dtype", dtype, "--verify")
    assert report["empty_rows"] == 2
    assert report["verify"]["bound"] == bound and report["verify"]["rows_per_head"] == 129
    assert 0 < report["verify"]["error"] < bound


def test_a_failed_verification_exits_with_1_and_still_reports(masklc):
    words = ["run", "causal", "--len", 200, "--dtype", "bf16", "--verify-rows", 5, "--tolerance", 1e-6]
    report = masklc.json(*words, status=1)
    assert not report["verify"]["passed"] and report["verify"]["rows_per_head"] == 5
    assert "differs from float64" in report["error"]["message"]


def test_a_forgotten_offset_is_refused(masklc):
    *_, v = save_operands("f4", q_len=1)
    assert "--q-offset end" in masklc.error("run", "causal", *FILES)
    assert not masklc("run", "causal", *FILES, "--q-offset", 0, "--verify", "-o", "out.npy").stderr
    assert np.allclose(np.load("out.npy"), v[:, :, :1].repeat(2, 1))
    assert not masklc("run", "kv < 5", *FILES).stderr


def test_bench_counts_kept_pairs_and_gives_their_rate(masklc):
    words = ["bench", "window(w) # s", "--bind", "w=100", "--score", "score + s * (kv - q)", "--bind", "s=0.1"]
    report = masklc.json(*words, "--len", 500, "--batch", 2, "--heads", 4, "--kv-heads", 2, "--head-dim", 64)
    assert report["kept_pairs"] == 8 * np.minimum(np.arange(1, 501), 100).sum()
    assert report["tflops"] == pytest.approx(4 * 64 * report["kept_pairs"] / report["kernel_ms"] / 1e9)
    assert report["compilations"] > 0 and report["first_result_ms"] > 0


def test_planning_alone_needs_no_tensors(masklc):
    report = masklc.json("bench", "causal", "--plan-only", "--len", "16k", "--batch", "1k", "--heads", "1k")
    assert report["plan_ms"] > 0 and "kernel_ms" not in report
