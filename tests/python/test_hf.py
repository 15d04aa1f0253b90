import copy

import maskl.hf
import pytest
import torch
import transformers
from support import raises
from transformers.masking_utils import create_bidirectional_mask, create_causal_mask

maskl.hf.register()

SMALL = {
    "vocab_size": 100,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.08,  # so that attention is far from uniform, and a wrong mask shows
    "pad_token_id": 0,
}
MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": 12, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 48},
    "gpt_oss": {"sliding_window": 12, "num_local_experts": 2, "num_experts_per_tok": 2},
}
LATENT = {"q_lora_rank": 32, "index_n_heads": 32, "index_head_dim": 32, "num_key_value_heads": 4}
# These choose their keys, or compute on their mask.
SPARSE = {
    "deepseek_v32": LATENT
    | {"kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 48, "v_head_dim": 64, "index_topk": 7},
    "deepseek_v4": LATENT
    | {"num_key_value_heads": 1, "o_lora_rank": 16, "o_groups": 2, "sliding_window": 9, "index_topk": 3}
    | {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]},
    "minimax_m3_vl_text": {"rotary_dim": 16, "dense_intermediate_size": 32, "mlp_layer_types": ["dense"] * 2}
    | {"layer_types": ["minimax_m3_sparse"] * 2, "index_n_heads": 2, "index_head_dim": 16}
    | {"index_block_size": 3, "index_topk_blocks": 3, "bos_token_id": 1, "eos_token_id": 2},
    "doge": {},
}


class Pair:
    """One random model with eager attention in float32, and with MaskL in the device's dtype."""

    def __init__(self, name, device="cpu", auto=transformers.AutoModelForCausalLM, **settings):
        config = transformers.AutoConfig.for_model(name, **(settings or SMALL | MODELS[name]))
        self.eager, self.ours = (
            auto.from_config(copy.deepcopy(config), attn_implementation=kind).eval().to(device)
            for kind in ("eager", "maskl")
        )
        if device == "cuda":
            self.ours.half()
        self.ours.load_state_dict(self.eager.state_dict())
        self.tolerance = 1e-2 if device == "cuda" else 1e-4
        self.tokens = torch.randint(3, 100, (2, 40), device=device)
        self.real = torch.arange(40, device=device) >= torch.tensor([[0], [17]], device=device)

    def assert_same(self, run):
        with torch.no_grad():
            got, expected = run(self.ours).float(), run(self.eager)
        assert (got - expected).norm() < self.tolerance * expected.norm()

    def assert_same_gradients(self, loss_of):
        for model in (self.ours, self.eager):
            (loss_of(model) * 64).backward()  # scaled, so that float16 does not underflow
        for (name, got), expected in zip(self.ours.named_parameters(), self.eager.parameters(), strict=True):
            assert (got.grad - expected.grad).norm() < 2 * self.tolerance * expected.grad.norm(), name


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_logits_match_eager_with_left_padding_and_a_cache(device, name):
    pair = Pair(name, device)

    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        steps = [(0, 30), (30, 31), (31, 40)]
        logits = [model(pair.tokens[:, a:b], pair.real[:, :b], past_key_values=cache).logits for a, b in steps]
        return torch.cat(logits, 1)[pair.real]

    pair.assert_same(run)


@pytest.mark.parametrize("name", MODELS)
def test_generation_with_a_static_cache_matches_eager(name):
    pair = Pair(name)
    settings = {"max_new_tokens": 4, "cache_implementation": "static", "output_logits": True}
    pair.assert_same(
        lambda model: torch.stack(
            model.generate(pair.tokens, attention_mask=pair.real, return_dict_in_generate=True, **settings).logits
        )
    )


@pytest.mark.parametrize(
    ("device", "name", "checkpointed"),
    [(device, "gemma2", checkpointed) for device in ("cpu", "cuda") for checkpointed in (False, True)]
    + [("cpu", "gpt_oss", False)],  # it has sinks, and a router whose gradients float16 spoils
    indirect=["device"],
)
def test_gradients_match_eager(device, name, checkpointed):
    pair = Pair(name, device)
    if checkpointed:
        pair.ours.train().gradient_checkpointing_enable()
    labels = pair.tokens.masked_fill(~pair.real.roll(1, 1) | ~pair.real, -100)
    pair.assert_same_gradients(lambda model: model(pair.tokens, pair.real, labels=labels, use_cache=False).loss)


