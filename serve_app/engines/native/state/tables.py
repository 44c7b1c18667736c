"""Device tables that the host edits by sending only the entries that changed."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


class Tables:
    """Named int32 tensors, zero at first, that are views of one buffer.

    Because they share a buffer, any set of edits reaches the device as one copy and one scatter.
    An entry must be staged at most once between two flushes.
    """

    def __init__(self, shapes: dict[str, tuple[int, ...]], device: torch.device) -> None:
        self._places: dict[str, tuple[int, int]] = {}  # the offset, and the length of a line
        size = 0
        for name, shape in shapes.items():
            self._places[name] = size, math.prod(shape[1:])
            size += -(-math.prod(shape) // 4) * 4  # Triton specialises on 16-byte alignment
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        self._views = {
            name: self._buffer[self._places[name][0] :][: math.prod(shape)].view(shape)
            for name, shape in shapes.items()
        }
        self._indices: list[NDArray[np.int64]] = []
        self._values: list[NDArray[np.int32]] = []

    def __getitem__(self, name: str) -> Tensor:
        return self._views[name]

    def stage(self, name: str, line: int, values: ArrayLike, start: int = 0) -> None:
        """At the next flush, `table[line].flatten()[start:]` begins with `values`."""
        offset, line_length = self._places[name]
        words = np.asarray(values, np.int32).reshape(-1)
        assert start + len(words) <= line_length, f"{name} has no room for {len(words)} values"
        first = offset + line * line_length + start
        self._indices.append(np.arange(first, first + len(words)))
        self._values.append(words)

    def flush(self) -> None:
        """Apply the staged edits, in stream order, without waiting for the device."""
        if not self._indices:
            return
        edits = np.empty((2, sum(map(len, self._values))), np.int64)
        np.concatenate(self._indices, out=edits[0])
        np.concatenate(self._values, out=edits[1])
        self._indices, self._values = [], []
        indices, values = upload(edits, self._buffer.device)
        self._buffer.scatter_(0, indices, values.int())


def pinned(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """`array`, where a copy to the device need not wait. torch keeps it until the copy has run."""
    host = torch.from_numpy(array)
    return host.pin_memory() if device.type == "cuda" else host


def upload(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copy in stream order."""
    return pinned(array, device).to(device, non_blocking=True)
