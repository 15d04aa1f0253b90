"""Tokens a second in vLLM on a GPU: MaskL beside its FlashAttention and FlexAttention back ends.

The model is random, with Llama-3-8B's layers but fewer of them. Each engine has a process; they start side by side,
and are timed in turn. Decoding steps replay full CUDA graphs, and nothing goes through torch.compile.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

SINKS, WINDOW = 4, 1024
STREAMING = f"causal && (kv < {SINKS} || window({WINDOW}))"


class Load(NamedTuple):
    name: str
    mask: str
    rival: str
    requests: int
    prompt: int
    generated: int


LOADS = [
    Load("prefill", "causal", "FLASH_ATTN", 16, 8192, 4),
    Load("decode", "causal", "FLASH_ATTN", 64, 2048, 512),
    Load("streaming", STREAMING, "FLEX_ATTENTION", 8, 16384, 128),
]


def give_flex_the_streaming_mask() -> None:
    """With the hint that lets it skip pages."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.backends.flex_attention import BlockSparsityHint

    def keeps(b: Any, h: Any, q: Any, kv: Any) -> Any:
        return (kv <= q) & ((kv < SINKS) | (q - kv < WINDOW))

    def may_keep(q_page: Any, kv_page: Any, size: int) -> Any:
        return (kv_page * size < SINKS) | ((q_page - kv_page - 1) * size < WINDOW)

    Attention.logical_mask_mod = staticmethod(keeps)
    Attention.block_sparsity_hint = BlockSparsityHint(may_keep)


def new_engine(backend: str, mask: str, layers: int, mlp: int) -> Any:
    import transformers
    from vllm import LLM
    from vllm.platforms import current_platform

    loads = [load for load in LOADS if load.mask == mask]
    longest = max(load.prompt + load.generated for load in loads)
    most_keys = max(load.requests * (load.prompt + load.generated + 64) for load in loads)
    if backend == "FLEX_ATTENTION":
        give_flex_the_streaming_mask()
    compilation: dict[str, Any] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    if "stand_in" in type(current_platform).__module__:
        compilation["custom_ops"] = ["none"]
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaConfig(
            architectures=["LlamaForCausalLM"],
            intermediate_size=mlp,
            num_hidden_layers=layers,
            num_key_value_heads=8,
            max_position_embeddings=longest,
        ).save_pretrained(folder)
        return LLM(
            folder,
            attention_backend=backend,
            additional_config={"maskl": {"mask": mask}} if backend == "MASKL" and mask != "causal" else {},
            load_format="dummy",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            max_model_len=longest,
            max_num_seqs=max(load.requests for load in loads),
            max_num_batched_tokens=8192,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=most_keys * layers * 8 * 128 * 2 * 2,
            gpu_memory_utilization=0.1,
            compilation_config=compilation,
            kernel_config={"enable_jit_warmup": False},
        )


def seconds_for(engine: Any, load: Load) -> float:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": random.choices(range(32000), k=load.prompt)} for _ in range(load.requests)]
    sampling = SamplingParams(temperature=0, max_tokens=load.generated, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    engine.generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - start


def serve(pipe: Any, backend: str, mask: str, layers: int, mlp: int) -> None:
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "VLLM_LOGGING_LEVEL": "WARNING"}
    engine = new_engine(backend, mask, layers, mlp)
    for load in LOADS:
        if load.mask == mask:
            seconds_for(engine, load._replace(requests=2, generated=4))
    pipe.send("ready")
    while True:
        pipe.send(seconds_for(engine, pipe.recv()))


def start(loads: Sequence[Load], layers: int, mlp: int) -> dict[tuple[str, str], Any]:
    """A pipe to each engine, which says when it is ready."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    for key in dict.fromkeys((backend, load.mask) for load in loads for backend in ("MASKL", load.rival)):
        pipes[key], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, *key, layers, mlp), daemon=True).start()
        theirs.close()
    return pipes


def report(load: Load, pipes: dict[tuple[str, str], Any], repeats: int) -> None:
    best = dict.fromkeys(("MASKL", load.rival), float("inf"))
    for _ in range(repeats):
        for backend in best:
            pipes[backend, load.mask].send(load)
            best[backend] = min(best[backend], pipes[backend, load.mask].recv())
    tokens = load.requests * (load.prompt + load.generated)
    rates = ", ".join(f"{backend} {tokens / seconds:,.0f}" for backend, seconds in best.items())
    shape = f"{load.requests} x ({load.prompt} + {load.generated})"
    print(f"{load.name}, {shape}, tokens a second: {rates}; {best[load.rival] / best['MASKL']:.2f} times", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[load.name for load in LOADS])
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--mlp", type=int, default=14336, help="its width; with a small one, attention counts for more")
    parser.add_argument("--repeats", type=int, default=3, help="the best one counts")
    args = parser.parse_args()
    loads = [load for load in LOADS if args.only in (None, load.name)]
    pipes = start(loads, args.layers, args.mlp)
    for pipe in pipes.values():
        pipe.recv()
    for load in loads:
        report(load, pipes, args.repeats)


if __name__ == "__main__":
    main()