def test_packed_rows_keep_their_documents_apart():
    pair = Pair("llama")
    tokens, positions = pair.tokens[:1], torch.cat([torch.arange(15), torch.arange(25)])[None]
    starts = torch.tensor([0, 15, 40], dtype=torch.int32)
    apart = pair.eager(tokens, position_ids=positions, use_cache=False).logits
    offsets = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    for hints in ({}, {"use_cache": False}, {"attention_mask": torch.ones_like(tokens)}, offsets):
        torch.testing.assert_close(pair.ours(tokens, position_ids=positions, **hints).logits, apart, atol=1e-4, rtol=0)


def test_a_dense_mask_from_the_caller_is_applied():
    pair = Pair("llama")
    keep = (torch.rand(2, 1, 40, 40) < 0.5) | torch.eye(40, dtype=torch.bool)
    additive = torch.where(keep, 0.0, torch.finfo(torch.float32).min)
    for given in (keep, additive):
        pair.assert_same(
            lambda model, given=given: model(pair.tokens, given if model is pair.ours else additive).logits
        )


def test_a_block_mask_from_the_caller_is_applied():
    pair = Pair("llama")
    block_mask = maskl.flex.create_block_mask(lambda b, h, q, kv: (q >= kv) | (kv < 8), None, None, 40, 40, "cpu")
    dense = torch.zeros(1, 1, 40, 40)
    dense[..., 8:] = torch.full((40, 40), -torch.inf).triu(1)[:, 8:]
    pair.assert_same(lambda model: model(pair.tokens, block_mask if model is pair.ours else dense).logits)


def test_an_encoder_and_decoder_with_position_biases_match_eager():
    sizes = {"vocab_size": 100, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    pair = Pair("t5", auto=transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0, **sizes)
    pair.assert_same(lambda model: model(pair.tokens, pair.real, decoder_input_ids=pair.tokens[:, :9]).logits)
    pair.assert_same_gradients(lambda model: model(pair.tokens, pair.real, labels=pair.tokens[:, :9].clone()).loss)


@pytest.fixture
def plans_made(monkeypatch):
    made, build = [], maskl.Plan._build
    monkeypatch.setattr(maskl.Plan, "_build", lambda *args: made.append(1) or build(*args))
    return made


def test_a_model_compiles_as_one_graph_whose_layers_share_plans(plans_made):
    pair = Pair("gemma2", **SMALL | MODELS["gemma2"] | {"num_hidden_layers": 3})
    compiled = torch.compile(pair.ours, fullgraph=True, backend="eager")

    def run(model):
        return (compiled if model is pair.ours else model)(pair.tokens, pair.real, use_cache=False).logits[pair.real]

    for _ in range(2):
        pair.assert_same(run)
        pair.real[0, :9] = False
    assert len(plans_made) == 4  # for each run, one for the sliding layers and one for the other


def test_a_compiled_model_trains_with_checkpointing(monkeypatch):
    if not transformers.__version__.startswith("5.17."):  # later ones set a variable of their own in each layer
        monkeypatch.setattr("torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint", True)
    pair = Pair("llama", **SMALL | {"num_hidden_layers": 1})
    pair.ours.train().gradient_checkpointing_enable()
    pair.ours.disable_input_require_grads()  # a hook that torch.compile refuses

    def loss_of(model):
        model = torch.compile(model, fullgraph=True, backend="aot_eager") if model is pair.ours else model
        return model(pair.tokens, pair.real, use_cache=False).logits[pair.real].square().mean()

    pair.assert_same_gradients(loss_of)


def test_dropout_applies_in_training_alone():
    pair = Pair("llama", **SMALL, attention_dropout=0.1)
    pair.assert_same(lambda model: model(pair.tokens).logits)
    pair.ours.train()
    assert not torch.equal(pair.ours(pair.tokens).logits, pair.ours(pair.tokens).logits)


def test_what_cannot_be_honoured_is_refused():
    pair = Pair("llama")
    with raises("unsupported", "output_attentions"):
        pair.ours(pair.tokens, output_attentions=True)
    with raises("unsupported", "key_gates="):
        pair.ours(pair.tokens, key_gates=torch.ones(2, 40))
    with raises("argument", "has the shape"):
        pair.ours(pair.tokens, torch.ones(2, 1, 40, 41, dtype=torch.bool))


def test_sinks_apply_under_either_name():
    attend = transformers.AttentionInterface()["maskl"]
    q, k, v = torch.randn(3, 1, 2, 9, 16)
    sinks = torch.tensor([0.5, 2.0])
    for name in ("s_aux", "sinks"):
        got, _ = attend(torch.nn.Module(), q, k, v, None, deterministic=True, **{name: sinks})
        torch.testing.assert_close(got.transpose(1, 2), maskl.attention(q, k, v, "causal", sinks=sinks))


def test_each_row_may_have_a_sink_of_its_own():
    *qkv, sinks = inputs = [torch.randn(2, 2, 9, dim, requires_grad=True) for dim in (16, 16, 16, 1)]
    got, _ = transformers.AttentionInterface()["maskl"](torch.nn.Module(), *qkv, None, is_causal=False, sinks=sinks)
    expected = (torch.cat([qkv[0] @ qkv[1].mT / 4, sinks], -1).softmax(-1)[..., :-1] @ qkv[2]).transpose(1, 2)
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.square().sum(), inputs)) for out in (got, expected)])


