"""The plug-ins with which vLLM runs without its compiled operators."""

import os


def platform() -> str:
    interprets = os.environ.get("TRITON_INTERPRET") == "1"
    return "maskl_stand_in_cpu.Platform" if interprets else "maskl_stand_in_gpu.Platform"


def inspect_models_in_process() -> None:
    """vLLM starts a process to read each model's class, which takes as long as the rest of a small test."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()
