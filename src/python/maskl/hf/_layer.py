"""All of a layer's call but its mask: the tensors, the score and the options."""

from typing import Any

import torch

from maskl import _compose
from maskl._attention import Attention
from maskl._error import Error
from maskl._plan import Plan
from maskl._torch import with_contiguous_rows
from maskl.hf import _keywords
from maskl.hf._custom import custom_of

ROW, COLUMN = "q - q_offset", "kv - kv_offset"


class Layer:
    def __init__(
        self,
        module: torch.nn.Module,
        qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        /,
        dropout: float = 0.0,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
        deterministic: bool | None = None,
        **others: Any,
    ) -> None:
        _keywords.check(module, others)
        self.module = module
        self.qkv = (with_contiguous_rows(qkv[0]), with_contiguous_rows(qkv[1]), with_contiguous_rows(qkv[2]))
        self.custom = custom_of(module)
        self.params: dict[str, Any] = {} if self.custom is None else dict(self.custom.params)
        self._finish = "s"
        if softcap:
            self._finish = "softcap(s, maskl_cap)"
            self.params["maskl_cap"] = float(softcap)

        self.options: dict[str, Any] = {"scale": scaling}
        if s_aux is not None and sinks is not None:
            raise Error(f"{type(module).__name__} gives its sinks twice, as s_aux and as sinks")
        self._row_sinks: torch.Tensor | None = None
        if (given := sinks if s_aux is None else s_aux) is not None:
            if given.ndim == 4 and qkv[0].ndim == 4:
                self._row_sinks = given.squeeze(-1)
            else:
                self.options["sinks"] = given.float().reshape(-1)
        if dropout:
            self.options["dropout"] = dropout
        if deterministic:
            self.options["deterministic"] = True

    @property
    def score(self) -> str | None:
        own = None if self.custom is None else self.custom.score
        return own if self._finish == "s" else _compose.then(own or "score", self._finish)

    @property
    def is_trained(self) -> bool:
        return torch.is_grad_enabled() and any(
            getattr(each, "requires_grad", False) for each in (*self.qkv, *self.params.values(), *self.options.values())
        )

    @property
    def own_mask(self) -> str | None:
        return None if self.custom is None else self.custom.mask

    def attend(self, attention: Attention, params: dict[str, Any], plan: Plan | None, layout: Any) -> torch.Tensor:
        q, k, v = self.qkv
        arguments: dict[str, Any] = {"params": params, "plan": plan, **layout, **self.options}
        if self._row_sinks is None:
            out: torch.Tensor = attention(q, k, v, **arguments)
            return out
        # A sink of a row's own takes its share of the weight afterwards.
        out, lse = attention(q, k, v, return_lse=True, **arguments)
        return torch.mul(out, torch.sigmoid(lse - self._row_sinks)[..., None]).to(out.dtype)

    def add_bias(self, name: str, table: Any) -> None:
        self._finish += f" + {self.element(name, table)}"
        self.params[f"maskl_{name}"] = table

    def element(self, name: str, table: Any) -> str:
        """The entry for a pair, in a table that must broadcast to [batch, heads, queries, keys]."""
        pairs = (*self.qkv[0].shape[:3], self.qkv[1].shape[2])
        if not isinstance(table, torch.Tensor) or table.ndim != 4:
            raise Error(f"{name} must be a tensor with 4 axes")
        if any(table.shape[axis] != 1 and table.shape[axis] != pairs[axis] for axis in range(4)):
            raise Error(f"{name} has the shape {tuple(table.shape)}, but [batch, heads, queries, keys] is {pairs}")
        indices = [index if table.shape[axis] != 1 else "0" for axis, index in enumerate(("b", "h", ROW, COLUMN))]
        return f"maskl_{name}[{', '.join(indices)}]"
