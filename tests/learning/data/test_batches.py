from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from learning.ranks import CPU, HeldBuckets, mixed

from dask_strata.learning.data import batches as module
from dask_strata.learning.data.batches import EpochLayout, epoch_batches
from dask_strata.learning.data.rows import Rows


def numbered(sizes, *, dense=False):
    shape, rows = mixed(sum(sizes), 2)
    if dense:
        shape, rows = replace(shape, n_sparse=0), replace(rows, entries=None)
    rows = replace(rows, labels=np.arange(len(rows), dtype=np.int32), weights=None)
    parts = np.split(np.arange(len(rows)), np.cumsum(sizes, dtype=int))
    return rows, HeldBuckets([rows.take(part) for part in parts]), Rows.none(shape)


def order(batches):
    return [label for batch in batches for label in batch.labels[batch.weights > 0].tolist()]


@given(st.lists(st.integers(0, 30), max_size=4), st.integers(1, 200), st.integers(1, 9))
def test_each_row_comes_once_with_its_own_entries(sizes, other_rank, batch_size):
    rows, buckets, nothing = numbered(sizes)
    layout = EpochLayout.of([len(rows), other_rank], batch_size)
    batches = list(epoch_batches(buckets, nothing, layout, [0], CPU))
    assert [len(batch.cells) for batch in batches] == [layout.slots] * layout.steps
    assert sorted(order(batches)) == list(range(len(rows)))
    for batch in batches:
        wanted = rows.take(np.array(order([batch]), int))
        assert batch.cells[: len(wanted), :2].tolist() == wanted.ranks.tolist()
        assert batch.bags.offsets[: len(wanted) + 1].tolist() == wanted.entries.indptr.tolist()
        assert batch.bags.values.tolist() == wanted.entries.data.tolist()
        assert len(batch.bags.offsets) == layout.slots + 1


@given(st.lists(st.integers(0, 30), max_size=4), st.integers(1, 200), st.integers(1, 9))
def test_each_row_comes_once_when_the_device_shuffles(sizes, other_rank, batch_size):
    rows, buckets, nothing = numbered(sizes, dense=True)
    layout = EpochLayout.of([len(rows), other_rank], batch_size)
    with mock.patch.object(module, "_shuffles"), mock.patch.object(Rows, "take", None):
        batches = list(epoch_batches(buckets, nothing, layout, [0], CPU))
    assert [len(batch.cells) for batch in batches] == [layout.slots] * layout.steps
    assert sorted(order(batches)) == list(range(len(rows)))
    assert np.ptp([len(order([batch])) for batch in batches]) <= 1
    for batch in batches:
        wanted = rows.take(np.array(order([batch]), int))
        real, spare = np.split(batch.cells.numpy(), [len(wanted)])
        np.testing.assert_array_equal(real[:, :-2], np.hstack([wanted.ranks, wanted.categories]))
        assert not spare.any()


@pytest.mark.parametrize("on_device", [False, True])
def test_the_seed_decides_the_order_and_an_epoch_resumes_where_it_was(monkeypatch, on_device):
    monkeypatch.setattr(module, "_shuffles", lambda _: on_device)
    _, buckets, nothing = numbered([20, 0, 31, 9], dense=True)
    layout = EpochLayout.of([60], 7)
    first = list(epoch_batches(buckets, nothing, layout, [1], CPU))
    assert order(first) != order(epoch_batches(buckets, nothing, layout, [2], CPU))
    assert order(first[:1]) != sorted(order(first[:1]))
    assert order(first[5:]) == order(epoch_batches(buckets, nothing, layout, [1], CPU, 5))
