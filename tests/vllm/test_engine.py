"""The real engine on tiny random models, against transformers. Each start is slow, so each covers many features."""

import contextlib
import random
from typing import ClassVar

import maskl.vllm
import pytest
import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.config import PoolerConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms import current_platform

ON_GPU = current_platform.is_cuda()
TOLERANCE = 0.1 if ON_GPU else 1e-3  # of a token's log-probability, in float16 and float32
SIZES = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.15,  # so that attention is far from uniform
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_random = random.Random(0)
PROMPTS = [[_random.randrange(2, 128) for _ in range(length)] for length in (70, 3, 21)]
PROMPTS.append([*PROMPTS[0][:50], 7, 8, 9, 7, 8, 9, 7, 8])  # a cached prefix, and repeats to speculate on


def saved(folder, config, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager").eval()
    if config.model_type == "gemma2":
        model.get_input_embeddings().weight.data *= 0.1  # or it only repeats its last token
    model.save_pretrained(folder)
    return model


@contextlib.contextmanager
def engine(folder, graphs="FULL", **settings):
    defaults = {
        "attention_backend": "MASKL",
        "dtype": "float16" if ON_GPU else "float32",
        "skip_tokenizer_init": True,
        "max_model_len": 128,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 48,
        "block_size": 16,
        "kv_cache_memory_bytes": 1 << 20,
        "gpu_memory_utilization": 0.02,
        "enforce_eager": not ON_GPU,
        "compilation_config": {"mode": 0, "custom_ops": ["none"]} | ({"cudagraph_mode": graphs} if ON_GPU else {}),
        "kernel_config": {"enable_jit_warmup": False},
    }
    try:
        llm = LLM(str(folder), **defaults | settings)
        yield llm
        llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()


def generate(llm, extra_args=None):
    settings = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "detokenize": False, "logprobs": 0}
    sampling = [SamplingParams(**settings, extra_args=each) for each in extra_args or [None] * len(PROMPTS)]
    return llm.generate([{"prompt_token_ids": each} for each in PROMPTS], sampling, use_tqdm=False)


def assert_greedy(model, result, bias=None, tolerance=TOLERANCE, **inputs):
    """Each token is the one that transformers would choose. `bias(layer, h, q, kv)` replaces the model's mask."""
    output = result.outputs[0]
    tokens = torch.tensor([*result.prompt_token_ids, *output.token_ids])
    positions, hooks = torch.arange(len(tokens) - 1), []
    for index, layer in enumerate(model.model.layers if bias else ()):
        mask = bias(index, torch.arange(4)[:, None, None], positions[:, None], positions).expand(1, 4, -1, -1)

        def with_mask(_, args, kwargs, mask=mask):
            return args, kwargs | {"attention_mask": mask}

        hooks.append(layer.self_attn.register_forward_pre_hook(with_mask, with_kwargs=True))
    with torch.no_grad():
        expected = model(tokens[None, :-1], **inputs).logits[0, -len(output.token_ids) :].log_softmax(-1)
    for hook in hooks:
        hook.remove()
    for token, got, row in zip(output.token_ids, output.logprobs, expected, strict=True):
        assert got[token].logprob == pytest.approx(float(row[token]), abs=tolerance)
        assert token == row.argmax() or (ON_GPU and row.max() - row[token] < TOLERANCE)


def where(keep, bias=0.0):
    return torch.where(keep, bias, -torch.inf)


def layers_of(llm):
    return list(llm.llm_engine.vllm_config.compilation_config.static_forward_context.values())


def test_chunks_cached_prefixes_speculation_and_one_plan_a_step(tmp_path, monkeypatch):
    model = saved(tmp_path, transformers.LlamaConfig(**SIZES))
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    with engine(tmp_path, speculative_config=speculation) as llm:
        calls = []
        for name in ("plan", "__call__"):
            method = getattr(maskl.Attention, name)
            spy = lambda *args, name=name, method=method, **kwargs: calls.append(name) or method(*args, **kwargs)  # noqa: E731
            monkeypatch.setattr(maskl.Attention, name, spy)
        results = generate(llm)
    assert results[3].num_cached_tokens == 48
    assert calls == ["plan", "__call__", "__call__"] * (len(calls) // 3) and (calls or ON_GPU)
    for result in results:
        assert_greedy(model, result)


def test_a_mask_by_layer_joins_windows_and_caps_and_frees_pages(tmp_path):
    sizes = SIZES | {"num_hidden_layers": 4, "head_dim": 32, "query_pre_attn_scalar": 32}
    model = saved(tmp_path, transformers.Gemma2Config(**sizes, sliding_window=24, attn_logit_softcapping=3.0))
    text = {
        "mask": "causal && (kv < first || window(reach[h]))",
        "params": {"first": 4, "reach": [5, 9, 30, 60]},
        "layers": {"0": {"mask": None}, "3": {"mask": "window(w)", "params": {"w": 18}}},
    }
    with engine(tmp_path, dtype="float32", additional_config={"maskl": text}) as llm:  # Gemma refuses float16
        assert [layer.sliding_window for layer in layers_of(llm)] == [24, None, 24, 18]
        results = generate(llm)

    def bias(layer, h, q, kv):
        own = (kv < 4) | (q - kv < torch.tensor([5, 9, 30, 60])[h])
        return where((kv <= q) & [q - kv < 24, own, own & (q - kv < 24), q - kv < 18][layer])

    for result in results:
        assert_greedy(model, result, bias)


class Params(maskl.vllm.RequestParams):
    defaults: ClassVar = {"n": 2, "tilt": 0.0}


def test_a_mask_that_looks_ahead_and_a_score_take_each_requests_parameters(tmp_path):
    model = saved(tmp_path, transformers.LlamaConfig(**SIZES))
    text = {"mask": "prefix(n)", "score": "score + alibi(tilt * h)"}
    settings = {"enable_chunked_prefill": False, "enable_prefix_caching": False, "max_num_batched_tokens": 128}
    given = [{"maskl.n": 40}, {}, {"maskl.n": 21, "maskl.tilt": 0.1}, {"maskl.tilt": 1}]
    with engine(tmp_path, additional_config={"maskl": text}, logits_processors=[Params], **settings) as llm:
        for bad in ({"maskl.m": 3}, {"maskl.n": 2.5}):
            with pytest.raises(Exception, match=r"maskl\.. (is unknown|must be an int)"):
                generate(llm, [bad] * 4)
        results = generate(llm, given)
    for result, each in zip(results, given, strict=True):
        n, tilt = each.get("maskl.n", 2), each.get("maskl.tilt", 0.0)
        assert_greedy(
            model, result, lambda _, h, q, kv, n=n, tilt=tilt: where((kv < n) | (kv <= q), -tilt * h * (q - kv).abs())
        )


@pytest.mark.skipif(ON_GPU, reason="there, loading a draft needs vLLM's compiled operators")
def test_a_draft_model_keeps_its_own_mask(tmp_path):
    model = saved(tmp_path, transformers.LlamaConfig(**SIZES))
    speculation = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}
    settings = {"speculative_config": speculation | {"attention_backend": "MASKL"}}
    with engine(tmp_path, additional_config={"maskl": {"mask": "window(40)"}}, **settings) as llm:
        assert [layer.sliding_window for layer in layers_of(llm)] == [40, 40, None, None]
        results = generate(llm)
    for result in results:
        assert_greedy(model, result, lambda _, h, q, kv: where((kv <= q) & (q - kv < 40)))


