"""The survey and the encoder together, against NumPy."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from dask_strata import StrataError
from dask_strata.graphs import run
from dask_strata.learning.data import survey, vocabulary
from dask_strata.learning.data.rows import MISSING_RANK, TOP_RANK
from dask_strata.pipelines.estimators.labelled import matched, training_data


def each_partition(data, function):
    return run.compute(data.feed.map("test", lambda partition: function(partition, data.layout)))


def surveyed(data, y="label", weights=None):
    features, rows = training_data(data, y, weights)
    parts = each_partition(
        rows, lambda part, layout: survey.survey(part, features, layout, 0, 0)[0]
    )
    return survey.finish(parts, features)


def encoded(encoder, data, y=None):
    (rows,) = each_partition(matched(encoder.features, data, y), encoder.encode)
    return rows


@pytest.mark.slow
@given(st.lists(st.integers(-50, 50), min_size=2, unique=True), st.lists(st.floats(-60, 60)))
def test_numbers_are_interpolated_between_evenly_spaced_knots(values, later):
    encoder, _ = surveyed(pd.DataFrame({"x": [*values, *[values[0]] * 30], "label": 0}))
    ranks = encoded(encoder, pd.DataFrame({"x": [*later, np.inf, np.nan]})).ranks[:, 0]
    expected = np.interp([*later, np.inf], sorted(values), np.linspace(0, TOP_RANK, len(values)))
    assert encoder.shape.knots == (len(values),)
    np.testing.assert_allclose(ranks[:-1], expected, atol=0.51)
    assert ranks[-1] == MISSING_RANK


def test_timestamps_and_objects_that_are_numbers_are_ranked():
    days = pd.to_datetime(["2020-01-01", "2020-01-03", None])
    frame = pd.DataFrame({"t": days, "n": pd.Series([2.0, None, 1], dtype=object), "label": 0})
    encoder, _ = surveyed(frame)
    later = pd.DataFrame({"n": [1.5], "t": pd.to_datetime(["2020-01-02"]).as_unit("s")})
    assert encoded(encoder, later).ranks.tolist() == [[TOP_RANK // 2] * 2]
    assert encoded(encoder, frame).ranks.T.tolist() == [
        [0, TOP_RANK, MISSING_RANK],
        [TOP_RANK, MISSING_RANK, 0],
    ]


def test_a_million_categories_are_capped_and_the_rare_join_the_unseen():
    ids = np.arange(10**6)
    ids[::10] = -1 - np.arange(10**5) % 50
    encoder, census = surveyed(pd.DataFrame({"id": pd.Categorical(ids), "label": 0}))
    assert census.read == 10**6 > vocabulary.MOST_COUNTED
    assert encoder.shape.n_codes == (52,)
    later = pd.DataFrame({"id": pd.array([-1, -50, 7, 10**7, None], "Int64")})
    first, second, rare, unseen, missing = encoded(encoder, later).categories[:, 0]
    assert rare == unseen
    assert len({first, second, rare, missing}) == 4


def test_sparse_rows_keep_their_stored_entries_only():
    matrix = scipy.sparse.csc_array(np.array([[0, 2.0, 0], [0, 8, np.nan], [0, 0, -3]]))
    encoder, _ = surveyed(matrix, [0, 1, 0])
    for data in (matrix, matrix.toarray(), pd.DataFrame(matrix.toarray())[[2, 1, 0]]):
        rows = encoded(encoder, data)
        assert rows.ranks.shape == (3, 0)
        assert rows.entries.indptr.tolist() == [0, 1, 2, 3]
        assert rows.entries.indices.tolist() == [1, 1, 2]
        np.testing.assert_allclose(
            rows.entries.data, np.arcsinh([2, 8, -3] / np.cbrt(48)), rtol=1e-6
        )


def test_a_sparse_feature_of_infinities_is_not_lost():
    matrix = scipy.sparse.csr_array(np.array([[np.inf], [0], [-np.inf]]))
    values = encoded(surveyed(matrix, [0, 1, 0])[0], matrix).entries.data
    np.testing.assert_allclose(values, np.arcsinh([1, -1]), rtol=1e-5)


def test_numbers_where_text_was_fitted_do_not_pass_for_unseen_values():
    frame = pd.DataFrame({"code": ["1", "2", "A"] * 5, "label": [0, 1, 1] * 5})
    encoder, _ = surveyed(frame)
    with pytest.raises(StrataError, match=r"'code' held text such as '1' .* numbers such as 2"):
        encoded(encoder, frame.assign(code=2))
    with pytest.raises(StrataError, match="'label' held numbers"):
        encoded(encoder, frame.astype(str), "label")
    with pytest.raises(StrataError, match="holds booleans"):
        encoded(encoder, frame.astype({"label": bool}), "label")
    assert not encoded(encoder, frame.assign(code=np.nan)).categories.any()


def test_labels_are_numbered_in_order_and_each_unseen_one_below_zero():
    encoder, census = surveyed(pd.DataFrame({"x": 0, "label": ["b", None, "a", "b"]}))
    assert (census.read, census.unlabelled) == (4, 1)
    later = pd.DataFrame({"x": 0, "label": ["b", "y", None, "z", "y", "a"]})
    b, y, z, y_again, a = encoded(encoder, later, "label").labels
    assert (a, b) == (0, 1)
    assert max(y, z) < 0
    assert z != y == y_again == encoded(encoder, later[4:5], "label").labels[0]


def test_sparse_features_share_a_unit_unless_they_are_far_from_it():
    matrix = scipy.sparse.csr_array(np.array([[1, 2, 1e-6, 1e6], [2, 4, 0, 0]]))
    common = 16 ** (1 / 6)
    units = surveyed(matrix, [0, 1])[0].sparse_units
    np.testing.assert_allclose(units, [common, common, 4e-6, 1e6 / 4], rtol=1e-5)


@pytest.mark.parametrize("no_data", [-3.4e38, 3.4e38])
def test_a_wild_value_leaves_the_distances_between_the_others(no_data):
    frame = pd.DataFrame({"a": [no_data, *range(8)], "b": 2.0 * np.arange(9), "label": 0})
    steps = np.diff(surveyed(frame)[0].shape.knot_values)[:, 1:-1]
    np.testing.assert_allclose(steps[1] / steps[0], 2)
