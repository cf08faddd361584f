//! One column of one row group, poured page by page into a sink.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice};
use parquet::basic::{CompressionCodec, ConvertedType, Encoding, SortOrder, Type};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{DataType, DoubleType, FloatType, Int32Type, Int64Type};
use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::Length;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor};

use super::codecs::Inflater;
use super::codes::{BEYOND, Codes, Firsts};
use super::sinks::{Levels, Sink};
use super::source::Source;
use super::{Result, damaged};
use crate::TILE;
use crate::bag::compact;
use crate::block::Tiles;
use crate::keys::{Key, Stored};

/// Old releases of parquet-mr left a dictionary's header out of its chunk's size.
const UNCOUNTED_HEADER: u64 = 100;
/// What a page may hold besides its values, each of which takes at most 4 bytes more than its size.
const SLACK: usize = 1 << 16;
/// A dictionary of up to so many bytes is read even if its chunk is said to be smaller.
const LARGE_DICTIONARY: u64 = 1 << 26;

pub struct Chunk {
    column: ColumnDescPtr,
    codec: CompressionCodec,
    /// Before its release 3, Arrow said of every page of version 2 that it was not compressed.
    always_compressed: bool,
    /// Within the file.
    pub bytes: Range<u64>,
    inflated: u64,
    pub n_rows: usize,
}

impl Chunk {
    pub fn new(
        chunk: &ColumnChunkMetaData,
        n_rows: i64,
        file_size: u64,
        writer: &str,
    ) -> Result<Self> {
        if chunk.num_values() != n_rows {
            return damaged("a row group and a column differ in their number of rows");
        }
        let data = chunk.data_page_offset();
        // Some writers give 0 for a dictionary that is not there.
        let start =
            chunk.dictionary_page_offset().filter(|&at| 0 < at && at < data).unwrap_or(data);
        let (Ok(start), Ok(size), Ok(n_rows)) =
            (u64::try_from(start), u64::try_from(chunk.compressed_size()), u32::try_from(n_rows))
        else {
            return damaged("a column chunk's place or size is out of range");
        };
        let end = (start + size).saturating_add(UNCOUNTED_HEADER).min(file_size);
        Ok(Self {
            column: chunk.column_descr_ptr(),
            codec: chunk.compression_codec(),
            always_compressed: writer.starts_with("parquet-cpp version 1."),
            bytes: start.min(end)..end,
            inflated: chunk.uncompressed_size().max(0) as u64,
            n_rows: n_rows as usize,
        })
    }

    /// Booleans are read as a dictionary of 0 and 1.
    fn stored(&self) -> Result<Stored> {
        let unsigned = self.column.sort_order() == SortOrder::UNSIGNED;
        Ok(match self.column.physical_type() {
            Type::INT32 if unsigned => Stored::U32,
            Type::INT64 if unsigned => Stored::U64,
            Type::BOOLEAN | Type::INT32 => Stored::I32,
            Type::INT64 => Stored::I64,
            Type::FLOAT => Stored::F32,
            Type::DOUBLE => Stored::F64,
            other => return damaged(format!("{other} cannot be counted")),
        })
    }

    /// Integers of 8 and 16 bits are stored in 32. As Arrow does, take their own bits alone:
    /// parquet-mr has filled the others with an unsigned number's highest.
    fn narrow<K: Key>(&self, keys: &mut [K]) {
        let (low, mask) = match self.column.converted_type() {
            ConvertedType::INT_8 => (-0x80, 0xFF),
            ConvertedType::INT_16 => (-0x8000, 0xFFFF),
            ConvertedType::UINT_8 => (0, 0xFF),
            ConvertedType::UINT_16 => (0, 0xFFFF),
            _ => return,
        };
        keys.iter_mut().for_each(|key| *key = K::cut((((*key).into() - low) & mask) + low));
    }

    /// The crate reads headers and checks checksums. It is not told of the codec: see `codecs`.
    fn pages(&self, source: &Source) -> Result<SerializedPageReader<Source>> {
        let raw = ColumnChunkMetaData::builder(self.column.clone())
            .set_data_page_offset(self.bytes.start as i64)
            .set_total_compressed_size((self.bytes.end.min(source.len()) - self.bytes.start) as i64)
            .build()?;
        Ok(SerializedPageReader::new(Arc::new(source.clone()), &raw, self.n_rows, None)?)
    }
}

