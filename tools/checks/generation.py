"""Checks that a pretrained model generates the same greedy tokens with MaskL as with sdpa, from a left-padded batch.

It runs in float32 on the CPU, and downloads the model if need be.
"""

import argparse

import maskl.hf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = [
    "The capital of France is",
    "Here is a short story about a lighthouse keeper who had never seen the sea. Once upon a time,",
    "def fibonacci(n):",
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=24)
    args = parser.parse_args()

    maskl.hf.register()
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")

    def generate(implementation: str) -> torch.Tensor:
        model = AutoModelForCausalLM.from_pretrained(
            args.model, attn_implementation=implementation, dtype=torch.float32
        )
        tokens: torch.Tensor = model.generate(**batch, max_new_tokens=args.tokens, do_sample=False)
        return tokens

    expected, got = generate("sdpa"), generate("maskl")
    for text in tokenizer.batch_decode(got, skip_special_tokens=True):
        print(repr(text))
    same = torch.equal(got, expected)
    print("the same tokens as sdpa" if same else f"DIFFERENT from sdpa: {tokenizer.batch_decode(expected)}")
    return int(not same)


if __name__ == "__main__":
    raise SystemExit(main())
