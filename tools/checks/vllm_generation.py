"""Checks that vLLM with MaskL gives a pretrained model's greedy tokens, as transformers does. It runs in float32.

tools/vllm/run.sh python tools/checks/vllm_generation.py
"""

import argparse
import os

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

STORY = "Here is a short story about a lighthouse keeper who had never seen the sea. " * 3
PROMPTS = [f"{STORY}Once upon a time,", "The capital of France is", "def fibonacci(n):", f"{STORY}It begins"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=12)
    args = parser.parse_args()
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    from vllm import LLM, SamplingParams

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts = [tokenizer.encode(each) for each in PROMPTS]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    settings = {"max_new_tokens": args.tokens, "do_sample": False, "eos_token_id": -1}
    expected = [model.generate(torch.tensor([each]), **settings)[0, len(each) :].tolist() for each in prompts]
    del model

    # Steps are so small that prompts are cut into chunks, mixed with decoding, and found in the prefix cache.
    engine = LLM(
        args.model,
        attention_backend="MASKL",
        dtype="float32",
        max_model_len=128 + args.tokens,
        max_num_seqs=4,
        max_num_batched_tokens=40,
        block_size=16,
        kv_cache_memory_bytes=1 << 27,
        gpu_memory_utilization=0.1,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"enable_jit_warmup": False},
    )
    sampling = SamplingParams(temperature=0, max_tokens=args.tokens, ignore_eos=True)
    results = engine.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)
    got = [list(each.outputs[0].token_ids) for each in results]
    for tokens in got:
        print(repr(tokenizer.decode(tokens)))
    print(
        "the same tokens as transformers" if got == expected else f"DIFFERENT from {tokenizer.batch_decode(expected)}"
    )
    return int(got != expected)


if __name__ == "__main__":
    raise SystemExit(main())
