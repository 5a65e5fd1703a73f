"""Replaying a network's kernels as one CUDA graph, so that a small batch does not wait for Python to launch them."""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

_MAX_GRAPH_COUNT = 32  # for each function; further input shapes run without a graph


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Any


class GraphReplayer:
    """Wraps a function that neither synchronises with the host nor changes its arguments.

    Calls off CUDA, or with gradients enabled, go straight to the function.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._recordings: dict[Hashable, _Recording] = {}
        self._lock = Lock()  # a recording has one set of input and output buffers

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphReplayer, (self.function,)  # graphs cannot be copied, so a copy records its own

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        leaves, structure = tree_flatten((arguments, options))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if torch.is_grad_enabled() or not all(tensor.is_cuda for tensor in tensors):
            return self.function(*arguments, **options)
        signature = tuple(
            (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf for leaf in leaves
        )
        key = signature, structure, torch.is_autocast_enabled("cuda"), torch.is_inference_mode_enabled()
        with self._lock, torch.cuda.device(tensors[0].device):
            if key not in self._recordings:
                if len(self._recordings) == _MAX_GRAPH_COUNT:
                    return self.function(*arguments, **options)
                self._recordings[key] = self._record(*tree_map_only(Tensor, torch.clone, (arguments, options)))
            graph, inputs, output = self._recordings[key]
            torch._foreach_copy_(inputs, tensors)
            graph.replay()
            return tree_map_only(Tensor, torch.clone, output)  # the next replay overwrites `output`

    def _record(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> _Recording:
        graph = torch.cuda.CUDAGraph()
        # Outputs are copied right after each replay, so all graphs can share their working memory.
        pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
        # Autocast frees its cached weights when it exits, and the graph would go on reading them.
        dtype, is_enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        with torch.autocast("cuda", dtype, is_enabled, cache_enabled=False):
            torch.clear_autocast_cache()
            self.function(*arguments, **options)  # compiles and tunes kernels, which a recording cannot do
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                output = self.function(*arguments, **options)
        inputs = [leaf for leaf in tree_flatten((arguments, options))[0] if isinstance(leaf, Tensor)]
        return _Recording(graph, inputs, output)
