//! Placing keys among ascending cuts: their slots, their levels, and a tally of each slot.

use std::hint::{black_box, select_unpredictable};
use std::ops::Range;

use crate::TILE;
use crate::bag::Bag;
use crate::block::{Block, Tiles, run};
use crate::keys::{Family, Item, Key, float_of};
use crate::spread::{MOST_BUCKETS, Spread};

const BUCKETS_A_CUT: usize = 16;
const LANES: usize = 32;

/// Finds how many cuts lie below each key.
struct Searcher<'a> {
    cuts: &'a [i64],
    /// Where there are enough keys to pay for it: the first cut in or after each bucket.
    index: Option<(Spread<i64>, Vec<u32>)>,
}

impl<'a> Searcher<'a> {
    fn new(cuts: &'a [i64], n_keys: usize) -> Self {
        if cuts.len() < 2 || n_keys < 2 * TILE + 8 * cuts.len() {
            return Self { cuts, index: None };
        }
        let n_buckets = (BUCKETS_A_CUT * cuts.len()).clamp(1024, MOST_BUCKETS);
        let spread = Spread::of_cuts(cuts, n_buckets);
        let mut first = vec![0; n_buckets + 1];
        for &cut in cuts {
            first[spread.bucket(cut) + 1] += 1;
        }
        for bucket in 0..n_buckets {
            first[bucket + 1] += first[bucket];
        }
        Self { cuts, index: Some((spread, first)) }
    }

    /// For at most a tile of keys.
    fn slots(&self, keys: &[i64], slots: &mut [i32]) {
        let cuts = self.cuts;
        let Some((spread, first)) = &self.index else {
            for (slot, &key) in slots.iter_mut().zip(keys) {
                *slot = cuts.partition_point(|&cut| cut < key) as i32;
            }
            return;
        };
        let mut buckets = [0; TILE];
        spread.locate(keys, &mut buckets);
        let is_below = |at: usize, key| cuts.get(at).is_some_and(|&cut| cut < key);
        for ((slot, &key), &bucket) in slots.iter_mut().zip(keys).zip(&buckets) {
            // Most buckets have no cut or one.
            let mut at = first[usize::from(bucket)] as usize;
            at += usize::from(is_below(at, key));
            if is_below(at, key) {
                let end = first[usize::from(bucket) + 1] as usize;
                at += cuts[at..end].partition_point(|&cut| cut < key);
            }
            *slot = at as i32;
        }
    }
}

/// Segments of ascending keys.
pub struct Cuts<'a> {
    pub offsets: &'a [i64],
    pub keys: &'a [i64],
    /// The segment of each of a block's values. Without them, it is that of the value's column.
    pub homes: Option<&'a [i32]>,
}

impl Cuts<'_> {
    /// The cuts of the value at a place in the block.
    fn own(&self, column: usize, at: usize) -> Range<usize> {
        run(self.offsets, self.homes.map_or(column, |homes| homes[at] as usize))
    }

    /// Calls `each` with a tile's column and place in the block, its keys, and their slots.
    fn place(&self, block: &Block, mut each: impl FnMut(usize, usize, &[i64], &[i32])) {
        let (tiles, mut slots) = (&mut Tiles::default(), [0; TILE]);
        for column in 0..block.n_columns() {
            let n_keys = run(block.offsets, column).len();
            let searcher = || Searcher::new(&self.keys[run(self.offsets, column)], n_keys);
            let searcher = self.homes.is_none().then(searcher);
            block.read(column, tiles, |at, keys, missing| {
                let slots = &mut slots[..keys.len()];
                match &searcher {
                    Some(searcher) => searcher.slots(keys, slots),
                    None => self.slots_abreast(column, at, keys, slots),
                }
                for (slot, &missing) in slots.iter_mut().zip(missing.unwrap_or_default()) {
                    *slot |= -i32::from(missing);
                }
                each(column, at, keys, slots);
            });
        }
    }

    /// Binary searches that take each step together, so that their waits for memory overlap.
    fn slots_abreast(&self, column: usize, at: usize, keys: &[i64], slots: &mut [i32]) {
        for (number, (keys, slots)) in keys.chunks(LANES).zip(slots.chunks_mut(LANES)).enumerate() {
            let own = |lane: usize| self.own(column, at + number * LANES + lane);
            let (mut lanes, mut longest) = ([(0, 0); LANES], 0);
            for (lane, state) in lanes[..keys.len()].iter_mut().enumerate() {
                *state = (own(lane).start, own(lane).len());
                longest = longest.max(state.1);
            }
            for _ in 0..usize::BITS - longest.leading_zeros() {
                for ((first, left), &key) in lanes.iter_mut().zip(keys) {
                    let cut = self.keys[(*first + *left / 2).min(self.keys.len() - 1)];
                    *first += select_unpredictable(cut < key, *left - *left / 2, 0);
                    *left /= 2;
                }
            }
            for (lane, slot) in slots.iter_mut().enumerate() {
                *slot = (lanes[lane].0 - own(lane).start) as i32;
            }
        }
    }
}

