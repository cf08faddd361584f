//! A column as a code for each row, and its values by group. Keys are looked up last.

use std::mem::take;

use bytemuck::cast_slice;

use crate::TILE;
use crate::block::Block;
use crate::deal::{self, Dealt, Rows};
use crate::keys::{self, Family, Stored};

/// Equal keys need not have equal codes.
pub struct Coded {
    pub codes: Vec<u32>,
    pub keys: Vec<i64>,
}

fn is_missing(code: u32, key: i64, family: Family) -> bool {
    let (low, high) = family.present();
    code == Coded::NULL || !(low..=high).contains(&key)
}

impl Coded {
    pub const NULL: u32 = 0;

    pub fn new(n_rows: usize) -> Self {
        let mut keys = Vec::with_capacity(n_rows + 1);
        keys.push(0);
        Self { codes: Vec::with_capacity(n_rows), keys }
    }

    /// Like `deal::deal`, but the rows that repeat a value in their group may become its weight.
    pub fn deal(&self, family: Family, rows: &Rows, nonzero: bool) -> Dealt {
        // A value with its weight takes the room of two.
        if 2 * rows.sizes.len() * self.keys.len() <= self.codes.len() {
            return self.counted(family, rows, nonzero);
        }
        let (low, high) = family.present::<i64>();
        let is_plain = self.keys.len() == self.codes.len() + 1
            && (1..).zip(&self.codes).fold(true, |all, (row, &code)| all & (row == code));
        let looked_up: Vec<_> = match is_plain {
            true => Vec::new(),
            false => self.codes.iter().map(|&code| self.keys[code as usize]).collect(),
        };
        let keys = if is_plain { &self.keys[1..] } else { &looked_up };
        let has_nulls = !is_plain && self.codes.contains(&Self::NULL);
        let nulls: Option<Vec<_>> = (has_nulls || keys::any_outside(keys, low, high)).then(|| {
            let is_null = |(&code, &key)| is_missing(code, key, family);
            self.codes.iter().zip(keys).map(is_null).collect()
        });
        let block = Block {
            stored: Stored::I64,
            family: if family == Family::Unsigned { family } else { Family::Whole },
            bytes: cast_slice(keys),
            offsets: &[0, keys.len() as i64],
            nulls: nulls.as_deref(),
            rows: None,
        };
        deal::deal(&block, rows, nonzero)
    }

    /// By a counter for each code in each group.
    fn counted(&self, family: Family, rows: &Rows, nonzero: bool) -> Dealt {
        let width = self.keys.len();
        let mut table = vec![0u32; rows.sizes.len() * width];
        // As in `deal::put`, two loops are quicker than one.
        let (counters, mut places) = (&mut table[..], [0; TILE]);
        for (codes, groups) in self.codes.chunks(TILE).zip(rows.groups.chunks(TILE)) {
            for ((place, code), group) in places.iter_mut().zip(codes).zip(groups) {
                *place = group * width as u32 + code;
            }
            places[..codes.len()].iter().for_each(|&place| counters[place as usize] += 1);
        }
        let is_null = |code: &usize| is_missing(*code as u32, self.keys[*code], family);
        let is_left_out = |code: &usize| nonzero && self.keys[*code] == family.zero::<i64>();
        let missing: Vec<_> = (0..width).filter(is_null).collect();
        let left_out: Vec<_> = (0..width).filter(is_left_out).collect();
        let (mut dealt, mut weights) = (Dealt { offsets: vec![0], ..Dealt::default() }, Vec::new());
        let (mut counts, mut filled) = ((Vec::new(), Vec::new()), vec![0; width + 1]);
        for (own, size) in table.chunks_mut(width).zip(rows.sizes) {
            let [n_missing, n_left_out] = [&missing, &left_out].map(|codes| {
                codes.iter().map(|&code| i64::from(take(&mut own[code]))).sum::<i64>()
            });
            counts.0.push(size - n_missing - n_left_out);
            counts.1.push(n_missing);
            let mut end = 0;
            for (first, some) in (0..).step_by(16).zip(own.chunks(16)) {
                if some.iter().fold(0, |any, n_rows| any | n_rows) > 0 {
                    for (code, &n_rows) in (first..).zip(some) {
                        filled[end] = code;
                        end += usize::from(n_rows > 0);
                    }
                }
            }
            dealt.keys.extend(filled[..end].iter().map(|&code| self.keys[code]));
            weights.extend(filled[..end].iter().map(|&code| f64::from(own[code])));
            dealt.offsets.push(dealt.keys.len() as i64);
        }
        Dealt { weights: Some(weights), counts: Some(counts), ..dealt }
    }
}
