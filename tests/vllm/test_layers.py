"""vLLM's own attention layers and MaskL's builder, without an engine, against dense attention in float64."""

import contextlib
import itertools
import logging
import re
from types import SimpleNamespace

import maskl
import numpy as np
import pytest
import torch
import transformers
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, CrossAttention, MLAAttention
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata

DEVICE = torch.device(current_platform.device_type)
DTYPE, TOLERANCE = (torch.float16, 2e-3) if DEVICE.type == "cuda" else (torch.float32, 1e-5)
HEADS, KV_HEADS, DIM, PAGE, LONGEST = 4, 2, 32, 16, 96
# A decoding request, one that verifies drafts, a later chunk, a whole prompt, and a graph's padding.
Q_LENS, KV_LENS = [1, 3, 19, 25, 0], [50, 33, 90, 25, 0]
STARTS = [0, *itertools.accumulate(Q_LENS)]


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    """Makes vLLM's configuration as `vllm serve` does, from flags."""
    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": HEADS * DIM, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    transformers.LlamaConfig(**sizes, num_hidden_layers=4, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    usual = (
        f"--model {folder} --attention-backend MASKL --dtype {str(DTYPE).removeprefix('torch.')} --enforce-eager "
        f"--skip-tokenizer-init --max-model-len {LONGEST} --max-num-seqs 8 --max-num-batched-tokens {LONGEST} "
        f"--block-size {PAGE} -cc.custom_ops+=none"
    )

    @contextlib.contextmanager
    def configured(flags="", text=None):
        arguments = AsyncEngineArgs.from_cli_args(parser.parse_args(f"{usual} {flags}".split()))
        arguments.additional_config = {} if text is None else {"maskl": text}
        config = arguments.create_engine_config()
        torch.manual_seed(0)
        with set_current_vllm_config(config), set_default_torch_dtype(DTYPE), DEVICE, torch.inference_mode():
            yield config

    return configured


def new_layer(config, index=0, heads=HEADS, kv_heads=KV_HEADS, **arguments):
    return Attention(heads, DIM, 0.2, kv_heads, cache_config=config.cache_config, prefix=f"layers.{index}", **arguments)


def new_builder(config, layer):
    spec = layer.get_kv_cache_config(config).spec
    return layer.attn_backend.get_builder_cls()(spec, [layer.layer_name], config, DEVICE)


