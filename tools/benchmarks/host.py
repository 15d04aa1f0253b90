"""Measures the drop-ins' time on the host against torch's scaled_dot_product_attention, and marks a missed target.

Each figure is the median of 31 rounds, in which the contenders take turns. A round of small calls is the wall time to
queue 100 of them on an idle device. A round of BERT-base is 5 forward passes over 8 x 128 padded tokens in inference
mode, each waited for. It needs transformers, but no download: the weights are random.
"""

import argparse
import time
from collections.abc import Callable, Mapping
from statistics import median

import maskl
import maskl.flash
import maskl.flex
import maskl.hf
import torch
import transformers

Call = Callable[[], object]

ROUNDS = 31
TOLERANCE = 1.05
TARGETS = {
    "maskl.attention": 1.1,
    "maskl.flash": 1.3,
    "maskl.flex, with a block mask": 1.5,
    "BERT-base on maskl": 1.0,
}


def compare(calls: Mapping[str, Call], repeats: int, wait: Call) -> None:
    """The first call is the yardstick."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            wait()
            began = time.perf_counter()
            for _ in range(repeats):
                call()
            times[name].append((time.perf_counter() - began) / repeats * 1e6)
    yardstick = median(next(iter(times.values())))
    for name, found in times.items():
        ratio, target = median(found) / yardstick, TARGETS.get(name)
        verdict = "" if target is None else f"  target {target}{' !' if ratio > target * TOLERANCE else ''}"
        print(f"{name:42} {median(found):9.1f} us {ratio:6.2f}{verdict}", flush=True)


def small_calls(device: str) -> dict[str, Call]:
    length, heads = (256, 8) if device == "cuda" else (2, 1)
    q, k, v = torch.randn(3, 1, heads, length, 128, dtype=torch.bfloat16, device=device)
    by_token = [each.transpose(1, 2).contiguous() for each in (q, k, v)]
    blocks = maskl.flex.create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device)
    params = {"doc": torch.arange(length, device=device) // 50}
    return {
        "sdpa": lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        "maskl.attention": lambda: maskl.attention(q, k, v, "causal"),
        "maskl.attention, with a table in the mask": lambda: maskl.attention(
            q, k, v, "doc[q] == doc[kv]", params=params
        ),
        "maskl.scaled_dot_product_attention": lambda: maskl.scaled_dot_product_attention(q, k, v, is_causal=True),
        "maskl.flash": lambda: maskl.flash.flash_attn_func(by_token[0], by_token[1], by_token[2], causal=True),
        "maskl.flex, with a block mask": lambda: maskl.flex.flex_attention(q, k, v, block_mask=blocks),
    }


def bert_passes(device: str, wait: Call) -> dict[str, Call]:
    maskl.hf.register()
    ids = torch.randint(1000, (8, 128), device=device)
    real = (torch.arange(128) < torch.randint(64, 128, (8, 1))).long().to(device)

    def forward_on(name: str) -> Call:
        model = transformers.AutoModel.from_config(transformers.BertConfig(), attn_implementation=name)
        model = model.to(device, torch.bfloat16).eval()
        return torch.inference_mode()(lambda: (model(ids, attention_mask=real), wait()))

    return {f"BERT-base on {name}": forward_on(name) for name in ("sdpa", "maskl")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="on the CPU, calls also compute")
    parser.add_argument("--no-bert", action="store_true")
    args = parser.parse_args()

    wait: Call = torch.cuda.synchronize if args.device == "cuda" else lambda: None
    print(torch.cuda.get_device_name() if args.device == "cuda" else "CPU", "with torch", torch.__version__)
    compare(small_calls(args.device), 100, wait)
    if not args.no_bert:
        compare(bert_passes(args.device, wait), 5, wait)


if __name__ == "__main__":
    main()