def test_padding_serves_any_number_of_queries():
    config = transformers.BertConfig(attn_implementation="maskl")
    real = torch.arange(9) < torch.tensor([[9], [4]])
    mask = create_bidirectional_mask(config, torch.empty(2, 9, 0), real)
    q, (k, v) = torch.randn(2, 2, 5, 16), torch.randn(2, 2, 2, 9, 16)
    got, _ = transformers.AttentionInterface()["maskl"](torch.nn.Module(), q, k, v, mask)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, real[:, None, None])
    torch.testing.assert_close(got.transpose(1, 2), expected)


def test_a_flag_that_only_eager_attention_has_ever_met_is_not_believed():
    from transformers.models.bert.modeling_bert import BertSelfAttention
    from transformers.models.bridgetower.modeling_bridgetower import BridgeTowerSelfAttention

    x = torch.randn(1, 6, 24)
    for layer_class, other in ((BridgeTowerSelfAttention, "eager"), (BertSelfAttention, "sdpa")):
        layer = layer_class(transformers.BertConfig(hidden_size=24, attn_implementation="maskl"), is_causal=True).eval()
        got = layer(x)[0]
        layer.config._attn_implementation = other
        torch.testing.assert_close(got, layer(x)[0])


@pytest.mark.parametrize("name", SPARSE)
def test_models_that_choose_their_keys_match_eager(name):
    pair = Pair(name, **SMALL | SPARSE[name])
    real = pair.real.flip(1)

    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        steps = [model(pair.tokens[:, a:b], real[:, :b], past_key_values=cache).logits for a, b in [(0, 39), (39, 40)]]
        return torch.cat(steps, 1)[real]

    pair.assert_same(run)


def test_padding_inside_a_row_starts_no_document():
    pair = Pair("llama")
    real = pair.real.clone()
    real[:, 25:28] = False
    positions = (real.cumsum(1) - 1).masked_fill(~real, 0)

    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        steps = [
            model(pair.tokens[:, a:b], real[:, :b], positions[:, a:b], cache).logits for a, b in [(0, 26), (26, 40)]
        ]
        return torch.cat(steps, 1)[real]

    pair.assert_same(run)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_is_a_tensor_to_whoever_touches_it(mode):
    pair = Pair("llama")

    def run(model):
        mask = create_causal_mask(model.config, torch.empty(2, 40, 0), pair.real, None)
        mask[0][:, 10:, 3:7] = torch.finfo(torch.float32).min
        return model(pair.tokens, mask.to("cpu")).logits[pair.real]

    with mode():
        pair.assert_same(run)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_layers_of_a_pass_share_one_plan(mode, plans_made):
    pair = Pair("llama")
    with mode():
        pair.ours(pair.tokens, pair.real)
    assert len(plans_made) == 1


def test_a_mask_that_is_used_again_follows_the_positions():
    pair = Pair("llama")
    with torch.inference_mode():
        tokens, positions = pair.tokens[:1], torch.arange(40)[None]
        mask = create_causal_mask(pair.ours.config, torch.empty(1, 40, 0), None, None)
        pair.ours(tokens, mask, positions)
        positions %= 25
        got = pair.ours(tokens, mask, positions).logits[:, 25:]
        torch.testing.assert_close(got, pair.eager(tokens[:, 25:]).logits, atol=1e-4, rtol=0)


