"""The class weights that prediction keeps on a GPU from one partition to the next.

A process keeps those of one model: until the model is dropped, another predicts, or a fit begins.
"""

import threading
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

#: Each block of class weights, after the number of its first class.
Blocks = Iterable[tuple[int, Tensor]]

_SHARE_OF_FREE_MEMORY = 0.25

_loading = threading.Lock()
_kept: dict[tuple[int, torch.device], Blocks] = {}


def keeping(model: object, blocks: Blocks, n_bytes: int, device: torch.device) -> Blocks:
    """Return the model's blocks. ``blocks`` loads them lazily, and serves if there is no room."""
    if device.type == "cpu":
        return blocks
    key = id(model), device
    with _loading:
        if (kept := _kept.get(key)) is not None:
            return kept
        forget()
        if n_bytes > _SHARE_OF_FREE_MEMORY * _free_bytes(device):
            return blocks
        kept = _kept[key] = list(blocks)
        weakref.finalize(model, _kept.pop, key, None)
        return kept


def forget() -> None:
    _kept.clear()


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]
