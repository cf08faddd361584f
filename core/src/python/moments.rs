//! The kernels that make, pool and scale moments. Each segment's four numbers follow one another.

use pyo3::prelude::*;

use super::arrays::{In, Out, out, released};
use crate::block::run;
use crate::keys::Family;
use crate::moments::{self, Moments};

fn flat(each: impl Iterator<Item = Moments>) -> Vec<f64> {
    each.map(<[f64; 4]>::from).collect::<Vec<_>>().into_flattened()
}

/// `families` has each segment's: 1 for floats, 2 for uint64, and otherwise 0.
#[pyfunction]
pub fn measure<'py>(
    py: Python<'py>,
    offsets: In<i64>,
    keys: In<i64>,
    weights: Option<In<f64>>,
    families: In<i64>,
) -> PyResult<Out<'py, f64>> {
    let (offsets, keys, weights) = (&offsets[..], &keys[..], weights.as_deref());
    let mut pairs = Vec::new();
    let measured = families.iter().enumerate().map(move |(segment, &family)| {
        let family = [Family::Whole, Family::Float, Family::Unsigned][family as usize];
        let keys = &keys[run(offsets, segment)];
        let Some(weights) = weights else { return Moments::of(keys, family) };
        pairs.clear();
        pairs.extend(keys.iter().copied().zip(weights[run(offsets, segment)].iter().copied()));
        Moments::of(&pairs, family)
    });
    Ok(out(py, released(py, || flat(measured))?))
}

#[pyfunction]
pub fn pool<'py>(
    py: Python<'py>,
    parts: In<f64>,
    starts: In<i64>,
    stops: In<i64>,
) -> PyResult<Out<'py, f64>> {
    let parts = parts.as_chunks().0;
    let ranges = starts.iter().zip(&*stops).map(|(&start, &stop)| start as usize..stop as usize);
    Ok(out(py, released(py, || flat(moments::pool(parts, ranges)))?))
}

#[pyfunction]
pub fn scale<'py>(
    py: Python<'py>,
    parts: In<f64>,
    times: In<f64>,
    over: In<f64>,
) -> PyResult<Out<'py, f64>> {
    let each = parts.as_chunks().0.iter().zip(times.iter().zip(&*over));
    let scaled = each.map(|(&part, (&times, &over))| Moments::from(part).scaled(times, over));
    Ok(out(py, released(py, || flat(scaled))?))
}
