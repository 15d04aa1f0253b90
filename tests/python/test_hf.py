import copy

import maskl.hf
import pytest
import torch
import transformers
from support import raises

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
    for hints in ({"use_cache": False}, {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}):
        torch.testing.assert_close(pair.ours(tokens, position_ids=positions, **hints).logits, apart, atol=1e-4, rtol=0)


def test_a_dense_mask_from_the_caller_is_applied():
    pair = Pair("llama")
    keep = (torch.rand(2, 1, 40, 40) < 0.5) | torch.eye(40, dtype=torch.bool)
    additive = torch.where(keep, 0.0, torch.finfo(torch.float32).min)
    for given in (keep, additive):
        pair.assert_same(
            lambda model, given=given: model(pair.tokens, given if model is pair.ours else additive).logits
        )


def test_an_encoder_and_decoder_with_position_biases_match_eager():
    sizes = {"vocab_size": 100, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    pair = Pair("t5", auto=transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0, **sizes)
    pair.assert_same(lambda model: model(pair.tokens, pair.real, decoder_input_ids=pair.tokens[:, :9]).logits)
    pair.assert_same_gradients(lambda model: model(pair.tokens, pair.real, labels=pair.tokens[:, :9].clone()).loss)


def test_a_model_compiles_as_one_graph():
    pair = Pair("gemma2")

    def run(model):
        model = torch.compile(model, fullgraph=True, backend="eager") if model is pair.ours else model
        return model(pair.tokens, pair.real, use_cache=False).logits[pair.real]

    pair.assert_same(run)


def test_a_compiled_model_trains_with_checkpointing():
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


def test_attention_weights_are_refused():
    pair = Pair("llama")
    with raises("unsupported", "output_attentions"):
        pair.ours(pair.tokens, output_attentions=True)