def test_a_model_with_its_own_attention_code_says_so():
    config = transformers.XLNetConfig(vocab_size=10, d_model=16, n_layer=1, n_head=2, d_inner=16)
    with pytest.warns(UserWarning, match="MaskL cannot run XLNet"):
        model = transformers.AutoModel.from_config(config, attn_implementation="maskl")
    assert model.config._attn_implementation == "eager"
    with raises("unsupported", "no layer"):
        maskl.hf.set_attention(model, "causal")


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_users_text_replaces_causality_and_counts_from_the_first_token(name, cache):
    pair = Pair(name, **SMALL | MODELS[name] | ({"attn_logit_softcapping": None} if name == "gemma2" else {}))
    text = "let near = window(w);  # a comment; with a semicolon\nkv < 3 || near || q < 6 && kv < 6;"
    maskl.hf.set_attention(pair.ours, text, "score + alibi(slope[h])", params={"w": 5, "slope": torch.arange(4) / 8})
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    got = pair.ours.generate(pair.tokens, attention_mask=pair.real, cache_implementation=cache, **settings)
    for row, skipped in enumerate((0, 17)):
        tokens = got.sequences[row : row + 1, skipped:-1]
        q, kv = torch.arange(tokens.shape[1])[:, None], torch.arange(tokens.shape[1])
        keep = (kv < 3) | ((kv <= q) & (q - kv < 5)) | ((q < 6) & (kv < 6))
        bias = -(torch.arange(4) / 8)[None, :, None, None] * (q - kv).abs()
        masks = {"full_attention": keep, "sliding_attention": keep & (q - kv < 12)}
        masks = {kind: bias.masked_fill(~each, -torch.inf) for kind, each in masks.items()}
        expected = pair.eager(tokens, masks if name == "gemma2" else masks["full_attention"]).logits[0, -3:]
        torch.testing.assert_close(torch.stack(got.logits)[:, row], expected, atol=1e-4, rtol=0)


def test_a_users_text_is_never_dropped():
    pair = Pair("llama")
    with raises("binding", "needs the params"):
        maskl.hf.set_attention(pair.ours, "window(w)")
    maskl.hf.set_attention(pair.ours, "window(4)")
    pair.ours.set_attn_implementation("sdpa")
    with raises("argument", "would ignore"):
        pair.ours(pair.tokens)
    maskl.hf.set_attention(pair.ours)
    pair.assert_same(lambda model: model(pair.tokens).logits)


@pytest.mark.parametrize("mask", [None, "causal && (kv % 7 == 0 || window(3))"])
def test_continuous_batching_gives_the_tokens_of_generate(mask):
    pytest.importorskip("psutil")
    pair = Pair("gemma2")
    pair.ours.get_input_embeddings().weight.data *= 0.1  # or it only repeats its last token
    maskl.hf.set_attention(pair.ours, mask)
    settings = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0)
    prompts = [pair.tokens[0], pair.tokens[1, :9]]
    expected = [pair.ours.generate(each[None], settings)[0, len(each) :].tolist() for each in prompts]
    sizes = transformers.ContinuousBatchingConfig(num_blocks=16, block_size=16, max_batch_tokens=32)
    got = pair.ours.generate_batch([each.tolist() for each in prompts], settings, sizes, progress_bar=False)
    assert [each.generated_tokens for each in got.values()] == expected
    assert pair.ours.config._attn_implementation == "maskl"
    maskl.hf.set_attention(pair.ours, "prefix(4)")
    refused = pair.ours.generate_batch([prompts[1].tolist()], settings, sizes, progress_bar=False)
    assert not any(each.generated_tokens for each in refused.values())


def test_layers_that_are_compiled_one_by_one_take_the_mask():
    pair = Pair("llama")
    for layer in pair.ours.model.layers:
        layer.compile(fullgraph=True, backend="eager")
    mask = create_causal_mask(pair.ours.config, torch.empty(2, 40, 0), pair.real, None).contiguous()
    pair.assert_same(
        lambda model: model(pair.tokens, mask if model is pair.ours else pair.real, use_cache=False).logits[pair.real]
    )
    assert mask.pattern._dense is None