@pytest.mark.skipif(ON_GPU, reason="it would need two GPUs")
def test_spawned_tensor_parallel_ranks_read_the_models_heads(tmp_path, monkeypatch):
    """As under `vllm serve`, the configuration is pickled for new processes."""
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    model, reach = saved(tmp_path, transformers.LlamaConfig(**SIZES)), torch.tensor([3, 9, 20, 50])
    text = {"mask": "window(reach[h])", "params": {"reach": reach.tolist()}}
    with engine(tmp_path, tensor_parallel_size=2, additional_config={"maskl": text}) as llm:
        results = generate(llm)
    for result in results:
        assert_greedy(model, result, lambda _, h, q, kv: where((kv <= q) & (q - kv < reach[h])))


class Fp8Cache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(*[each.to(torch.float8_e4m3fn).float() for each in (keys, values)], *args, **kwargs)


@pytest.mark.skipif(ON_GPU, reason="float16 and float32 round many keys to different float8 values")
def test_sinks_and_an_fp8_cache(tmp_path):
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
    config = transformers.GraniteSWAConfig(**SIZES, **kinds, attention_multiplier=0.15, tie_word_embeddings=False)
    model = saved(tmp_path, config)
    with engine(tmp_path, kv_cache_dtype="fp8") as llm:
        assert all(layer.impl.sinks is not None for layer in layers_of(llm))
        for result in generate(llm):
            # A key that lies between two float8 values may round either way.
            assert_greedy(model, result, tolerance=0.02, past_key_values=Fp8Cache())


def test_alibi(tmp_path):
    config = transformers.BloomConfig(vocab_size=128, hidden_size=128, n_layer=2, n_head=4, initializer_range=0.15)
    model = saved(tmp_path, config)
    with engine(tmp_path, graphs="FULL_DECODE_ONLY") as llm:
        for result in generate(llm):
            assert_greedy(model, result)


def test_mla_with_a_mask(tmp_path):
    latent = {"kv_lora_rank": 64, "q_lora_rank": 32, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128}
    sizes = SIZES | latent | {"num_key_value_heads": 4, "first_k_dense_replace": 2}
    model = saved(tmp_path, transformers.DeepseekV3Config(**sizes))
    text = {"layers": {"1": {"mask": "causal && (kv % 3 == h % 3 || window(9))"}}}
    with engine(tmp_path, graphs="FULL_DECODE_ONLY", additional_config={"maskl": text}) as llm:
        results = generate(llm)

    def bias(layer, h, q, kv):
        return where((kv <= q) & ((kv % 3 == h % 3) | (q - kv < 9) | (layer == 0)))

    for result in results:
        assert_greedy(model, result, bias)


def test_an_encoder(tmp_path):
    sizes = {name: size for name, size in SIZES.items() if "key_value" not in name}
    model = saved(tmp_path, transformers.BertConfig(**sizes), transformers.AutoModel)
    transformers.BertTokenizer().save_pretrained(tmp_path)  # pooling wants one, even for token ids
    settings = {"pooler_config": PoolerConfig(pooling_type="MEAN"), "runner": "pooling", "max_num_batched_tokens": 128}
    with engine(tmp_path, skip_tokenizer_init=False, **settings) as llm:
        results = llm.embed([{"prompt_token_ids": each} for each in PROMPTS], use_tqdm=False)
    for prompt, result in zip(PROMPTS, results, strict=True):
        with torch.no_grad():
            expected = model(torch.tensor([prompt])).last_hidden_state[0].mean(0)
        got = torch.tensor(result.outputs.embedding)
        assert (got / got.norm() - expected / expected.norm()).norm() < TOLERANCE / 10
