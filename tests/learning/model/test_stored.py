import numpy as np
import pytest

from dask_strata import StrataError, storage
from dask_strata.learning.model import stored
from dask_strata.learning.model.snapshot import ClassRange, Snapshot

WEIGHTS = np.arange(400, dtype=np.float32).reshape(100, 4)


def piece(start, stop):
    arrays = {"classes": WEIGHTS[start:stop], "training.mean": -WEIGHTS[start:stop]}
    body = {"bias": WEIGHTS.T, "training.count": np.array(3)} if start == 0 else {}
    return Snapshot({"step": 3, "training": {}}, body, [ClassRange(start, stop, arrays)])


def whole(snapshot, name):
    return np.concatenate([part.arrays[name] for part in snapshot.ranges])


@pytest.fixture
def restored(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_BLOCK_BYTES", 1000)
    pieces = [stored.write_ranges(str(tmp_path), piece(*ends)) for ends in [(0, 70), (70, 100)]]
    stored.save(str(tmp_path), "test", 1, Snapshot.join(pieces), {}, {})
    return stored.restore(storage.load(tmp_path, "test", 1))


def test_pieces_written_apart_come_back_as_small_blocks(restored):
    assert [part.start for part in restored.ranges] == [0, 31, 62, 70]
    assert np.array_equal(whole(restored, "training.mean"), -WEIGHTS)
    assert np.array_equal(restored.body["bias"], WEIGHTS.T)
    assert restored.body["training.count"].shape == ()
    assert np.array_equal(whole(stored.overlapping(restored, 31, 63), "classes"), WEIGHTS[31:70])


def test_the_best_model_of_a_checkpoint_has_nothing_of_training(restored):
    for checkpoint in (restored, stored.in_memory(restored)):
        model = stored.best_model(checkpoint)
        assert (list(model.meta), list(model.body)) == (["step"], ["bias"])
        assert {name for part in model.ranges for name in part.arrays} == {"classes"}
        assert np.array_equal(whole(model, "classes"), WEIGHTS)


def test_a_block_that_has_gone_is_an_error_that_says_why_it_matters(restored, tmp_path):
    next(tmp_path.glob("classes.31.classes-*")).unlink()
    with pytest.raises(StrataError, match=r"is missing.*workers must reach"):
        whole(restored, "classes")