/// Each value's slot among its cuts, or -1 if it is missing.
pub fn search(block: &Block, cuts: &Cuts) -> Vec<i32> {
    let mut found = Vec::with_capacity(block.len());
    cuts.place(block, |_, _, _, slots| found.extend_from_slice(slots));
    found
}

/// Cuts, and the levels at which each starts and ends.
pub struct Knots<'a> {
    pub cuts: Cuts<'a>,
    pub starts: &'a [f64],
    pub ends: &'a [f64],
}

/// Each value's level, as `Kernels.levels` defines it.
pub fn levels(block: &Block, Knots { cuts, starts, ends }: &Knots) -> Vec<f64> {
    let (is_float, mut found) = (block.family == Family::Float, Vec::with_capacity(block.len()));
    // Whole numbers are subtracted first, and so lose no digits.
    let distance = |high: i64, low: i64| match is_float {
        true => float_of(high) - float_of(low),
        false => high.abs_diff(low) as f64,
    };
    let level = |key: i64, slot: i32, own: Range<usize>| {
        if slot < 0 || own.is_empty() {
            return f64::NAN;
        }
        let next = own.start + slot as usize;
        if slot == 0 || next == own.end {
            return f64::from(u8::from(slot > 0));
        }
        let (left, right) = (cuts.keys[next - 1], cuts.keys[next]);
        if key == right {
            return if next + 1 == own.end { 1.0 } else { (starts[next] + ends[next]) / 2.0 };
        }
        let (base, width) = (ends[next - 1], distance(right, left));
        if width < f64::INFINITY {
            return base + distance(key, left) / width * (starts[next] - base);
        }
        if float_of(left) == f64::NEG_INFINITY { starts[next] } else { base }
    };
    cuts.place(block, |column, at, keys, slots| {
        if cuts.homes.is_some() {
            // Fetched in a loop that does nothing else, the knots' waits for memory overlap.
            let next =
                |(i, &slot): (usize, &i32)| cuts.own(column, at + i).start + slot.max(0) as usize;
            let nexts = slots.iter().enumerate().map(next).filter(|&next| next < starts.len());
            black_box(
                nexts.fold(0, |all, next| all ^ starts[next].to_bits() ^ ends[next].to_bits()),
            );
        }
        let placed = keys.iter().zip(slots).enumerate();
        found.extend(placed.map(|(i, (&key, &slot))| level(key, slot, cuts.own(column, at + i))));
    });
    found
}

#[derive(Clone, Copy)]
pub struct Slot {
    pub rows: i64,
    pub weight: f64,
    pub low: i64,
    pub high: i64,
}

/// What lies in the slots of some columns, and the values of those that are collected.
#[derive(Default)]
pub struct Tally {
    pub slots: Vec<Slot>,
    pub keys: Vec<i64>,
    /// Empty, unless rows have weights.
    pub weights: Vec<f64>,
}

impl Tally {
    /// Appends the slots of a closed bag. `collect` has a flag for each.
    pub fn add<K: Key>(&mut self, bag: &Bag<K>, weighted: bool, cuts: &[i64], collect: &[bool]) {
        let searcher = Searcher::new(cuts, bag.singles.len() + bag.pairs.len());
        let blank = Slot { rows: 0, weight: 0.0, low: i64::MAX, high: i64::MIN };
        self.slots.resize(self.slots.len() + collect.len(), blank);
        self.add_items(&bag.singles, bag.family, weighted, &searcher, collect);
        self.add_items(&bag.pairs, bag.family, weighted, &searcher, collect);
    }

    fn add_items<T: Item>(
        &mut self,
        items: &[T],
        family: Family,
        weighted: bool,
        searcher: &Searcher,
        collect: &[bool],
    ) {
        let first = self.slots.len() - collect.len();
        let (table, mut keys, mut slots) = (&mut self.slots[first..], [0; TILE], [0; TILE]);
        for tile in items.chunks(TILE) {
            for (key, item) in keys.iter_mut().zip(tile) {
                *key = family.widen(item.key());
            }
            searcher.slots(&keys[..tile.len()], &mut slots);
            for ((item, &key), &at) in tile.iter().zip(&keys).zip(&slots) {
                let (slot, weight) = (&mut table[at as usize], item.weight());
                let rows = if weighted { 1 } else { weight as i64 };
                (slot.rows, slot.weight) = (slot.rows + rows, slot.weight + weight);
                (slot.low, slot.high) = (slot.low.min(key), slot.high.max(key));
                if collect[at as usize] {
                    self.keys.extend(std::iter::repeat_n(key, rows as usize));
                    self.weights.extend(weighted.then_some(weight));
                }
            }
        }
    }
}
