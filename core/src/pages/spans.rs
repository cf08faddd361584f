//! Some rows of one file, whose columns are poured into sinks.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;

use bytes::Bytes;

use super::chunk::{Chunk, Pourer};
use super::sinks::Sink;
use super::source::{Source, Stamp};
use super::{Error, Result, damaged, footer, without_panic};

/// A file of up to this size is read in one go, which is quicker than a read for each column.
const SMALL_FILE: u64 = 1 << 17;
/// A store sends so many bytes in less time than it takes to answer one more request.
const HOLE: u64 = 1 << 16;

pub type Fetch = dyn Fn(&[Range<u64>]) -> std::io::Result<Vec<Bytes>> + Send + Sync;

pub enum Origin {
    Disk(PathBuf, Stamp),
    /// The file's size, and what gives the bytes of some of its ranges.
    Store(u64, Box<Fetch>),
}

pub struct Span {
    origin: Origin,
    /// The footer's length and checksum when the file was opened.
    footer: (u64, u32),
    groups: Vec<usize>,
    /// Among the rows of those row groups.
    pub rows: Range<usize>,
    /// For each column that may be asked for, its number in the file, if it has it.
    leaves: Vec<Option<usize>>,
    found: OnceLock<Found>,
}

struct Found {
    /// For each column, its chunk in each row group.
    chunks: Vec<Vec<Chunk>>,
    /// All that is needed of a file in a store.
    fetched: Option<Source>,
}

impl Span {
    pub fn new(
        origin: Origin,
        footer: (u64, u32),
        groups: Vec<usize>,
        rows: Range<usize>,
        leaves: Vec<Option<usize>>,
    ) -> Self {
        Self { origin, footer, groups, rows, leaves, found: OnceLock::new() }
    }

    /// Adds all the rows, or those that are `kept`, for each pair of a column and a sink.
    pub fn pour<S: Sink>(
        &self,
        columns: &[(usize, usize)],
        kept: Option<&[bool]>,
        pourer: &mut Pourer<S>,
        sinks: &mut [S],
    ) -> Result<()> {
        without_panic(|| {
            let (source, found) = self.open()?;
            for &(column, sink) in columns {
                let sink = &mut sinks[sink];
                if self.leaves[column].is_none() {
                    let flagged = |kept: &[bool]| kept.iter().filter(|&&kept| kept).count();
                    sink.add_nulls(kept.map_or(self.rows.len(), flagged), None)?;
                }
                let mut at = 0;
                for chunk in &found.chunks[column] {
                    let (start, end) =
                        (at.max(self.rows.start), self.rows.end.min(at + chunk.n_rows));
                    if start < end {
                        let own = start - self.rows.start..end - self.rows.start;
                        let kept = kept.map(|kept| &kept[own]);
                        pourer.pour(&source, chunk, start - at..end - at, kept, sink)?;
                    }
                    at += chunk.n_rows;
                }
            }
            Ok(())
        })
    }

    /// One column of whole row groups, in a sink for each group that has rows.
    pub fn pour_by_group<S: Sink>(
        &self,
        column: usize,
        pourer: &mut Pourer<S>,
        new_sink: impl Fn(usize) -> S,
    ) -> Result<Vec<S>> {
        without_panic(|| {
            let (source, found) = self.open()?;
            let poured = |chunk: &Chunk| {
                let mut sink = new_sink(chunk.n_rows);
                pourer.pour(&source, chunk, 0..chunk.n_rows, None, &mut sink).map(|()| sink)
            };
            found.chunks[column].iter().filter(|chunk| chunk.n_rows > 0).map(poured).collect()
        })
    }

    fn open(&self) -> Result<(Source, &Found)> {
        let source = match (&self.origin, self.found.get()) {
            (Origin::Disk(path, stamp), _) => {
                let source = Source::open(path, *stamp)?;
                if stamp.size <= SMALL_FILE {
                    source.bytes(0..stamp.size)?;
                }
                source
            }
            (_, Some(Found { fetched: Some(source), .. })) => source.clone(),
            (Origin::Store(size, fetch), _) => {
                let start =
                    if *size <= SMALL_FILE { 0 } else { size.saturating_sub(self.footer.0) };
                fetched(*size, fetch, std::iter::once(start..*size).collect())?
            }
        };
        if let Some(found) = self.found.get() {
            return Ok((source, found));
        }
        let chunks = self.chunks(&source)?;
        let Origin::Store(size, fetch) = &self.origin else {
            return Ok((source, self.found.get_or_init(|| Found { chunks, fetched: None })));
        };
        let ranges = chunks.iter().flatten().map(|chunk| chunk.bytes.clone());
        let source =
            if *size <= SMALL_FILE { source } else { fetched(*size, fetch, ranges.collect())? };
        Ok((source.clone(), self.found.get_or_init(|| Found { chunks, fetched: Some(source) })))
    }

    fn chunks(&self, source: &Source) -> Result<Vec<Vec<Chunk>>> {
        let (Origin::Disk(_, Stamp { size, .. }) | Origin::Store(size, _)) = self.origin;
        let bytes = source.bytes(size.saturating_sub(self.footer.0)..size)?;
        if crc32fast::hash(&bytes) != self.footer.1 {
            return Err(Error::Changed);
        }
        let parsed = footer::parsed(&bytes)?;
        let writer = parsed.file_metadata().created_by().unwrap_or_default();
        let chunk = |group: usize, leaf: usize| {
            let group = parsed.row_groups().get(group);
            match group.and_then(|group| Some((group.columns().get(leaf)?, group.num_rows()))) {
                Some((chunk, n_rows)) => Chunk::new(chunk, n_rows, size, writer),
                None => damaged("a column chunk is missing"),
            }
        };
        let chunks = |leaf| self.groups.iter().map(|&group| chunk(group, leaf)).collect();
        self.leaves.iter().map(|leaf| leaf.map_or(Ok(Vec::new()), chunks)).collect()
    }
}

/// Ranges that lie close together are fetched as one.
fn fetched(size: u64, fetch: &Fetch, mut ranges: Vec<Range<u64>>) -> Result<Source> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let is_near = next.start <= last.end + HOLE;
        last.end = if is_near { last.end.max(next.end) } else { last.end };
        is_near
    });
    let starts = ranges.iter().map(|range| range.start);
    Ok(Source::fetched(size, starts.zip(fetch(&ranges)?).collect()))
}
