//! Selection from many short series at once, with one series in each lane of a vector.
//!
//! Lanes cannot branch. So they are sorted by a network, which makes the same comparisons whatever
//! the values and ranks. Its work for each value grows with the length, so a few ranks of a longer
//! series are found by bisection, which only counts.

use std::array::from_fn;
use std::hint::black_box;

use multiversion::multiversion;

use crate::block::run;
use crate::keys::{Family, Key};

/// The most bytes and cells that are gathered at a time. Wide reads suit memory, and small ones cache.
const GATHERED: (usize, usize) = (1 << 20, 256);
/// So many rows stay in the nearest cache.
const NEAR: usize = 256;

/// So many ranks, each with the one after it, are found by bisection in series of this length.
const PIVOTS: usize = 3;
const BISECTED_FROM: usize = 400;

/// The ranks to search for, and for every rank, the one that it is always on or just after.
type Pivots = ([usize; PIVOTS], Vec<usize>);

/// One step of `L` series. It fills a cache line.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Row<K, const L: usize>([K; L]);

/// An array of outer cells by steps by inner cells, as `columns/series.py` lays it out.
pub struct Series<'a, K> {
    /// The values' bits, cut along the steps. With each piece come its number of steps, and how far
    /// apart those and its outer cells lie.
    pub pieces: Vec<(&'a [K], [usize; 3])>,
    pub family: Family,
    pub outer: usize,
    pub inner: usize,
    /// The steps of each group.
    pub offsets: &'a [i64],
    pub steps: &'a [i64],
}

/// Turns a float's bits into its key, and back.
#[inline(always)]
fn flipped<K: Key>(bits: K) -> K {
    let lowest = Family::Whole.present::<K>().0;
    if bits < K::default() { lowest.minus(bits) } else { bits }
}

impl<K: Key> Series<'_, K> {
    /// For groups by cells, the number of values; and for ranks by those, the value's bits, or zero.
    ///
    /// `places` has a row for each number of values from 0, with the place of each rank among them.
    pub fn select<const L: usize>(&self, places: &[u32], n_ranks: usize) -> (Vec<u32>, Vec<K>) {
        let (n_cells, n_groups) = (self.outer * self.inner, self.offsets.len() - 1);
        let size = n_groups * n_cells;
        let (mut counts, mut found) = (vec![0; size], vec![K::default(); n_ranks * size]);
        if size == 0 {
            return (counts, found);
        }
        // Each step's values, and how far apart its outer cells lie in them.
        let mut homes = Vec::new();
        for &(values, [n_steps, stride, apart]) in &self.pieces {
            homes.extend((0..n_steps).map(|step| (&values[step * stride..], apart)));
        }
        let steps: Vec<_> = self.steps.iter().map(|&step| homes[step as usize]).collect();
        let longest = (0..n_groups).map(|group| run(self.offsets, group).len()).fold(1, usize::max);
        let width = (GATHERED.0 / (longest * size_of::<Row<K, L>>())).clamp(2, GATHERED.1 / L);
        let mut rows = vec![Row([K::default(); L]); width * (longest | 1)];
        let pivots = pivots_of(places, n_ranks);
        for first in (0..n_cells).step_by(width * L) {
            // Spare lanes repeat the last cell.
            let cell = |at: usize| at.min(n_cells - 1);
            let strip = |at| from_fn(|i| (cell(at + i) / self.inner, cell(at + i) % self.inner));
            let strips: Vec<_> = (first..n_cells).step_by(L).take(width).map(strip).collect();
            for group in 0..n_groups {
                let steps = &steps[run(self.offsets, group)];
                gather(steps, &strips, &mut rows);
                for (number, rows) in
                    rows.chunks_mut(steps.len() | 1).take(strips.len()).enumerate()
                {
                    let (rows, cell) = (&mut rows[..steps.len()], first + number * L);
                    let (present, ends) = keyed(rows, self.family);
                    let (at, n_lanes) = (group * n_cells + cell, L.min(n_cells - cell));
                    counts[at..][..n_lanes].copy_from_slice(&present[..n_lanes]);
                    if present != [0; L] {
                        let place =
                            |lane: usize, rank| places[present[lane] as usize * n_ranks + rank];
                        let by_rank = found.chunks_mut(size).map(|own| &mut own[at..][..n_lanes]);
                        select_keys(rows, ends, place, pivots.as_ref(), by_rank);
                    }
                }
            }
        }
        for found in found.chunks_mut(size) {
            for (key, &count) in found.iter_mut().zip(&counts) {
                let bits = if self.family == Family::Float { flipped(*key) } else { *key };
                *key = if count > 0 { bits } else { K::default() };
            }
        }
        (counts, found)
    }
}

