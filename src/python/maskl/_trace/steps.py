"""What a traced function does with real tensors alone, such as `table.tanh()`, kept so that it can be done again."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from maskl._trace.operators import leaves, replacing
from maskl._trace.text import Traced

_in_graphs: dict[int, torch.Tensor] = {}  # a CUDA graph may read these after their recipe is forgotten


@dataclass
class _Place:
    index: int


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    grad_mode: bool
    results: list[tuple[torch.dtype, int]]


def tensors_in(nest: Any) -> list[torch.Tensor]:
    return [each for each in leaves(nest) if isinstance(each, torch.Tensor)]


def without_saving_hooks() -> AbstractContextManager[Any]:
    """Checkpointing counts the tensors that autograd saves, and the second pass may not trace as the first did."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


@dataclass
class Recipe:
    """A trace without its captured tensors. Those, and then the results of its steps, are known by their places."""

    text: str
    fixed: dict[str, Any]
    places: list[tuple[str, int]]
    steps: list[_Step]
    shapes: list[tuple[int, torch.Size]]
    """Of the tensors whose shapes the text depends on."""
    on_gpu: list[torch.Tensor]
    """The constants that it holds there."""

    def bind(self, tensors: list[torch.Tensor]) -> Traced | None:
        """None if the text does not hold for these tensors."""
        if self.steps:
            tensors = list(tensors)
            with without_saving_hooks():
                for function, arguments, grad_mode, kinds in self.steps:
                    args, kwargs = replacing(_Place, lambda place: tensors[place.index], arguments)
                    with torch.set_grad_enabled(grad_mode):
                        results = tensors_in(function(*args, **kwargs))
                    if [(each.dtype, each.ndim) for each in results] != kinds:
                        return None
                    tensors.extend(results)
        for place, shape in self.shapes:
            if tensors[place].shape != shape:
                return None
        if self.on_gpu and torch.cuda.is_current_stream_capturing():
            _in_graphs.update((id(each), each) for each in self.on_gpu)
        params = self.fixed.copy()
        for name, place in self.places:
            params[name] = tensors[place]
        return Traced(self.text, params)


class Steps:
    def __init__(self, captured: Sequence[torch.Tensor]) -> None:
        self.is_repeatable = True
        self._tensors = list(captured)
        self._captured = len(captured)
        self._places = {id(each): place for place, each in enumerate(captured)}
        self._constants: dict[int, torch.Tensor] = {}
        self._shapes: dict[int, torch.Size] = {}
        self._steps: list[_Step] = []

    def is_constant(self, tensor: torch.Tensor) -> bool:
        """Whether the function made it from Python numbers alone."""
        return id(tensor) in self._constants

    def add_constants(self, tensors: Sequence[torch.Tensor]) -> None:
        self._constants.update((id(each), each) for each in tensors)

    def depend_on(self, tensor: torch.Tensor, with_shape: bool) -> None:
        if id(tensor) not in self._places:
            self.is_repeatable &= self.is_constant(tensor)
        elif with_shape:
            self._shapes[self._places[id(tensor)]] = tensor.shape

    def record(self, function: Callable[..., Any], arguments: Any, result: Any, mutates: bool) -> None:
        inputs, results = tensors_in(arguments), tensors_in(result)
        self.is_repeatable &= not mutates
        if all(self.is_constant(each) for each in inputs):
            self.add_constants(results)
            return
        if mutates:
            self._constants.clear()
        for each in inputs:
            self.depend_on(each, with_shape=False)
        # What Python learns of a tensor's contents, it may do anything with.
        self.is_repeatable &= len(results) == len(list(leaves(result)))
        if self.is_repeatable:
            held = replacing(
                torch.Tensor, lambda x: x if self.is_constant(x) else _Place(self._places[id(x)]), arguments
            )
            kinds = [(each.dtype, each.ndim) for each in results]
            self._steps.append(_Step(function, held, torch.is_grad_enabled(), kinds))
            self._places.update((id(each), place) for place, each in enumerate(results, len(self._tensors)))
            self._tensors += results

    def recipe(self, traced: Traced) -> Recipe | None:
        # Only the forward of an autograd Function was seen, so repeating that would lose its backward.
        made = self._tensors[self._captured :]
        if not self.is_repeatable or any(isinstance(each.grad_fn, BackwardCFunction) for each in made):
            return None
        fixed = {name: value for name, value in traced.params.items() if id(value) not in self._places}
        places = [(name, self._places[id(value)]) for name, value in traced.params.items() if name not in fixed]
        on_gpu = [each for each in self._constants.values() if each.is_cuda]
        return Recipe(traced.text, fixed, places, self._steps, list(self._shapes.items()), on_gpu)
