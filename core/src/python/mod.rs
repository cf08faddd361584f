//! The module `dask_strata._core`. Its stub, `_core.pyi`, gives the types, and `Kernels` the meaning.
//!
//! Every function takes its arguments apart, and then works without Python's lock.

mod arrays;
mod files;
mod groups;
mod moments;
mod series;
mod summaries;
mod text;
mod transforms;

use pyo3::prelude::*;

/// Dask has glibc give back every large block at once, so that each would be paid for in page faults.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pymodule]
mod _core {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::files::{Spans, outline};
    #[pymodule_export]
    use super::groups::{by_range, deal, gather, mix, mix_texts, number, renumber, unstored};
    #[pymodule_export]
    use super::moments::{measure, pool, scale};
    #[pymodule_export]
    use super::series::{select_narrow, select_wide};
    #[pymodule_export]
    use super::summaries::{
        combine, count, quantiles, query, select, slide, sort, summarise, tally,
    };
    #[pymodule_export]
    use super::text::{checksum, json_fields};
    #[pymodule_export]
    use super::transforms::{edges, further_ranks, knots, levels, running_sums, search};

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        // A panic is raised as an error, so it need not be printed too.
        std::panic::set_hook(Box::new(|_| {}));
        Ok(())
    }
}