/// Writes for each rank each lane's key, given the `place` of a lane and a rank.
fn select_keys<'a, K: Key + 'a, const L: usize>(
    rows: &mut [Row<K, L>],
    ends: [[K; L]; 2],
    place: impl Fn(usize, usize) -> u32,
    pivots: Option<&Pivots>,
    by_rank: impl Iterator<Item = &'a mut [K]>,
) {
    let Some((leads, pivot_of)) = pivots.filter(|_| rows.len() >= BISECTED_FROM) else {
        sort(rows);
        for (rank, found) in by_rank.enumerate() {
            for (lane, key) in found.iter_mut().enumerate() {
                *key = rows[place(lane, rank) as usize].0[lane];
            }
        }
        return;
    };
    let wanted = leads.map(|rank| from_fn(|lane| place(lane, rank)));
    let pairs = bisected(rows, ends, wanted);
    for ((rank, found), &pivot) in by_rank.enumerate().zip(pivot_of) {
        for (lane, key) in found.iter_mut().enumerate() {
            *key = pairs[pivot][lane][(place(lane, rank) - wanted[pivot][lane]) as usize];
        }
    }
}

/// Copies some steps of each strip of cells, which are given by their outer and inner place.
///
/// Strips start an odd number of rows apart, so that they do not compete for one set of the cache.
#[multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2+bmi2"))]
fn gather<K: Key, const L: usize>(
    steps: &[(&[K], usize)],
    strips: &[[(usize, usize); L]],
    rows: &mut [Row<K, L>],
) {
    let ((outer, inner), length) = (strips[0][0], steps.len() | 1);
    if strips[strips.len() - 1][L - 1] == (outer, inner + strips.len() * L - 1) {
        for (step, &(values, apart)) in steps.iter().enumerate() {
            let neighbours = values[outer * apart + inner..][..strips.len() * L].as_chunks().0;
            for (number, &own) in neighbours.iter().enumerate() {
                rows[number * length + step] = Row(own);
            }
        }
        return;
    }
    for (strip, rows) in strips.iter().zip(rows.chunks_mut(length)) {
        for (row, &(values, apart)) in rows.iter_mut().zip(steps) {
            for (value, &(outer, inner)) in row.0.iter_mut().zip(strip) {
                *value = values[outer * apart + inner];
            }
        }
    }
}

/// Turns values into keys, and missing ones into the highest. Of the others, returns each lane's
/// number, and its lowest and highest.
#[multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2+bmi2"))]
fn keyed<K: Key, const L: usize>(
    rows: &mut [Row<K, L>],
    family: Family,
) -> ([u32; L], [[K; L]; 2]) {
    let ((low, high), (first, last)) = (family.present::<K>(), Family::Whole.present::<K>());
    let (mut counts, mut lowest, mut highest) = ([K::default(); L], [last; L], [first; L]);
    for row in rows {
        // Or else the compiler would fill its vectors from several rows.
        let row = black_box(row);
        for lane in 0..L {
            let own = if family == Family::Float { flipped(row.0[lane]) } else { row.0[lane] };
            let is_present = (own >= low) & (own <= high);
            row.0[lane] = if is_present { own } else { last };
            counts[lane] = counts[lane].minus(all_ones_if(is_present));
            lowest[lane] = lowest[lane].min(row.0[lane]);
            highest[lane] = highest[lane].max(if is_present { own } else { first });
        }
    }
    (counts.map(|count| count.into() as u32), [lowest, highest])
}