class Requests:
    """Shuffled pages, of which every unused slot holds NaN."""

    def __init__(self, **more):
        width = LONGEST // PAGE
        self.table = (torch.randperm(len(KV_LENS) * width) + 1).int().view(-1, width)
        self.pages = self.table.numel() + 1
        positions = [torch.arange(length) for length in KV_LENS]
        self.slots = torch.cat([row[at // PAGE] * PAGE + at % PAGE for row, at in zip(self.table, positions)])  # noqa: B905
        self.common = CommonAttentionMetadata(
            query_start_loc=torch.tensor(STARTS, dtype=torch.int32),
            query_start_loc_cpu=torch.tensor(STARTS, dtype=torch.int32, device="cpu"),
            seq_lens=torch.tensor(KV_LENS, dtype=torch.int32),
            seq_lens_cpu_upper_bound=torch.tensor(KV_LENS, dtype=torch.int32, device="cpu"),
            num_reqs=len(KV_LENS),
            num_actual_tokens=STARTS[-1],
            max_query_len=max(Q_LENS),
            max_seq_len=max(KV_LENS),
            block_table_tensor=self.table,
            slot_mapping=self.slots,
            req_idx=np.arange(len(KV_LENS)),
            **more,
        )

    def empty_cache(self, layer, *shape):
        if layer.kv_cache_dtype.startswith("fp8"):
            return torch.full((self.pages, *shape), 0x7F, dtype=torch.uint8)
        return torch.full((self.pages, *shape), torch.nan)


def dense(q, k, v, keep, change=None, sinks=None, scale=0.2):
    """`keep(b, h, q, kv)` and `change(score, h, q, kv)`, over each request's keys in turn."""
    rows, h = [], torch.arange(q.shape[1])[:, None, None]
    for b, parts in enumerate(zip(q.split(Q_LENS), k.split(KV_LENS), v.split(KV_LENS), strict=True)):
        q_b, k_b, v_b = [each.double().repeat_interleave(q.shape[1] // each.shape[1], 1) for each in parts]
        i, j = torch.arange(KV_LENS[b] - Q_LENS[b], KV_LENS[b])[:, None], torch.arange(KV_LENS[b])
        score = torch.einsum("qhd,khd->hqk", q_b, k_b) * scale
        score = (change(score, h, i, j) if change else score).masked_fill(~keep(b, h, i, j), -torch.inf)
        sink = torch.full((len(h),), -torch.inf) if sinks is None else sinks
        weights = torch.cat([score, sink.double()[:, None, None].expand(-1, Q_LENS[b], 1)], -1).softmax(-1)
        rows.append(torch.einsum("hqk,khd->qhd", weights[..., :-1], v_b))
    return torch.cat(rows)


def run(config, layer, requests, scales=(1.0, 1.0)):
    """Warms up as vLLM does, and runs one step. Gives the output, and q, k and v as the cache rounds them."""
    layer.process_weights_after_loading()
    layer._k_scale, layer._v_scale = [torch.tensor(each, dtype=torch.float32) for each in scales]
    q = torch.randn(LONGEST, layer.num_heads, DIM)  # with rows of padding, as under piecewise graphs
    k, v = torch.randn(2, sum(KV_LENS), layer.num_kv_heads, DIM)
    out = layer.impl.forward(layer, q, None, None, torch.tensor([]), None, torch.empty_like(q))
    plans = layer.impl._layer.engine.plans
    taken = {use: memory.data_ptr() for use, memory in plans._memory.items()}

    cache = requests.empty_cache(layer, layer.num_kv_heads, PAGE, 2 * DIM)
    layer.impl.do_kv_cache_update(layer, k, v, cache, requests.slots.long())
    layer.impl.forward(layer, q, None, None, cache, new_builder(config, layer).build(0, requests.common), out)
    if requests.common.causal is True:
        assert taken == {use: memory.data_ptr() for use, memory in plans._memory.items()}
    if cache.dtype == torch.uint8:
        k, v = [rounded(each, scale.reshape(-1, 1)) for each, scale in ((k, layer._k_scale), (v, layer._v_scale))]
    return out[: STARTS[-1]], (q[: STARTS[-1]], k, v)


def rounded(values, scale):
    return (values.float() / scale).to(torch.float8_e4m3fn).double() * scale


def assert_close(got, expected, tolerance=TOLERANCE):
    assert (got.double() - expected).norm() < tolerance * expected.norm()


def causal(b, h, q, kv):
    return kv <= q


def test_sinks_a_window_a_cap_and_an_fp8_cache(configure):
    with configure("--kv-cache-dtype fp8") as config:
        sinks = torch.randn(HEADS)
        layer = new_layer(config, sinks=sinks, per_layer_sliding_window=20, logits_soft_cap=2.0)
        # The stand-in for vLLM's write on a GPU takes no scale for each head.
        out, qkv = run(config, layer, Requests(), (0.5 if DEVICE.type == "cuda" else [0.5, 0.25], 2.0))
        keep, cap = (lambda b, h, q, kv: (kv <= q) & (q - kv < 20)), (lambda s, *_: 2 * (s / 2).tanh())
        assert_close(out, dense(*qkv, keep, cap, sinks))


def test_alibi_by_the_root_of_the_distance(configure):
    with configure() as config:
        slopes = [0.5, 0.25, 0.125, 0.0625]
        out, qkv = run(config, new_layer(config, alibi_slopes=slopes, use_alibi_sqrt=True), Requests())
        table = torch.tensor(slopes, dtype=torch.float64)
        assert_close(out, dense(*qkv, causal, lambda s, h, q, kv: s - table[h] * (q - kv).abs().double().sqrt()))


@pytest.mark.parametrize("flags", [[1, 0, 0, 1, 0], False])
def test_requests_that_are_not_causal(configure, flags):
    with configure() as config:
        requests = Requests(causal=flags and torch.tensor(flags, dtype=torch.int32))
        out, qkv = run(config, new_layer(config, per_layer_sliding_window=9), requests)
        is_causal = flags or [0] * 5
        assert_close(out, dense(*qkv, lambda b, h, q, kv: ((kv <= q) | (not is_causal[b])) & ((q - kv).abs() < 9)))


@pytest.mark.parametrize("keeps_to_window", [False, True])
def test_the_tokens_of_an_image_see_each_other(configure, keeps_to_window):
    with configure('--hf-overrides {"is_mm_prefix_lm":true}') as config:
        ranges = {0: [(3, 9)], 2: [(60, 80), (84, 88)], 3: [(2, 20)]}
        layer = new_layer(config, per_layer_sliding_window=7, mm_prefix_clamp_sliding_window=keeps_to_window)
        out, qkv = run(config, layer, Requests(mm_req_doc_ranges=ranges))

        def keep(b, h, q, kv):
            kept = (kv <= q) & (q - kv < 7)
            for first, last in ranges.get(b, ()):
                inside = (first <= q) & (q <= last) & (first <= kv) & (kv <= last)
                kept = kept | (inside & ((q - kv < 7) | (not keeps_to_window)))
            return kept

        assert_close(out, dense(*qkv, keep))


def test_chunks_that_vllm_turns_into_requests(configure):
    with configure() as config:
        layer = ChunkedLocalAttention(
            HEADS, DIM, 0.2, 32, KV_HEADS, cache_config=config.cache_config, prefix="layers.0"
        )
        requests = Requests()
        requests.common = requests.common.unpadded(STARTS[-1], 4)  # such layers have no full graphs
        out, qkv = run(config, layer, requests)
        assert_close(out, dense(*qkv, lambda b, h, q, kv: (kv <= q) & (q // 32 == kv // 32)))


def test_cross_attention_sees_the_whole_encoder_whatever_the_operators_mask(configure):
    with configure(text={"mask": "causal"}) as config:
        layer = CrossAttention(HEADS, DIM, 0.2, config.cache_config, num_kv_heads=KV_HEADS, prefix="layers.0")
        lengths = {
            "encoder_seq_lens": torch.tensor(KV_LENS, dtype=torch.int32),
            "encoder_seq_lens_cpu": np.array(KV_LENS),
        }
        requests = Requests(**lengths)
        requests.common.seq_lens = requests.common.seq_lens + 5  # the decoder's own
        out, qkv = run(config, layer, requests)
        assert_close(out, dense(*qkv, lambda b, h, q, kv: kv >= 0))


def test_a_window_that_spares_the_prompt(configure, monkeypatch):
    with configure() as config:
        monkeypatch.setattr(type(config.model_config), "rswa_window", 6)
        prompts = [10, 30, 40, 25, 0]
        out, qkv = run(config, new_layer(config), Requests(rswa_prefix_lens=torch.tensor(prompts, dtype=torch.int32)))
        assert_close(out, dense(*qkv, lambda b, h, q, kv: (kv <= q) & ((kv < prompts[b]) | (q - kv < 6))))


def test_h_is_the_models_head_on_every_rank(configure, monkeypatch, tmp_path):
    np.save(tmp_path / "reach.npy", np.array([3, 8, 15, 40]))
    text = {
        "mask": "window(reach[h])",
        "score": "score + alibi(0.5 * (h + num_kv_heads) / num_heads)",
        "params": {"reach": str(tmp_path / "reach.npy")},
    }
    with configure(text=text) as config:
        config.parallel_config.tensor_parallel_size = 2
        monkeypatch.setattr("maskl.vllm._layer.get_tensor_model_parallel_rank", lambda: 1)
        out, qkv = run(config, new_layer(config, heads=2, kv_heads=1, alibi_slopes=[0.5, 0.25]), Requests())
        reach, slopes = torch.tensor([15, 40]), torch.tensor([0.5 + 0.5, 0.625 + 0.25], dtype=torch.float64)
        keep = lambda b, h, q, kv: (kv <= q) & (q - kv < reach[h])  # noqa: E731
        assert_close(out, dense(*qkv, keep, lambda s, h, q, kv: s - slopes[h] * (q - kv)))


def test_with_batch_invariance_a_request_has_the_same_bits_alone(configure, monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True, raising=False)
    with configure() as config:
        layer, requests = new_layer(config), Requests()
        out, (q, k, v) = run(config, layer, requests)
        cache = requests.empty_cache(layer, KV_HEADS, PAGE, 2 * DIM)
        layer.impl.do_kv_cache_update(layer, k, v, cache, requests.slots.long())
        step = new_builder(config, layer).build(0, requests.common.unpadded(1, 1))
        assert torch.equal(layer.impl.forward(layer, q[:1], None, None, cache, step, torch.empty_like(q[:1])), out[:1])


def test_a_step_that_runs_again_follows_its_lengths(configure):
    """As a draft's does, and on a GPU a replayed graph."""
    with configure() as config:
        layer, requests = new_layer(config), Requests()
        expected, (q, k, v) = run(config, layer, requests)
        cache, out = requests.empty_cache(layer, KV_HEADS, PAGE, 2 * DIM), torch.empty_like(q)
        layer.impl.do_kv_cache_update(layer, k, v, cache, requests.slots.long())
        common, builder = requests.common, new_builder(config, layer)
        common.seq_lens.copy_(torch.tensor(Q_LENS))
        step = builder.build_for_cudagraph_capture(common.replace(max_seq_len=max(Q_LENS)))
        again = lambda: layer.impl.forward(layer, q, None, None, cache, step, out)  # noqa: E731
        again()
        if DEVICE.type == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                again()
            again = graph.replay
        common.seq_lens.copy_(torch.tensor(KV_LENS))
        again()
        assert_close(out, expected.double())


def test_a_bad_request_fails_alone(configure, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    with configure(text={"mask": "causal && seen[kv // 8]", "params": {"seen": [1] * 8}}) as config:
        layer, requests = new_layer(config), Requests()
        out, qkv = run(config, layer, requests)  # the request of 90 keys reads past the table
        is_bad = torch.arange(len(Q_LENS)).repeat_interleave(torch.tensor(Q_LENS)) == 2
        assert out[is_bad].isnan().all()
        assert_close(out[~is_bad], dense(*qkv, causal)[~is_bad])
        new_builder(config, layer).build(0, requests.common)
        assert "seen" in caplog.text


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_mla(configure, is_sparse, cache_dtype):
    rank, nope, rope, value = 64, 32, 16, 32
    with configure(f"--kv-cache-dtype {cache_dtype} --max-num-batched-tokens 64") as config:
        up = torch.nn.Linear(rank, HEADS * (nope + value), bias=False)
        up.forward = lambda rows: (rows @ up.weight.T, None)
        up.quant_method = None
        top = torch.full((64, 12), -1, dtype=torch.int32)
        layer = MLAAttention(
            *(HEADS, 0.2, nope, rope, value, None, rank, up),
            cache_config=config.cache_config,
            prefix="layers.0",
            use_sparse=is_sparse,
            topk_indices_buffer=top,
            prefill_backend_cls=SimpleNamespace,
        )
        layer.process_weights_after_loading()
        layer._k_scale.fill_(0.5)
        requests, q, rows = (
            Requests(),
            torch.randn(STARTS[-1], HEADS, nope + rope),
            torch.randn(sum(KV_LENS), rank + rope),
        )
        out, cache = torch.empty(len(q), HEADS * value), requests.empty_cache(layer, PAGE, rank + rope)
        new = rows[: len(q), :rank], rows[: len(q), None, rank:]  # MaskL reads them from the cache
        layer.forward_impl(q, *new, cache, None, out)
        parts = rows[:, :rank], rows[:, None, rank:]
        layer.impl.do_kv_cache_update(*parts, cache, requests.slots.long(), cache_dtype, layer._k_scale)
        rows = rounded(rows, layer._k_scale) if cache_dtype == "fp8" else rows.double()
        heads = (rows[:, :rank] @ up.weight.double().T).view(len(rows), HEADS, -1)
        k = torch.cat([heads[..., :nope], rows[:, None, rank:].expand(-1, HEADS, -1)], -1)

        def listed(b, h, q, kv):
            return (kv <= q) & (top[STARTS[b] : STARTS[b + 1], :, None] == kv).any(1)

        step = new_builder(config, layer).build(0, requests.common)
        assert step.num_decode_tokens == (len(q) if is_sparse else 1)
        for _ in range(2):  # each layer's indexer writes to one buffer
            positions = torch.cat([torch.arange(kv - new, kv) for new, kv in zip(Q_LENS, KV_LENS, strict=True)])
            top[: len(q), :9] = (torch.rand(len(q), 9).float() * positions[:, None]).int()
            layer.forward_impl(q, *new, cache, step, out)
            expected = dense(q, k, heads[..., nope:], listed if is_sparse else causal)
            assert_close(out.view(expected.shape), expected, 2 * TOLERANCE)


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ("", {"mask": "prefix(8)"}, "--no-enable-chunked-prefill and pass --no-enable-prefix-caching"),
        ("--no-enable-chunked-prefill", {"mask": "kv < 4 || window(9)"}, "or else pass --no-enable-prefix-caching"),
        ("", {"layers": {"2": {"mask": "chunk(4)"}}}, "later keys"),
        ("", {"mask": "causal && kv >= b"}, "reads b"),
        ("", {"score": "score * kv_len"}, "reads a length"),
        ("", {"mask": "window(w)"}, "needs a value for w"),
        ("", {"mask": "causal", "params": {"w": 3}}, "reads the parameter w"),
        ("", {"mask": "causal", "params": {}, "layer": {}}, "the key 'layer'"),
        ("", {"layers": {"2-4": {"mask": "causal"}}}, "numbers from 0 to 3"),
        ("", {"layers": {"0-2": {}, "2": {}}}, "layer 2 twice"),
        ("", {"mask": "causal && t[kv]", "params": {"t": [1, 0, 1]}}, "--max-model-len"),
        ("", {"mask": "causal && t[kv]", "params": {"t": "no-such.npy"}}, "path of a .npy file"),
        ("", {"mask": "q >= kvv +"}, "mask:1:"),
    ],
)
def test_bad_text_is_refused_at_the_start(configure, flags, text, message):
    with configure(flags, text) as config, pytest.raises(maskl.Error, match=re.escape(message)):
        new_layer(config).process_weights_after_loading()


def test_a_vllm_with_another_interface_is_refused(monkeypatch):
    from maskl.vllm import _interface

    monkeypatch.delattr("vllm.v1.attention.backend.MLAAttentionImpl.forward_mqa")
    with pytest.raises(maskl.Error, match=r"written for vLLM 0\.36.*lacks forward_mqa"):
        _interface.check.__wrapped__()
