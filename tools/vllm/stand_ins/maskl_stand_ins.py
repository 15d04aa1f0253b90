"""The plug-ins with which vLLM runs without its compiled operators."""

import os


def platform() -> str:
    interprets = os.environ.get("TRITON_INTERPRET") == "1"
    return "maskl_stand_in_cpu.Platform" if interprets else "maskl_stand_in_gpu.Platform"


def start_quickly() -> None:
    """vLLM would start a process to read each model's class, and compile samplers that greedy decoding never uses."""
    from vllm import SamplingParams
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()
    SamplingParams.for_sampler_warmup = staticmethod(lambda: SamplingParams(temperature=0))