#[inline(always)]
fn all_ones_if<K: Key>(condition: bool) -> K {
    K::cut(-i64::from(condition))
}

/// None if so few will not do.
fn pivots_of(places: &[u32], n_ranks: usize) -> Option<Pivots> {
    let (mut leads, mut pivot_of) = (Vec::new(), Vec::new());
    for rank in 0..n_ranks {
        let follows =
            |&lead: &usize| places.chunks(n_ranks).all(|own| own[rank].wrapping_sub(own[lead]) < 2);
        pivot_of.push(leads.iter().position(follows).unwrap_or(leads.len()));
        leads.extend((pivot_of[rank] == leads.len()).then_some(rank));
        if leads.len() > PIVOTS {
            return None;
        }
    }
    Some((from_fn(|pivot| *leads.get(pivot).unwrap_or(&0)), pivot_of))
}

/// For some places in each lane's order, the key there and the next. `ends` bound the keys.
#[multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2+bmi2"))]
fn bisected<K: Key, const L: usize>(
    rows: &[Row<K, L>],
    ends: [[K; L]; 2],
    places: [[u32; L]; PIVOTS],
) -> [[[K; 2]; L]; PIVOTS] {
    // A search ends on a pivot that has just enough keys up to it, or on the lowest that has more.
    // It starts at the lowest key, which is often most of a series.
    let (mut low, mut high, mut pivots) = ([ends[0]; PIVOTS], [ends[1]; PIVOTS], [ends[0]; PIVOTS]);
    let mut beyond = [[K::default(); L]; PIVOTS];
    let (mut is_open, n_rows) = (true, rows.len() as i64);
    while is_open {
        (beyond, is_open) = (counted_above(rows, &pivots), false);
        for (i, lane) in (0..PIVOTS).flat_map(|i| (0..L).map(move |lane| (i, lane))) {
            let (low, high, pivot) = (&mut low[i][lane], &mut high[i][lane], &mut pivots[i][lane]);
            let spare = n_rows - beyond[i][lane].into() - i64::from(places[i][lane]) - 1;
            *high = if spare >= 0 { *pivot } else { *high };
            *low = if spare <= 0 { pivot.minus(all_ones_if(spare < 0)) } else { *low };
            let (a, b): (i64, i64) = ((*low).into(), (*high).into());
            let middle = K::cut((a & b) + ((a ^ b) >> 1));
            is_open |= middle != *pivot;
            *pivot = middle;
        }
    }
    let (first, last) = Family::Whole.present::<K>();
    let mut pairs = [[[first; 2]; L]; PIVOTS];
    for (i, pivot) in pivots.iter().enumerate() {
        let (mut upto, mut above) = ([first; L], [last; L]);
        for row in rows {
            let row = black_box(row);
            for lane in 0..L {
                let (key, is_above) = (row.0[lane], row.0[lane] > pivot[lane]);
                upto[lane] = upto[lane].max(if is_above { first } else { key });
                above[lane] = above[lane].min(if is_above { key } else { last });
            }
        }
        let (upto, above) = black_box((upto, above));
        for (lane, pair) in pairs[i].iter_mut().enumerate() {
            let is_tied = n_rows - beyond[i][lane].into() > i64::from(places[i][lane]) + 1;
            *pair = [upto[lane], if is_tied { upto[lane] } else { above[lane] }];
        }
    }
    pairs
}

