//! The kernels that choose knots and edges from a summary, and place values among them.

use pyo3::prelude::*;

use super::arrays::{BlockIn, In, Out, out, released};
use crate::block::run;
use crate::search::{Cuts, Knots};
use crate::spacing::Segment;

type Ints<'py> = Out<'py, i64>;
type Floats<'py> = Out<'py, f64>;
/// The offsets, the keys, and two numbers for each key.
type SegmentsIn<'py> = (In<'py, i64>, In<'py, i64>, In<'py, f64>, In<'py, f64>);

/// Calls `each` with the keys and entries of every segment that has some. It returns how many items
/// it has made so far, and those numbers become offsets.
fn by_segment(
    py: Python,
    (offsets, keys, below, upto): &SegmentsIn,
    weighted: bool,
    mut each: impl FnMut(&[i64], Segment) -> usize + Send,
) -> PyResult<Vec<i64>> {
    let (offsets, keys, below, upto) = (&offsets[..], &keys[..], &below[..], &upto[..]);
    released(py, || {
        let mut made = vec![0; offsets.len()];
        for number in 0..offsets.len() - 1 {
            let own = run(offsets, number);
            let segment =
                Segment { below: &below[own.clone()], upto: &upto[own.clone()], weighted };
            made[number + 1] =
                if own.is_empty() { made[number] } else { each(&keys[own], segment) as i64 };
        }
        made
    })
}

#[pyfunction]
pub fn knots<'py>(
    py: Python<'py>,
    summary: SegmentsIn,
    weighted: bool,
    parts: usize,
) -> PyResult<(Ints<'py>, Ints<'py>, Floats<'py>, Floats<'py>)> {
    let mut found = (Vec::new(), Vec::new(), Vec::new());
    let offsets = by_segment(py, &summary, weighted, |keys, segment| {
        found.extend(segment.knots(parts).map(|(entry, start, end)| (keys[entry], start, end)));
        found.0.len()
    })?;
    Ok((out(py, offsets), out(py, found.0), out(py, found.1), out(py, found.2)))
}

#[pyfunction]
pub fn edges<'py>(
    py: Python<'py>,
    summary: SegmentsIn,
    weighted: bool,
    n_bins: usize,
) -> PyResult<(Ints<'py>, Ints<'py>, Out<'py, bool>)> {
    let mut found = (Vec::new(), Vec::new());
    let offsets = by_segment(py, &summary, weighted, |keys, segment| {
        let tops = segment.tops(n_bins).into_iter();
        found.extend(tops.map(|(top, reaches)| (keys[top + usize::from(reaches)], reaches)));
        found.0.len()
    })?;
    Ok((out(py, offsets), out(py, found.0), out(py, found.1)))
}

#[pyfunction]
pub fn deciding_ranks<'py>(
    py: Python<'py>,
    below: In<f64>,
    upto: In<f64>,
    weighted: bool,
    n_bins: usize,
) -> PyResult<(Floats<'py>, Floats<'py>)> {
    let segment = Segment { below: &below, upto: &upto, weighted };
    let (light, cuts) = released(py, || {
        let heavy = segment.heavy(n_bins);
        let (mut cuts, _) = segment.cut_ranks(&heavy, n_bins);
        cuts.extend(heavy.iter().map(|&entry| segment.below[entry]));
        (segment.light_ranks(&heavy, n_bins), cuts)
    })?;
    Ok((out(py, light), out(py, cuts)))
}

#[pyfunction]
pub fn search<'py>(
    py: Python<'py>,
    block: BlockIn,
    offsets: In<i64>,
    keys: In<i64>,
    homes: Option<In<i32>>,
) -> PyResult<Out<'py, i32>> {
    let cuts = Cuts { offsets: &offsets, keys: &keys, homes: homes.as_deref() };
    let block = block.block();
    Ok(out(py, released(py, || crate::search::search(&block, &cuts))?))
}

#[pyfunction]
pub fn levels<'py>(
    py: Python<'py>,
    block: BlockIn,
    knots: SegmentsIn,
    homes: Option<In<i32>>,
) -> PyResult<Floats<'py>> {
    let cuts = Cuts { offsets: &knots.0, keys: &knots.1, homes: homes.as_deref() };
    let (block, knots) = (block.block(), Knots { cuts, starts: &knots.2, ends: &knots.3 });
    Ok(out(py, released(py, || crate::search::levels(&block, &knots))?))
}
