"""Parameters that each request sets. vLLM shows a request's own arguments to logits processors alone."""

import math
import pkgutil
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from maskl._error import Error

_PREFIX = "maskl."

# For each engine in this process, each parameter's value in each of the runner's slots.
_by_engine: dict[int, dict[str, np.ndarray[Any, Any]]] = {}


class RequestParams(LogitsProcessor):
    """Subclass this with `defaults`, and give the subclass to vLLM as a logits processor. It changes no logit.

    A request sets `w` by `"maskl.w"` in its `vllm_xargs` or `extra_args`. A default's type is the parameter's.
    """

    defaults: ClassVar[Mapping[str, int | float]] = {}

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._values = values_by_slot(vllm_config)
        for name, default in self.defaults.items():
            self._values[name] = np.full(req_states.max_num_reqs, default, type_of(default))

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        """vLLM turns a ValueError into the failure of this request."""
        for key, value in (sampling_params.extra_args or {}).items():
            if not key.startswith(_PREFIX):
                continue
            if (default := cls.defaults.get(key.removeprefix(_PREFIX))) is None:
                raise ValueError(f"{key} is unknown; a request may set {[_PREFIX + name for name in cls.defaults]}")
            is_int = isinstance(value, int) and abs(value) < 2**63
            if not (is_int or (isinstance(default, float) and isinstance(value, float) and math.isfinite(value))):
                wanted = "a finite number" if isinstance(default, float) else "an int of 64 bits"
                raise ValueError(f"{key} must be {wanted}, not {value!r}")

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        for name, default in self.defaults.items():
            self._values[name][req_idx] = (sampling_params.extra_args or {}).get(_PREFIX + name, default)
        return False

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        return logits


def type_of(default: float) -> type:
    return np.float32 if isinstance(default, float) else np.int64


def values_by_slot(vllm_config: Any) -> dict[str, np.ndarray[Any, Any]]:
    return _by_engine.setdefault(id(vllm_config.compilation_config.static_forward_context), {})


def defaults_of(vllm_config: Any) -> Mapping[str, int | float]:
    given = vllm_config.model_config.logits_processors or ()
    classes = [pkgutil.resolve_name(each) if isinstance(each, str) else each for each in given]
    ours = [each for each in classes if issubclass(each, RequestParams)]
    if len(ours) > 1:
        raise Error("give vLLM one subclass of RequestParams, with all the defaults")
    defaults: Mapping[str, int | float] = ours[0].defaults if ours else {}
    for name, default in defaults.items():
        if not isinstance(default, int | float):
            raise Error(f"the default of {name} must be an int or a float, not {default!r}", "binding")
    return defaults