/// A chunk's dictionary, which may be empty, and room in which to read it.
pub struct Dictionary<'a, K> {
    pub chunk: &'a Chunk,
    pub n_entries: usize,
    pub bytes: &'a [u8],
    stored: Stored,
    tiles: &'a mut Tiles<K>,
}

impl<K: Key> Dictionary<'_, K> {
    /// Calls `each` with tiles of the keys that `firsts` has, unless it has some that are not here.
    pub fn read_some(self, firsts: &Firsts, mut each: impl FnMut(&mut [K])) -> Result<()> {
        let (size, mut others) = (self.stored.size(), Vec::new());
        let entries =
            |codes: Range<usize>| match self.bytes.get(codes.start * size..codes.end * size) {
                Some(bytes) => Ok(bytes),
                None => damaged(BEYOND),
            };
        for &code in &firsts.others {
            others.extend_from_slice(entries(code as usize..code as usize + 1)?);
        }
        for bytes in [entries(0..firsts.next)?, &others] {
            Dictionary { bytes, tiles: &mut *self.tiles, ..self }.read(|_, keys| each(keys));
        }
        Ok(())
    }

    /// Calls `each` with the code of a tile's first entry, and its keys.
    pub fn read(self, mut each: impl FnMut(usize, &mut [K])) {
        self.tiles.keys(self.stored, self.bytes, |start, keys| {
            self.chunk.narrow(keys);
            each(start, keys);
        });
    }
}

/// The room in which chunks are read, one after another.
pub struct Pourer<S: Sink> {
    /// For pages of data, and for the dictionary, which must outlast them.
    inflaters: [Inflater; 2],
    room: S::Room,
    tiles: Tiles<S::Key>,
    /// For each row of a page, and for each of its values, whether it is wanted.
    flags: [Vec<bool>; 2],
}

impl<S: Sink> Default for Pourer<S> {
    fn default() -> Self {
        let (inflaters, room, tiles, flags) = Default::default();
        Self { inflaters, room, tiles, flags }
    }
}

