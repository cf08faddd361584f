import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dask_strata.errors import StrataError
from dask_strata.learning.nn.shards import shard_index, shard_range


def test_the_last_shard_owns_the_last_classes():
    assert shard_index(list(range(10)), 10, 3, 2).tolist() == [-1] * 8 + [0, 1]
    assert [shard_range(7, 3, s) for s in range(3)] == [(0, 3), (3, 6), (6, 7)]
    assert shard_range(2, 3, 2) == (2, 2)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(-5, 99))
def test_it_follows_its_definition(n_classes, n_shards, ignored):
    size = -(-n_classes // n_shards)
    for shard in range(n_shards):
        wanted = [x % size if x // size == shard else ignored for x in range(n_classes)]
        for labels in np.arange(n_classes, dtype=np.uint8), torch.arange(n_classes).int():
            found = shard_index(labels[:, None], n_classes, n_shards, shard, ignored)
            assert type(found) is type(labels)
            assert found[:, 0].tolist() == wanted


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([3, 10], 10, 3, 0), "one is 10"),
        (([-1], 10, 3, 0), "one is -1"),
        (([1.5], 10, 3, 0), "integers"),
        ((torch.ones(2), 10, 3, 0), "integers"),
        (([1], 10, 3, 3), "shard_id"),
        (([1], 10, 0, 0), "nshards"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(StrataError, match=message):
        shard_index(*arguments)


def test_what_a_client_needs_imports_no_pytorch():
    code = (
        "import sys; from dask_strata.learning.train import contracts, recipe;"
        "from dask_strata.learning.nn import shards; from dask_strata.learning.model import tally;"
        "shards.shard_index([1], 2, 2, 1); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
