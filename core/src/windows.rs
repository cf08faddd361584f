//! Answers for windows of neighbouring segments, none of which is ever merged.
//!
//! The bounds of a union are the sums of its parts' bounds. So the entries of overlapping windows
//! are ordered once, and a tree over that order sums the steps of those that are in the window. An
//! entry enters once and leaves once, whatever the window's length. A node is summed anew from its
//! children, and never subtracted from, so a heavy segment leaves no rounding behind.

use std::ops::Range;

use crate::block::run;

pub struct Segments<'a> {
    pub offsets: &'a [i64],
    pub keys: &'a [i64],
    pub below: &'a [f64],
    pub upto: &'a [f64],
}

/// How much some entries add to `upto`, and to the `below` of what follows them.
#[derive(Clone, Copy, Default)]
struct Steps {
    upto: f64,
    below: f64,
}

impl Steps {
    fn and(self, other: Self) -> Self {
        Self { upto: self.upto + other.upto, below: self.below + other.below }
    }

    /// Twice the middle of the gap that follows.
    fn both(self) -> f64 {
        self.upto + self.below
    }
}

#[derive(Default)]
pub struct Window {
    /// The keys in order, each with its entry's number, counted from `origin`.
    sorted: Vec<(i64, usize)>,
    origin: usize,
    /// Each entry's node. Node `i` sums the nodes `2 * i` and `2 * i + 1`.
    leaves: Vec<usize>,
    tree: Vec<Steps>,
    changed: Vec<usize>,
}

impl Window {
    /// Calls `ask` for each segment, when the window has it and those from its start.
    pub fn slide(segments: &Segments, starts: &[i64], mut ask: impl FnMut(usize, &Self)) {
        let (mut window, mut oldest) = (Self::default(), 0);
        for (newest, &start) in starts.iter().enumerate() {
            if start as usize == newest {
                let stop = (newest + 1..starts.len()).find(|&at| starts[at] as usize == at);
                let ends = [newest, stop.unwrap_or(starts.len())].map(|at| segments.offsets[at]);
                window.order(segments.keys, ends[0] as usize..ends[1] as usize);
                oldest = newest;
            }
            while oldest < start as usize {
                window.set(run(segments.offsets, oldest), |_| Steps::default());
                oldest += 1;
            }
            let (own, Segments { below, upto, .. }) = (run(segments.offsets, newest), segments);
            window.set(own.clone(), |at| {
                let before = if at > own.start { upto[at - 1] } else { 0.0 };
                let next = if at + 1 < own.end { below[at + 1] } else { upto[at] };
                // However light, an entry must show that it is there.
                let step = (upto[at] - before).max(f64::MIN_POSITIVE);
                Steps { upto: step, below: (next - below[at]).max(0.0) }
            });
            ask(newest, &window);
        }
    }

    fn order(&mut self, keys: &[i64], entries: Range<usize>) {
        let width = (entries.len() + 1).next_power_of_two();
        self.origin = entries.start;
        self.sorted.clear();
        self.sorted.extend(keys[entries].iter().copied().zip(0..));
        self.sorted.sort_unstable_by_key(|item| item.0);
        self.leaves.resize(self.sorted.len(), 0);
        for (place, item) in self.sorted.iter().enumerate() {
            self.leaves[item.1] = width + place;
        }
        self.tree.clear();
        self.tree.resize(2 * width, Steps::default());
    }

    /// The entries are one segment's, so their nodes ascend on every level.
    fn set(&mut self, entries: Range<usize>, steps: impl Fn(usize) -> Steps) {
        let Self { leaves, tree, changed, origin, .. } = self;
        changed.clear();
        changed.extend(&leaves[entries.start - *origin..entries.end - *origin]);
        for (&leaf, at) in changed.iter().zip(entries) {
            tree[leaf] = steps(at);
        }
        for _ in 1..tree.len().ilog2() {
            let (mut end, mut last) = (0, 0);
            for at in 0..changed.len() {
                let node = changed[at] / 2;
                tree[node] = tree[2 * node].and(tree[2 * node + 1]);
                changed[end] = node;
                (end, last) = (end + usize::from(node != last), node);
            }
            changed.truncate(end);
        }
    }

    /// The steps of the keys that are `passed`, which are the lowest, and those of the rest.
    fn split(&self, passed: impl Fn(i64) -> bool) -> (Steps, Steps) {
        let mut node = self.tree.len() / 2 + self.sorted.partition_point(|item| passed(item.0));
        let mut sides = [Steps::default(), self.tree[node]];
        while node > 1 {
            let side = &mut sides[1 - node % 2];
            (*side, node) = (side.and(self.tree[node ^ 1]), node / 2);
        }
        sides.into()
    }

    /// As `entries::query`, but with the key itself. An empty window gives zeros.
    pub fn query(&self, rank: f64) -> (i64, f64) {
        let (width, total) = (self.tree.len() / 2, self.tree[1].upto);
        if total == 0.0 {
            return (0, 0.0);
        }
        let (mut node, mut passed) = (1, 0.0);
        while node < width {
            let (left, right) = (self.tree[2 * node].both(), self.tree[2 * node + 1].both());
            node *= 2;
            if left == 0.0 || (right > 0.0 && passed + left < 2.0 * rank) {
                (node, passed) = (node + 1, passed + left);
            }
        }
        let (key, rank) = (self.sorted[node - width].0, rank.min(total));
        let (below, upto) = (self.split(|k| k < key).0.below, self.split(|k| k <= key).0.upto);
        (key, (below - rank).max(rank - upto).max(0.0))
    }

    /// The share of the weight up to and on `key`. An empty window gives NaN.
    pub fn share(&self, key: i64) -> f64 {
        let (passed, rest) = self.split(|k| k <= key);
        passed.both() / (passed.both() + rest.both())
    }
}
