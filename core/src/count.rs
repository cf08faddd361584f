//! A bag's summary. The proof in `docs/proof.md` rests on the rule by which buckets are opened.
//!
//! Items are spread over buckets so fine that any one item of a bucket can stand for it. The
//! buckets that are too full for that, and those in the tails, are *opened*: they are sorted.

use std::hint::select_unpredictable;

use crate::bag::Bag;
use crate::entries::{self, Entry, Limit, Precision, TAIL};
use crate::keys::{Family, Item, Key};
use crate::spread::{self, MOST_BUCKETS, Spread};

/// Buckets for each gap of the full width.
const BUCKETS_A_GAP: f64 = 8.0;
/// How much finer the outermost buckets are.
const TAILS: f64 = 8.0;

/// The room in which bags are summarised, one after another.
#[derive(Default)]
pub struct Counter {
    buckets: Vec<u16>,
    opened: Vec<bool>,
    kept: Vec<(usize, f64)>,
    sides: [Vec<Entry>; 2],
    entries: Vec<Entry>,
}

impl Counter {
    /// The pruned entries of a closed and condensed bag, whose values are used up.
    pub fn count<K: Key>(&mut self, bag: &mut Bag<K>, precision: Precision) -> &[Entry] {
        self.side::<_, (u32, K)>(&mut bag.singles, 0, bag.family, precision);
        self.side::<_, (u32, K, f64)>(&mut bag.pairs, 1, bag.family, precision);
        self.entries.clear();
        match &mut self.sides {
            [only, none] | [none, only] if none.is_empty() => {
                std::mem::swap(only, &mut self.entries);
            }
            [a, b] => entries::merge(a, b, &mut self.entries),
        }
        entries::prune(&mut self.entries, precision);
        &self.entries
    }

    fn side<T: Item, B: Bucket<T>>(
        &mut self,
        items: &mut Vec<T>,
        side: usize,
        family: Family,
        rule: Precision,
    ) {
        let wanted = ((BUCKETS_A_GAP / rule.gap) as usize).max(256);
        let n_buckets = wanted.min(MOST_BUCKETS);
        let pays = (n_buckets..u32::MAX as usize).contains(&items.len()) && wanted < 4 * n_buckets;
        let counted = if pays { self.open::<T, B>(items, n_buckets, rule) } else { None };
        let entries = &mut self.sides[side];
        entries.clear();
        T::sort(items);
        let Some((table, limit)) = counted else {
            entries::append_sorted(entries, items, family, 0.0);
            return;
        };
        let (mut passed, mut sorted, mut rest) = (0.0, &items[..], &table[..]);
        for alike in self.opened.chunk_by(|a, b| a == b) {
            let buckets = rest.split_off(..alike.len()).unwrap_or_default();
            passed = if alike[0] {
                let own = sorted.split_off(..buckets.iter().map(B::len).sum()).unwrap_or_default();
                entries::append_sorted(entries, own, family, passed)
            } else {
                append_examples(entries, buckets, family, passed, limit, &mut self.kept)
            };
        }
    }

    /// Counts the items into buckets, and keeps only those whose bucket is opened, if that can be.
    fn open<T: Item, B: Bucket<T>>(
        &mut self,
        items: &mut Vec<T>,
        n_buckets: usize,
        rule: Precision,
    ) -> Option<(Vec<B>, Limit)> {
        let spread = Spread::of_sample(spread::sample(items), n_buckets, TAILS);
        let mut table = vec![B::default(); n_buckets];
        let slots = &mut table[..];
        spread.scatter(items, &mut self.buckets, move |at, item| slots[at].add(item));
        // With so few distinct keys as there may then be, nothing is to be forgotten.
        table.iter().filter(|bucket| bucket.len() > 0).nth(rule.exact)?;
        // A gap spans two neighbours, so each has half of it, and in the tails a little less.
        let weights = table.iter().map(B::weight);
        let total = if T::LEAST > 0.0 { items.len() as f64 } else { weights.clone().sum() };
        let widest = rule.gap * entries::light_weight(weights.clone(), total);
        let (tail, mut passed) = ((1.0 + TAIL * rule.gap).sqrt() - 1.0, 0.0);
        self.opened.clear();
        self.opened.extend(weights.map(move |weight| {
            let (before, hidden) = (passed, weight - T::LEAST);
            passed += weight;
            (2.0 * hidden > widest) | (hidden > tail * before) | (hidden > tail * (total - passed))
        }));
        spread::retain(items, &self.buckets, &self.opened);
        Some((table, Limit::new(rule, widest, total, 0.0)))
    }
}

/// Appends entries for buckets that are not opened. Returns the weight that has passed.
fn append_examples<T: Item, B: Bucket<T>>(
    entries: &mut Vec<Entry>,
    buckets: &[B],
    family: Family,
    mut passed: f64,
    limit: Limit,
    kept: &mut Vec<(usize, f64)>,
) -> f64 {
    // An entry that pruning would drop gives way to the next one at once. `reach` is how far a gap
    // may go from the last entry but one, and `next` how far from the last.
    kept.resize(kept.len().max(buckets.len()), (0, 0.0));
    let (kept, mut end, mut reach, mut next) = (&mut kept[..], 0, -1, -1);
    for (at, bucket) in buckets.iter().enumerate().filter(|(_, bucket)| bucket.len() > 0) {
        let after = passed + bucket.weight();
        let replaces = Limit::allows(reach, after - T::LEAST);
        end += usize::from(!replaces);
        kept[end - 1] = (at, passed);
        reach = select_unpredictable(replaces, reach, next);
        (next, passed) = (limit.reach(passed + T::LEAST), after);
    }
    entries.extend(kept[..end].iter().map(|&(at, before)| Entry {
        key: family.widen(buckets[at].example()),
        below: before + buckets[at].weight() - T::LEAST,
        upto: before + T::LEAST,
    }));
    passed
}

/// How many items it has, the key of any one of them, and if need be their weight.
trait Bucket<T: Item>: Copy + Default {
    fn add(&mut self, item: T);
    fn len(&self) -> usize;
    fn example(&self) -> T::Key;
    fn weight(&self) -> f64;
}

impl<K: Key> Bucket<K> for (u32, K) {
    fn add(&mut self, key: K) {
        *self = (self.0 + 1, key);
    }
    fn len(&self) -> usize {
        self.0 as usize
    }
    fn example(&self) -> K {
        self.1
    }
    fn weight(&self) -> f64 {
        self.0.into()
    }
}

impl<K: Key> Bucket<(K, f64)> for (u32, K, f64) {
    fn add(&mut self, (key, weight): (K, f64)) {
        *self = (self.0 + 1, key, self.2 + weight);
    }
    fn len(&self) -> usize {
        self.0 as usize
    }
    fn example(&self) -> K {
        self.1
    }
    fn weight(&self) -> f64 {
        self.2
    }
}
