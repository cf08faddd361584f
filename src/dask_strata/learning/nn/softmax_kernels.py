"""The two passes of the fused softmax, in Triton. Only `fused_softmax` imports this, on a GPU.

A program holds one tile of vectors and streams the other side past it, so scores exist only in
registers. Every array is contiguous and padded to whole tiles, so nothing is masked. Scores and
their offsets are in base 2. Sizes are not specialised, so one binary serves a width for any batch.
"""

# Triton reads annotations, and takes its own types only.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["n_tiles"])
def first_pass(
    embeddings, targets, weights, offsets, tops, sums, vectors, n_tiles,
    width: tl.constexpr, held: tl.constexpr, streamed: tl.constexpr,
):  # fmt: skip
    """For a tile of rows and a part of the classes: the rivals' top score, and sums relative to it.

    The sums are of the rivals' exponentials, and of their vectors weighted by those.
    """
    rows, across = tl.program_id(0) * held + tl.arange(0, held), tl.arange(0, width)
    part, n_parts = tl.program_id(1), tl.num_programs(1)
    own = tl.load(embeddings + rows[:, None] * width + across[None, :])
    target = tl.load(targets + rows)
    # Finite, so that a tile without rivals gives no NaN.
    top = tl.full([held], -1e30, tl.float32)
    total = tl.zeros([held], tl.float32)
    vector = tl.zeros([held, width], tl.float32)
    within = tl.arange(0, streamed)
    for tile in range(part, n_tiles, n_parts):
        first = tile * streamed
        # A shard may have more than 2**31 weights.
        start = weights + tl.cast(first, tl.int64) * width
        others = tl.load(start + within[:, None] * width + across[None, :])
        scores = tl.dot(own, tl.trans(others)) * 1.4426950408889634
        scores += tl.load(offsets + first + within)[None, :]
        scores = tl.where(within[None, :] == (target - first)[:, None], -float("inf"), scores)
        new_top = tl.maximum(top, tl.max(scores, 1))
        chances, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * shrink + tl.sum(chances, 1)
        vector = tl.dot(chances.to(others.dtype), others, vector * shrink[:, None])
        top = new_top
    places = part * tl.num_programs(0) * held + rows
    tl.store(tops + places, top)
    tl.store(sums + places, total)
    tl.store(vectors + places[:, None] * width + across[None, :], vector)


@triton.jit(do_not_specialize=["n_tiles"])
def second_pass(
    embeddings, targets, weights, offsets, log_sums, gradient, n_tiles,
    width: tl.constexpr, held: tl.constexpr, streamed: tl.constexpr,
):  # fmt: skip
    """For a tile of classes: the gradient from all rows of which they are rivals.

    ``log_sums`` is each row's log-sum-exp less the log of its share in the loss.
    """
    classes, across = tl.program_id(0) * held + tl.arange(0, held), tl.arange(0, width)
    own = tl.load(weights + classes[:, None] * width + across[None, :])
    offset = tl.load(offsets + classes)
    vector = tl.zeros([held, width], tl.float32)
    within = tl.arange(0, streamed)
    for tile in range(n_tiles):
        first = tile * streamed
        others = tl.load(embeddings + first * width + within[:, None] * width + across[None, :])
        scores = tl.dot(own, tl.trans(others)) * 1.4426950408889634 + offset[:, None]
        chances = tl.exp2(scores - tl.load(log_sums + first + within)[None, :])
        is_target = classes[:, None] == tl.load(targets + first + within)[None, :]
        vector = tl.dot(tl.where(is_target, 0.0, chances).to(others.dtype), others, vector)
    tl.store(gradient + classes[:, None] * width + across[None, :], vector)