#[multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2+bmi2"))]
#[inline(never)]
fn counted_above<K: Key, const L: usize>(
    rows: &[Row<K, L>],
    pivots: &[[K; L]; PIVOTS],
) -> [[K; L]; PIVOTS] {
    let (mut counts, pivots) = ([[K::default(); L]; PIVOTS], *pivots);
    for row in rows {
        let keys = black_box(row).0;
        for (counts, pivots) in counts.iter_mut().zip(&pivots) {
            for lane in 0..L {
                counts[lane] = counts[lane].minus(all_ones_if(keys[lane] > pivots[lane]));
            }
        }
    }
    counts
}

#[multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2+bmi2"))]
fn sort<K: Key, const L: usize>(rows: &mut [Row<K, L>]) {
    for near in rows.chunks_mut(NEAR) {
        pass(near, 8, false, sort_eight);
        merge_up(near, 16);
    }
    merge_up(rows, 2 * NEAR);
}

/// Batcher's bitonic merges, from blocks of `size` whose halves are sorted, up to all the rows.
///
/// Every comparison puts the lower key first, so rows past the end can stand for the highest key.
#[inline(always)]
fn merge_up<K: Key, const L: usize>(rows: &mut [Row<K, L>], mut size: usize) {
    while size / 2 < rows.len() {
        pass(rows, size, true, merge_halves);
        let mut left = size / 8;
        while left > 1 {
            pass(rows, left.max(8), false, settle_eight);
            left /= 8;
        }
        size *= 2;
    }
}

/// Takes eight rows at a time from all over each block of `size`, and orders each lane of them.
/// A `mirrored` block has its upper half read backwards.
#[inline(always)]
fn pass<K: Key, const L: usize>(
    rows: &mut [Row<K, L>],
    size: usize,
    mirrored: bool,
    order: impl Fn(&mut [K; 8]),
) {
    let (apart, last) = (size / 8, Row([Family::Whole.present::<K>().1; L]));
    for block in rows.chunks_mut(size) {
        for first in 0..apart.min(block.len()) {
            let upper = if mirrored { apart - 1 - first } else { first };
            let place = |i: usize| i * apart + if i < 4 { first } else { upper };
            let mut held = [last; 8];
            for (i, row) in held.iter_mut().enumerate() {
                *row = *block.get(place(i)).unwrap_or(&last);
            }
            // This is the loop that the compiler turns into vectors.
            for lane in 0..L {
                let mut keys = from_fn(|i| held[i].0[lane]);
                order(&mut keys);
                held.iter_mut().zip(keys).for_each(|(row, key)| row.0[lane] = key);
            }
            for (i, row) in held.iter().enumerate() {
                if let Some(home) = block.get_mut(place(i)) {
                    *home = *row;
                }
            }
        }
    }
}

#[inline(always)]
fn order<K: Key>(keys: &mut [K; 8], pairs: [(usize, usize); 4]) {
    for (a, b) in pairs {
        (keys[a], keys[b]) = (keys[a].min(keys[b]), keys[a].max(keys[b]));
    }
}

const ONE_APART: [(usize, usize); 4] = [(0, 1), (2, 3), (4, 5), (6, 7)];
const TWO_APART: [(usize, usize); 4] = [(0, 2), (1, 3), (4, 6), (5, 7)];

#[inline(always)]
fn sort_eight<K: Key>(keys: &mut [K; 8]) {
    order(keys, ONE_APART);
    order(keys, [(0, 3), (1, 2), (4, 7), (5, 6)]);
    order(keys, ONE_APART);
    merge_halves(keys);
}

#[inline(always)]
fn merge_halves<K: Key>(keys: &mut [K; 8]) {
    order(keys, [(0, 7), (1, 6), (2, 5), (3, 4)]);
    order(keys, TWO_APART);
    order(keys, ONE_APART);
}

/// Sorts keys that rise and then fall. If a merge has fewer steps left, the first ones move nothing.
#[inline(always)]
fn settle_eight<K: Key>(keys: &mut [K; 8]) {
    order(keys, [(0, 4), (1, 5), (2, 6), (3, 7)]);
    order(keys, TWO_APART);
    order(keys, ONE_APART);
}
