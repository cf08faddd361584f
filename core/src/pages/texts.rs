//! A chunk of text as its dictionary and a code for each row. Other encodings are left to Arrow.

use super::Result;
use super::chunk::{Dictionary, sized};
use super::codes::Codes;
use super::sinks::{Levels, Sink};
use crate::coded::Coded;

/// The sink of one chunk.
pub struct Texts {
    rows: Coded,
    n_entries: usize,
    /// Each entry's length in four bytes, and then its text.
    page: Vec<u8>,
}

/// The parts of an Arrow dictionary array.
pub struct Parts {
    pub offsets: Vec<i64>,
    pub bytes: Vec<u8>,
    /// With -1 for a null.
    pub indices: Vec<i32>,
}

impl Texts {
    pub fn new(n_rows: usize) -> Self {
        let rows = Coded { codes: Vec::with_capacity(n_rows), keys: Vec::new() };
        Self { rows, n_entries: 0, page: Vec::new() }
    }

    pub fn parts(self) -> Result<Parts> {
        let (mut offsets, mut bytes, mut rest) = (vec![0], Vec::new(), &self.page[..]);
        for _ in 0..self.n_entries {
            let (text, after) = sized(rest)?;
            bytes.extend_from_slice(text);
            offsets.push(bytes.len() as i64);
            rest = after;
        }
        let indices = self.rows.codes.into_iter().map(|code| code as i32 - 1).collect();
        Ok(Parts { offsets, bytes, indices })
    }
}

impl Sink for Texts {
    type Key = i64;
    type Room = (u32, u32);
    const TAKES_TEXT: bool = true;

    fn begin(&mut self, room: &mut (u32, u32), dictionary: Dictionary<i64>, _: bool) {
        (self.n_entries, self.page) = (dictionary.n_entries, dictionary.bytes.to_vec());
        *room = (Coded::NULL + 1, self.n_entries as u32);
    }

    fn add_codes(
        &mut self,
        room: &mut (u32, u32),
        codes: Codes,
        chosen: Option<&[bool]>,
    ) -> Result<()> {
        self.rows.add_codes(room, codes, chosen)
    }

    fn add_keys(&mut self, _: &mut [i64]) {
        unreachable!("text comes only as codes")
    }

    fn add_nulls(&mut self, n_nulls: usize, among: Option<Levels>) -> Result<()> {
        self.rows.add_nulls(n_nulls, among)
    }

    fn end(&mut self, _: &mut (u32, u32), _: Dictionary<i64>) -> Result<()> {
        Ok(())
    }
}