impl<S: Sink> Pourer<S> {
    /// Adds some `rows` of a chunk, or only those of them that are `kept`.
    pub fn pour(
        &mut self,
        source: &Source,
        chunk: &Chunk,
        rows: Range<usize>,
        kept: Option<&[bool]>,
        sink: &mut S,
    ) -> Result<()> {
        let Self { inflaters: [inflater, for_dictionary], room, tiles, flags: [by_row, by_value] } =
            self;
        let physical = chunk.column.physical_type();
        let (is_bool, is_text) = (physical == Type::BOOLEAN, physical == Type::BYTE_ARRAY);
        if is_text != S::TAKES_TEXT {
            return damaged(format!("{physical} is not what was asked for"));
        }
        // A text takes at least the four bytes of its length.
        let stored = if is_text { Stored::I32 } else { chunk.stored()? };
        let (mut pages, mut n_entries) = (chunk.pages(source)?, 2 * usize::from(is_bool));
        let first_page;
        let mut dictionary: &[u8] = if is_bool { &[0, 0, 0, 0, 1, 0, 0, 0] } else { &[] };
        if pages.peek_next_page()?.is_some_and(|next| next.is_dict) && !is_bool {
            first_page = pages.get_next_page()?;
            let Some(Page::DictionaryPage { buf, num_values, encoding, .. }) = &first_page else {
                return damaged("a dictionary is not one");
            };
            n_entries = *num_values as usize;
            let (size, most) = (n_entries * stored.size(), chunk.inflated.max(LARGE_DICTIONARY));
            let is_plain = matches!(encoding, Encoding::PLAIN | Encoding::PLAIN_DICTIONARY);
            if !is_plain || size as u64 > most {
                return damaged("a dictionary's header is not possible");
            }
            let most = if is_text { chunk.inflated.min(LARGE_DICTIONARY) as usize } else { size };
            let whole = for_dictionary.inflate(chunk.codec, buf, most + SLACK)?;
            dictionary = first(whole, if is_text { size.max(whole.len()) } else { size })?;
        }
        let is_whole = kept.is_none() && rows.len() == chunk.n_rows;
        sink.begin(
            room,
            Dictionary { chunk, n_entries, stored, bytes: dictionary, tiles },
            is_whole,
        );
        let mut at = 0;
        while at < rows.end {
            let len = match pages.peek_next_page()? {
                Some(PageMetadata { num_levels: Some(len), is_dict: false, .. }) => len,
                _ => return damaged("a column chunk has too few rows"),
            };
            if len > chunk.n_rows - at {
                return damaged("a column chunk has too many rows");
            }
            let (own, wanted) = (at..at + len, at.max(rows.start)..rows.end.min(at + len));
            at += len;
            let kept = kept.filter(|_| !wanted.is_empty());
            let kept = kept.map(|kept| &kept[wanted.start - rows.start..wanted.end - rows.start]);
            if wanted.is_empty() || kept.is_some_and(|kept| !kept.contains(&true)) {
                pages.skip_next_page()?;
                continue;
            }
            let Some(page) = pages.get_next_page()? else { return damaged("a page is missing") };
            let (levels, values) = split(&page, chunk, len, stored, inflater)?;
            let n_values = levels.map_or(Ok(len), Codes::ones)?;
            let levels = levels.filter(|_| n_values < len);
            let (mut rows_chosen, mut chosen, mut counts) =
                (None, None, (n_values, len - n_values));
            if kept.is_some() || wanted != own {
                by_row.clear();
                by_row.resize(len, false);
                let inside = &mut by_row[wanted.start - own.start..wanted.end - own.start];
                match kept {
                    Some(kept) => inside.copy_from_slice(kept),
                    None => inside.fill(true),
                }
                (rows_chosen, chosen) = (Some(&by_row[..]), Some(&by_row[..]));
                if let Some(levels) = levels {
                    counts = without_nulls(by_row, levels, by_value)?;
                    chosen = Some(by_value);
                }
            }
            let mut add = |first: usize, bytes: &[u8]| {
                tiles.keys(stored, bytes, |start, keys| {
                    let keep = |chosen: &[bool]| compact(keys, |i, _| chosen[first + start + i]);
                    let n_kept = chosen.map(keep).unwrap_or(keys.len());
                    chunk.narrow(&mut keys[..n_kept]);
                    sink.add_keys(&mut keys[..n_kept]);
                });
            };
            let codes = |bytes, width, bare| Codes { bytes, width, len: n_values, bare };
            match page.encoding() {
                _ if n_values == 0 => {}
                Encoding::PLAIN if is_bool => {
                    sink.add_codes(room, codes(values, 1, true), chosen)?
                }
                Encoding::RLE if is_bool => {
                    sink.add_codes(room, codes(sized(values)?.0, 1, false), chosen)?
                }
                Encoding::PLAIN if !is_text => add(0, first(values, n_values * stored.size())?),
                Encoding::RLE_DICTIONARY | Encoding::PLAIN_DICTIONARY if !is_bool => {
                    let width = first(values, 1)?[0].into();
                    sink.add_codes(room, codes(&values[1..], width, false), chosen)?;
                }
                // DuckDB's deltas may need more bits than their values. The lowest 32 are the same.
                delta @ Encoding::DELTA_BINARY_PACKED if physical == Type::INT32 => {
                    decode::<Int64Type>(chunk, delta, values, n_values, |at, wide| {
                        let low = cast_slice(wide).iter().map(|&wide: &i64| wide as i32);
                        add(at, cast_slice(&low.collect::<Vec<_>>()));
                    })?;
                }
                rare => match physical {
                    Type::INT32 => decode::<Int32Type>(chunk, rare, values, n_values, add)?,
                    Type::INT64 => decode::<Int64Type>(chunk, rare, values, n_values, add)?,
                    Type::FLOAT => decode::<FloatType>(chunk, rare, values, n_values, add)?,
                    Type::DOUBLE => decode::<DoubleType>(chunk, rare, values, n_values, add)?,
                    other => return damaged(format!("{other} has no encoding {rare}")),
                },
            }
            if let Some(levels) = levels {
                sink.add_nulls(counts.1, Some(Levels(levels, rows_chosen, counts.0)))?;
            }
        }
        sink.end(room, Dictionary { chunk, n_entries, stored, bytes: dictionary, tiles })
    }
}

fn first(bytes: &[u8], size: usize) -> Result<&[u8]> {
    bytes.get(..size).map_or_else(|| damaged("a page has too few values"), Ok)
}

/// The bytes whose number stands before them, and the rest.
pub(super) fn sized(bytes: &[u8]) -> Result<(&[u8], &[u8])> {
    let split = bytes.split_first_chunk();
    let split =
        split.and_then(|(size, rest)| rest.split_at_checked(u32::from_le_bytes(*size) as usize));
    split.map_or_else(|| damaged("a page is cut short"), Ok)
}

