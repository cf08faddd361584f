//! The CPU's kernels of dask-strata, the counting of Parquet pages, and the fields of `json`.
//!
//! Values from memory (`block`) or from files (`pages`) are poured into a `bag`, one column at a
//! time (`parts`). From a bag come a summary (`count`), its `moments`, exact answers (`select`) or
//! a tally (`search`). An array's short series need no bag, and are taken side by side (`lanes`).
//! Nothing here starts a thread, and every result is the same on every processor.

pub mod bag;
pub mod block;
pub mod coded;
pub mod count;
pub mod deal;
pub mod entries;
pub mod groups;
pub mod json;
pub mod keys;
pub mod lanes;
pub mod moments;
pub mod pages;
pub mod parts;
#[cfg(feature = "python")]
mod python;
mod repeats;
pub mod search;
pub mod select;
pub mod spacing;
mod spread;
pub mod windows;

/// So many values are converted at a time, and stay in the nearest cache.
const TILE: usize = 1024;
/// 2^64 over the golden ratio. Its multiples spread evenly.
const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;

/// What a panic said.
fn text_of(panic: &(dyn std::any::Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref().copied()).unwrap_or("no reason is known")
}
