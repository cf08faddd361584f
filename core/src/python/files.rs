//! Parquet files as `sources/pages.py` describes them.

use std::ops::Range;
use std::path::PathBuf;

use bytes::Bytes;
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyList, PyTuple};

use super::arrays::{Out, out, released};
use crate::pages::chunk::Pourer;
use crate::pages::footer::{self, Outline, Outliner};
use crate::pages::source::{Source, Stamp};
use crate::pages::spans::{Origin, Span};
use crate::pages::texts::{Parts, Texts};
use crate::pages::{self, Error};

/// A local file's path, size and time.
#[derive(FromPyObject)]
struct Local(PathBuf, u64, Option<i128>);

impl Local {
    fn stamp(&self) -> Stamp {
        Stamp { size: self.1, modified_ns: self.2 }
    }
}

/// Has `blame` raise the error for a file, from its number and the cause, or None if it changed.
fn blamed(blame: &Bound<PyAny>, number: usize, error: Error) -> PyErr {
    let cause = match error {
        Error::Changed => None,
        Error::Damaged(what) => Some(PyValueError::new_err(what)),
        Error::Io(error) => Some(match error.raw_os_error() {
            Some(errno) => PyOSError::new_err((errno, error.to_string())),
            None => error.into(),
        }),
    };
    let raised = blame.call1((number, cause.map(|cause| cause.into_value(blame.py()))));
    raised.err().unwrap_or_else(|| PyValueError::new_err("A file cannot be read."))
}

/// For each local file or footer: the footer's length and checksum, the number of its schema, its
/// row groups' rows and bytes, its columns' flags, and the footer if the schema is new or `whole`.
/// Of a footer that is left to Arrow, all between the checksum and the footer is None.
#[pyfunction]
pub fn outline<'py>(
    files: Vec<Bound<'py, PyAny>>,
    whole: bool,
    blame: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyList>> {
    let py = blame.py();
    let given = files.iter().map(|file| match file.cast::<PyBytes>() {
        Ok(footer) => Ok(Err(Bytes::copy_from_slice(footer.as_bytes()))),
        Err(_) => file.extract::<Local>().map(Ok),
    });
    let given = given.collect::<PyResult<Vec<_>>>()?;
    let (mut outliner, mut n_schemas) = (Outliner::default(), 0);
    let mut outline = |file: Result<Local, Bytes>| -> pages::Result<_> {
        let footer = footer::read(&match file {
            Ok(local) => Source::open(&local.0, local.stamp())?,
            Err(footer) => Source::fetched(footer.len() as u64, vec![(0, footer)]),
        })?;
        let (found, stamp) = (outliner.outline(&footer)?, (footer.len(), crc32fast::hash(&footer)));
        let is_new = found.as_ref().is_some_and(|found| found.schema == n_schemas);
        n_schemas += usize::from(is_new);
        let footer = (whole || is_new || found.is_none()).then_some(footer);
        Ok((stamp, found, footer))
    };
    let found = released(py, || {
        let each = given.into_iter().enumerate();
        each.map(|(number, file)| outline(file).map_err(|error| (number, error))).collect()
    })?;
    let found: Vec<_> = Result::map_err(found, |(number, error)| blamed(&blame, number, error))?;
    let list = PyList::empty(py);
    for (stamp, outline, footer) in found {
        let footer = footer.map(|footer| PyBytes::new(py, &footer));
        let Some(Outline { schema, rows, bytes, flags }) = outline else {
            list.append((stamp, py.None(), py.None(), py.None(), py.None(), footer))?;
            continue;
        };
        let (rows, bytes) = (PyTuple::new(py, rows)?, PyTuple::new(py, bytes)?);
        list.append((stamp, schema, rows, bytes, flags, footer))?;
    }
    Ok(list)
}

#[derive(FromPyObject)]
enum OriginIn {
    Disk(Local),
    /// The size, and a function that fetches ranges, each given by its start and its end.
    Store(u64, Py<PyAny>),
}

type TextsOut<'py> = (Out<'py, i64>, Out<'py, u8>, Out<'py, i32>);
type SpanIn = (OriginIn, (u64, u32), Vec<usize>, usize, usize, Vec<Option<usize>>);

/// Spans of Parquet files. Each is where its file is, its footer's length and checksum, its row
/// groups, the first row and the number of rows among those, and where its file has each column.
#[pyclass(frozen, module = "dask_strata._core")]
pub struct Spans {
    pub spans: Vec<Span>,
    blame: Py<PyAny>,
}

#[pymethods]
impl Spans {
    #[new]
    fn new(spans: Vec<SpanIn>, blame: Py<PyAny>) -> Self {
        let spans = spans.into_iter().map(|(origin, footer, groups, start, n_rows, leaves)| {
            let origin = match origin {
                OriginIn::Disk(local) => Origin::Disk(local.0.clone(), local.stamp()),
                OriginIn::Store(size, fetch) => {
                    Origin::Store(size, Box::new(move |ranges| Ok(fetched(&fetch, ranges)?)))
                }
            };
            Span::new(origin, footer, groups, start..start + n_rows, leaves)
        });
        Self { spans: spans.collect(), blame }
    }

    /// A column of text as the offsets, bytes and indices of each of the spans' row groups.
    /// None unless all its pages are sound and hold codes.
    fn texts<'py>(&self, py: Python<'py>, column: usize) -> PyResult<Option<Vec<TextsOut<'py>>>> {
        let mut pourer = Pourer::default();
        let parts = |span: &Span| {
            let groups = span.pour_by_group(column, &mut pourer, Texts::new).ok()?;
            groups.into_iter().map(|texts| texts.parts().ok()).collect::<Option<Vec<_>>>()
        };
        let found: Option<Vec<_>> = released(py, || self.spans.iter().map(parts).collect())?;
        let arrays = |own: Parts| (out(py, own.offsets), out(py, own.bytes), out(py, own.indices));
        Ok(found.map(|found| found.into_iter().flatten().map(arrays).collect()))
    }
}

impl Spans {
    pub fn blamed(&self, py: Python, span: usize, error: Error) -> PyErr {
        blamed(self.blame.bind(py), span, error)
    }
}

fn fetched(fetch: &Py<PyAny>, ranges: &[Range<u64>]) -> PyResult<Vec<Bytes>> {
    let ranges: Vec<_> = ranges.iter().map(|range| (range.start, range.end)).collect();
    let found: Vec<PyBackedBytes> = Python::attach(|py| fetch.call1(py, (ranges,))?.extract(py))?;
    Ok(found.into_iter().map(Bytes::from_owner).collect())
}