/// A page's levels, which are 1 where a row has a value, and its values.
fn split<'a>(
    page: &'a Page,
    chunk: &Chunk,
    len: usize,
    stored: Stored,
    inflater: &'a mut Inflater,
) -> Result<(Option<Codes<'a>>, &'a [u8])> {
    let (most, is_optional) = (len * (stored.size() + 4) + SLACK, chunk.column.max_def_level() > 0);
    let (levels, values, bare) = match page {
        Page::DataPage { buf, def_level_encoding, .. } => {
            let whole = inflater.inflate(chunk.codec, buf, most)?;
            match def_level_encoding {
                _ if !is_optional => (&whole[..0], whole, false),
                Encoding::RLE => sized(whole).map(|(levels, values)| (levels, values, false))?,
                // Their bits are taken in Arrow's order, as by all who still read them.
                #[expect(deprecated)]
                Encoding::BIT_PACKED => {
                    (first(whole, len.div_ceil(8))?, &whole[len.div_ceil(8)..], true)
                }
                other => return damaged(format!("levels have no encoding {other}")),
            }
        }
        Page::DataPageV2 {
            buf, rep_levels_byte_len, def_levels_byte_len, is_compressed, ..
        } => {
            let start = *rep_levels_byte_len as usize;
            let levels = first(buf, start + *def_levels_byte_len as usize)?;
            let is_compressed = *is_compressed || chunk.always_compressed;
            let codec = if is_compressed { chunk.codec } else { CompressionCodec::UNCOMPRESSED };
            (&levels[start..], inflater.inflate(codec, &buf[levels.len()..], most)?, false)
        }
        Page::DictionaryPage { .. } => return damaged("a dictionary stands among the data"),
    };
    if page.num_values() as usize != len {
        return damaged("a page has two lengths");
    }
    Ok((is_optional.then_some(Codes { bytes: levels, width: 1, len, bare }), values))
}

/// Writes the flags of the rows that have a value. Counts those that are set, and the others.
fn without_nulls(
    by_row: &[bool],
    levels: Codes,
    by_value: &mut Vec<bool>,
) -> Result<(usize, usize)> {
    by_value.resize(by_row.len(), false);
    let (mut end, by_value) = (0, &mut by_value[..]);
    levels.tiles(|first, levels| {
        for (&flag, &level) in by_row[first..].iter().zip(levels) {
            by_value[end] = flag;
            end += level as usize;
        }
        true
    })?;
    let [n_values, n_rows] =
        [&by_value[..end], by_row].map(|own| own.iter().filter(|&&set| set).count());
    Ok((n_values, n_rows - n_values))
}

/// Has the crate decode some values, and gives `each` the number of a tile's first, and its bytes.
fn decode<T: DataType<T: Pod>>(
    chunk: &Chunk,
    encoding: Encoding,
    values: &[u8],
    n_values: usize,
    mut each: impl FnMut(usize, &[u8]),
) -> Result<()> {
    let required =
        ColumnDescriptor::new(chunk.column.self_type_ptr(), 0, 0, chunk.column.path().clone());
    let page = Page::DataPage {
        buf: values.to_vec().into(),
        num_values: n_values as u32,
        encoding,
        def_level_encoding: Encoding::RLE,
        rep_level_encoding: Encoding::RLE,
        statistics: None,
    };
    let mut reader = ColumnReaderImpl::<T>::new(Arc::new(required), Box::new(OnePage(Some(page))));
    let mut tile = Vec::new();
    for at in (0..n_values).step_by(TILE) {
        tile.clear();
        let len = TILE.min(n_values - at);
        if reader.read_records(len, None, None, &mut tile)?.1 != len {
            return damaged("a page has too few values");
        }
        each(at, cast_slice(&tile));
    }
    Ok(())
}

struct OnePage(Option<Page>);

impl Iterator for OnePage {
    type Item = std::result::Result<Page, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl PageReader for OnePage {
    fn get_next_page(&mut self) -> parquet::errors::Result<Option<Page>> {
        Ok(self.0.take())
    }

    fn peek_next_page(&mut self) -> parquet::errors::Result<Option<PageMetadata>> {
        let described = |page: &Page| PageMetadata {
            num_rows: None,
            num_levels: Some(page.num_values() as usize),
            is_dict: false,
        };
        Ok(self.0.as_ref().map(described))
    }

    fn skip_next_page(&mut self) -> parquet::errors::Result<()> {
        self.0 = None;
        Ok(())
    }
}
