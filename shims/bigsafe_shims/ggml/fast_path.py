"""Finds the large nodes of a graph with vectorized reads, without a Python loop over nodes."""

import ctypes
import sys
from typing import Any

import numpy as np

from .bindings import Graph

_WORD = 8
# Reads the words at given indices of the address space, which is viewed from word 1 to avoid null.
# The array itself is not kept, because printing it, as a debugger might, would crash.
_read_words = np.frombuffer(
    memoryview((ctypes.c_int64 * (sys.maxsize // _WORD)).from_address(_WORD)), np.int64
).take


class GraphScanner:
    def __init__(self, tensor_type: Any) -> None:
        def get_offsets(field: Any) -> Any:
            return np.arange(field.offset, field.offset + field.size, _WORD)[:, None] // _WORD - 1

        self._sources = get_offsets(tensor_type.src)
        self._extents, self._strides = get_offsets(tensor_type.ne), get_offsets(tensor_type.nb)

    def find_large_nodes(self, graph: Graph, limit: int) -> list[int]:
        """Return the indices of nodes with a tensor over `limit` bytes or `limit / 2` elements."""
        count = graph.n_nodes
        if not count:
            return []
        nodes = np.frombuffer(ctypes.string_at(graph.nodes, count * _WORD), np.int64) // _WORD
        tensors = np.concatenate((nodes, _read_words(nodes + self._sources).ravel() // _WORD))
        (indices,) = tensors.nonzero()
        tensors = tensors[indices]
        extents = _read_words(tensors + self._extents)
        strides = _read_words(tensors + self._strides)
        max_extents = np.maximum(((extents - 1) * strides).sum(0) + 1, 2 * extents.prod(0))
        return sorted(set((indices[max_extents > limit] % count).tolist()))
