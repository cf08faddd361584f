//! Stretches of text files: their checksums, and the fields of JSON Lines.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::arrays::{Out, out, released};
use crate::json::{self, Refusal, Rules, Wanted};

/// The parent, name, kinds and number of nulls, and then the places, valid bits, words and text.
type FieldOut<'py> =
    (usize, Option<String>, u8, usize, Out<'py, i64>, Out<'py, u8>, Out<'py, i64>, Out<'py, u8>);

#[pyfunction]
pub fn checksum(py: Python, data: &[u8]) -> PyResult<u32> {
    released(py, || crc32fast::hash(data))
}

#[pyfunction]
pub fn json_fields<'py>(
    py: Python<'py>,
    data: &[u8],
    wanted: Option<Vec<Wanted>>,
    limits: (usize, usize),
    missing: (Vec<String>, Vec<f64>),
) -> PyResult<Vec<FieldOut<'py>>> {
    let ((deepest, most_fields), (missing_texts, missing_numbers)) = (limits, missing);
    let rules = Rules { deepest, most_fields, missing_texts, missing_numbers };
    let finished = |mut field: json::Field| (field.finish(), field);
    let found: Result<Vec<_>, _> = released(py, || {
        Ok(json::fields_of(data, wanted, &rules)?.into_iter().map(finished).collect())
    })?;
    let fields = found.map_err(|(offset, refusal): (usize, Refusal)| match refusal {
        Refusal::Broken(cause) => PyValueError::new_err((offset, "broken", cause)),
        Refusal::NoObject => PyValueError::new_err((offset, "no object")),
        Refusal::TooDeep => PyValueError::new_err((offset, "deep")),
        Refusal::TooWide => PyValueError::new_err((offset, "wide")),
        Refusal::Rounded(field, value) => PyValueError::new_err((offset, "rounded", field, value)),
    })?;
    let fields = fields.into_iter().map(|((kinds, n_nulls, valid), own)| {
        let (places, words, text) = (out(py, own.places), out(py, own.words), out(py, own.text));
        (own.parent, own.name, kinds, n_nulls, places, out(py, valid), words, text)
    });
    Ok(fields.collect())
}
