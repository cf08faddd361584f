//! Selection from many short series at once, with one series in each lane of a vector.
//!
//! A sorting network makes the same comparisons whatever the values. So it needs no branch, and
//! ties, missing values and the number of ranks cost nothing. Its work for each value grows as the
//! square of the length's logarithm, which is why long series go to `select`.

use std::array::from_fn;

use multiversion::multiversion;

use crate::block::run;
use crate::keys::{Family, Key};

/// The most bytes and cells that are gathered at a time. Wide reads suit memory, and small ones cache.
const GATHERED: (usize, usize) = (1 << 20, 256);
/// So many rows stay in the nearest cache.
const NEAR: usize = 256;

/// One step of `L` series. It fills a cache line.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Row<K, const L: usize>([K; L]);

/// An array of outer cells by steps by inner cells, as `columns/series.py` lays it out.
pub struct Series<'a, K> {
    /// The values' bits, cut along the steps.
    pub pieces: Vec<&'a [K]>,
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
        for piece in &self.pieces {
            let starts = (0..piece.len() / n_cells).map(|step| step * self.inner);
            homes.extend(starts.map(|start| (&piece[start..], piece.len() / self.outer)));
        }
        let steps: Vec<_> = self.steps.iter().map(|&step| homes[step as usize]).collect();
        let longest = (0..n_groups).map(|group| run(self.offsets, group).len()).fold(1, usize::max);
        let width = (GATHERED.0 / (longest * size_of::<Row<K, L>>())).clamp(2, GATHERED.1 / L);
        let mut rows = vec![Row([K::default(); L]); width * (longest | 1)];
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
                    let present = sorted(rows, self.family);
                    for (lane, &count) in present.iter().enumerate().take(n_cells - cell) {
                        let at = group * n_cells + cell + lane;
                        counts[at] = count;
                        let places = &places[count as usize * n_ranks..][..n_ranks];
                        for (rank, &place) in places.iter().enumerate().filter(|_| count > 0) {
                            found[rank * size + at] = rows[place as usize].0[lane];
                        }
                    }
                }
            }
        }
        if self.family == Family::Float {
            found.iter_mut().for_each(|key| *key = flipped(*key));
        }
        (counts, found)
    }
}

/// Copies some steps of each strip of cells, which are given by their outer and inner place.
///
/// Strips start an odd number of rows apart, so that they do not compete for one set of the cache.
#[multiversion(targets("x86_64+avx2+bmi2"))]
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

/// Turns values into keys, and sorts each lane, with the missing ones last. Counts the others.
#[multiversion(targets("x86_64+avx2+bmi2"))]
fn sorted<K: Key, const L: usize>(rows: &mut [Row<K, L>], family: Family) -> [u32; L] {
    let ((low, high), last) = (family.present::<K>(), Family::Whole.present::<K>().1);
    let (mut counts, is_float) = ([K::default(); L], family == Family::Float);
    for row in &mut *rows {
        // Or else the compiler would fill its vectors from several rows.
        let row = std::hint::black_box(row);
        let mut keys = row.0;
        for (key, count) in keys.iter_mut().zip(&mut counts) {
            let own = if is_float { flipped(*key) } else { *key };
            let is_present = (own >= low) & (own <= high);
            *key = if is_present { own } else { last };
            *count = count.minus(K::cut(-i64::from(is_present)));
        }
        row.0 = keys;
    }
    if counts != [K::default(); L] {
        for near in rows.chunks_mut(NEAR) {
            pass(near, 8, false, sort_eight);
            merge_up(near, 16);
        }
        merge_up(rows, 2 * NEAR);
    }
    counts.map(|count| count.into() as u32)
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
