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
/// Entries, the offsets and the sorted keys of the segments that have none, and if rows have weights.
type EitherIn<'py> = (SegmentsIn<'py>, In<'py, i64>, In<'py, i64>, bool);

/// Calls `each` with the keys and entries of every segment that has some. It returns how many items
/// it has made so far, and those numbers become offsets.
fn by_segment(
    py: Python,
    ((offsets, keys, below, upto), starts, values, weighted): &EitherIn,
    mut each: impl FnMut(&[i64], Segment) -> usize + Send,
) -> PyResult<Vec<i64>> {
    let (offsets, keys, below, upto) = (&offsets[..], &keys[..], &below[..], &upto[..]);
    let (starts, values, weighted) = (&starts[..], &values[..], *weighted);
    released(py, || {
        let (mut made, mut distinct, mut passed) = (vec![0; offsets.len()], Vec::new(), vec![0.0]);
        for number in 0..offsets.len() - 1 {
            distinct.clear();
            passed.truncate(1);
            for alike in values[run(starts, number)].chunk_by(i64::eq) {
                passed.push(passed[distinct.len()] + alike.len() as f64);
                distinct.push(alike[0]);
            }
            let (keys, below, upto) = match run(offsets, number) {
                own if own.is_empty() => (&distinct[..], &passed[..distinct.len()], &passed[1..]),
                own => (&keys[own.clone()], &below[own.clone()], &upto[own]),
            };
            let segment = Segment { below, upto, weighted };
            made[number + 1] =
                if keys.is_empty() { made[number] } else { each(keys, segment) as i64 };
        }
        made
    })
}

/// Room for up to `most` items a segment. A vector that grows would copy itself many times.
fn room<T>((entries, starts, ..): &EitherIn, most: usize) -> Vec<T> {
    let lengths = entries.0.windows(2).chain(starts.windows(2)).map(|ends| ends[1] - ends[0]);
    Vec::with_capacity(lengths.map(|length| most.min(length as usize)).sum())
}

#[pyfunction]
pub fn knots<'py>(
    py: Python<'py>,
    segments: EitherIn,
    parts: usize,
) -> PyResult<(Ints<'py>, Ints<'py>, Floats<'py>, Floats<'py>)> {
    let most = parts + 1;
    let mut found = (room(&segments, most), room(&segments, most), room(&segments, most));
    let offsets = by_segment(py, &segments, |keys, segment| {
        found.extend(segment.knots(parts).map(|(entry, start, end)| (keys[entry], start, end)));
        found.0.len()
    })?;
    Ok((out(py, offsets), out(py, found.0), out(py, found.1), out(py, found.2)))
}

#[pyfunction]
pub fn edges<'py>(
    py: Python<'py>,
    segments: EitherIn,
    n_bins: usize,
) -> PyResult<(Ints<'py>, Ints<'py>, Out<'py, bool>)> {
    let mut found = (room(&segments, n_bins), room(&segments, n_bins));
    let offsets = by_segment(py, &segments, |keys, segment| {
        let tops = segment.tops(n_bins).into_iter();
        found.extend(tops.map(|(top, reaches)| (keys[top + usize::from(reaches)], reaches)));
        found.0.len()
    })?;
    Ok((out(py, offsets), out(py, found.0), out(py, found.1)))
}

#[pyfunction]
pub fn further_ranks<'py>(
    py: Python<'py>,
    segments: EitherIn,
    n_bins: usize,
) -> PyResult<(Ints<'py>, Floats<'py>)> {
    let mut found = Vec::new();
    let offsets = by_segment(py, &segments, |_, segment| {
        found.extend(segment.further_ranks(n_bins));
        found.len()
    })?;
    Ok((out(py, offsets), out(py, found)))
}

#[pyfunction]
pub fn running_sums<'py>(
    py: Python<'py>,
    offsets: In<i64>,
    items: In<f64>,
) -> PyResult<Floats<'py>> {
    let (offsets, mut sums) = (&offsets[..], items.to_vec());
    released(py, || {
        for at in (0..offsets.len() - 1).flat_map(|segment| run(offsets, segment).skip(1)) {
            sums[at] += sums[at - 1];
        }
    })?;
    Ok(out(py, sums))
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
