"""The sequences of one call: where they lie, and the tables that a step gives the mask."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

Causality = Literal["causal", "bidirectional", "by request"]

# These have a row for each token of the step. All others have one for each request.
BY_TOKEN = ("maskl_images", "maskl_top")


def upload(values: np.ndarray[Any, Any], device: torch.device) -> torch.Tensor:
    """Without waiting for the stream."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


@dataclass(frozen=True)
class Batch:
    causality: Causality
    layout: dict[str, Any]
    tables: dict[str, torch.Tensor]

    @cached_property
    def key(self) -> Hashable:
        """Equal for two batches of one step that can share a plan, which knows the page table by its shape alone."""
        return tuple(
            (value.shape, name == "page_table" or value.data_ptr()) if isinstance(value, torch.Tensor) else value
            for name, value in (*self.layout.items(), *self.tables.items())
        )

    def tables_of(self, first: int, stop: int) -> dict[str, torch.Tensor]:
        """For a call on these requests alone."""
        return {name: table if name in BY_TOKEN else table[first:stop] for name, table in self.tables.items()}

    def of_requests(self, first: int, stop: int, **changes: Any) -> Batch:
        """Their queries keep their places among the step's tokens."""
        layout = {
            name: value[first : stop + name.startswith("cu_")] if isinstance(value, torch.Tensor) else value
            for name, value in self.layout.items()
        }
        return Batch(self.causality, layout | changes, self.tables_of(first, stop))
