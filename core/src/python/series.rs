//! The kernel that selects from an array's short series, for each width of value.

use numpy::Element;
use pyo3::prelude::*;

use super::arrays::{In, Out, out, released};
use crate::keys::{Family, Key};
use crate::lanes::Series;

/// The pieces, their family, the outer and inner cells, and the groups' offsets and steps.
type SeriesIn<'py, K> =
    (Vec<(In<'py, K>, [usize; 3])>, Family, usize, usize, In<'py, i64>, In<'py, i64>);
type Found<'py, K> = PyResult<(Out<'py, u32>, Out<'py, K>)>;

fn select<'py, K: Key + Element, const L: usize>(
    py: Python<'py>,
    (pieces, family, outer, inner, offsets, steps): SeriesIn<K>,
    places: &[u32],
    n_ranks: usize,
) -> Found<'py, K> {
    let pieces = pieces.iter().map(|(values, layout)| (&values[..], *layout)).collect();
    let series = Series { pieces, family, outer, inner, offsets: &offsets, steps: &steps };
    let (counts, found) = released(py, || series.select::<L>(places, n_ranks))?;
    Ok((out(py, counts), out(py, found)))
}

#[pyfunction]
pub fn select_narrow<'py>(
    py: Python<'py>,
    series: SeriesIn<i32>,
    places: In<u32>,
    n_ranks: usize,
) -> Found<'py, i32> {
    select::<_, 16>(py, series, &places, n_ranks)
}

#[pyfunction]
pub fn select_wide<'py>(
    py: Python<'py>,
    series: SeriesIn<i64>,
    places: In<u32>,
    n_ranks: usize,
) -> Found<'py, i64> {
    select::<_, 8>(py, series, &places, n_ranks)
}
