"""Runs the fused softmax without a GPU, in Triton's interpreter.

Triton chooses the interpreter when it is imported, so this takes a process of its own.
"""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from dask_strata.learning.nn import fused_softmax


def interpreter_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_interpret)


def use(tiling, n_processors=2):
    fused_softmax.card_of = lambda _: (tiling, n_processors)


def _interpret():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, truncate = InterpreterBuilder.create_dot, InterpreterBuilder.create_fp_trunc

    # The interpreter multiplies the bits of bfloat16 as integers, and rounds to it towards zero.
    def widened(operand):
        if operand.dtype != tl.bfloat16:
            return operand
        return TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounded(builder, source, wanted):
        if wanted.scalar != tl.bfloat16:
            return truncate(builder, source, wanted)
        bits = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return TensorHandle(bits.numpy(), tl.bfloat16)

    InterpreterBuilder.create_fp_trunc = rounded
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(
        builder, widened(a), widened(b), *rest
    )

    # It runs one kernel at a time, and the tests' worker ranks are threads.
    launch, turn = fused_softmax.launch, threading.Lock()

    def in_turn(*arguments, **options):
        with turn:
            launch(*arguments, **options)

    fused_softmax.launch = in_turn
    use(fused_softmax.LARGE_TILES)
