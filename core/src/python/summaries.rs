//! The kernels that make, merge and ask summaries, select values, and tally them.

use numpy::PyReadwriteArray1;
use pyo3::prelude::*;

use super::arrays::{In, Out, PartIn, keys_block, out, released};
use crate::bag::Bag;
use crate::block::{Tiles, run};
use crate::count::Counter;
use crate::entries::{self, Entry, Precision};
use crate::keys::{Family, Item, Key};
use crate::moments::Moments;
use crate::parts::{Columns, Failure};
use crate::search::Tally;
use crate::select::{SPREAD_FROM, Selector};
use crate::windows::{Segments, Window};

type Ints<'py> = Out<'py, i64>;
type Floats<'py> = Out<'py, f64>;
/// The offsets, keys, `below` and `upto`.
type SummaryIn<'py> = (In<'py, i64>, In<'py, i64>, In<'py, f64>, In<'py, f64>);
type SummaryOut<'py> = (Ints<'py>, Ints<'py>, Floats<'py>, Floats<'py>);
/// The offsets, keys and perhaps weights.
type ValuesIn<'py> = (In<'py, i64>, In<'py, i64>, Option<In<'py, f64>>);

impl FromPyObject<'_, '_> for Precision {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        let (gap, exact, most) = object.extract()?;
        Ok(Self { gap, exact, most })
    }
}

struct Summary(Vec<i64>, Vec<i64>, Vec<f64>, Vec<f64>);

impl Summary {
    fn new() -> Self {
        Self(vec![0], Vec::new(), Vec::new(), Vec::new())
    }

    fn push(&mut self, entries: &[Entry]) {
        self.1.extend(entries.iter().map(|entry| entry.key));
        self.2.extend(entries.iter().map(|entry| entry.below));
        self.3.extend(entries.iter().map(|entry| entry.upto));
        self.0.push(self.1.len() as i64);
    }

    fn out(self, py: Python<'_>) -> SummaryOut<'_> {
        (out(py, self.0), out(py, self.1), out(py, self.2), out(py, self.3))
    }
}

/// What is done with each few bags, whichever width their keys have.
trait Consumer: Send {
    fn take<K: Key>(&mut self, bags: &mut [Bag<K>]) -> PyResult<()>;
}

enum Stopped {
    File(Failure),
    Python(PyErr),
}

impl From<Failure> for Stopped {
    fn from(failure: Failure) -> Self {
        Self::File(failure)
    }
}

/// Pours parts of one type, each with the numbers of its columns among all.
fn pour(
    py: Python,
    parts: &[(&PartIn, &[i64])],
    n_columns: usize,
    weights: Option<&[f64]>,
    nonzero: bool,
    consumer: &mut impl Consumer,
) -> PyResult<()> {
    let narrow = parts.iter().all(|(part, _)| part.shape().0);
    // Only pages have ticks that are missing, and a block that is beside them has flagged its own.
    let families = parts.iter().map(|(part, _)| part.shape().1);
    let family = families.max_by_key(|&own| own == Family::Ticks).unwrap_or(Family::Whole);
    let given = parts.iter().map(|(part, columns)| (part.part(weights), *columns));
    let columns = Columns { parts: given.collect(), n_columns, family, nonzero };
    let poured = released(py, || match narrow {
        true => columns.pour::<i32, _>(|bags| consumer.take(bags).map_err(Stopped::Python)),
        false => columns.pour::<i64, _>(|bags| consumer.take(bags).map_err(Stopped::Python)),
    })?;
    poured.map_err(|stopped| match stopped {
        Stopped::Python(error) => error,
        Stopped::File(failure) => parts[failure.0].0.blamed(py, failure),
    })
}

fn pour_one(
    py: Python,
    part: &PartIn,
    weights: Option<&[f64]>,
    nonzero: bool,
    consumer: &mut impl Consumer,
) -> PyResult<()> {
    let columns: Vec<_> = (0..part.shape().2 as i64).collect();
    pour(py, &[(part, &columns)], columns.len(), weights, nonzero, consumer)
}

/// The summary, and each column's counted and missing values, and its moments if they are wanted.
#[pyfunction]
pub fn summarise<'py>(
    py: Python<'py>,
    part: PartIn,
    weights: Option<In<f64>>,
    nonzero: bool,
    precision: Precision,
    moments: bool,
) -> PyResult<(SummaryOut<'py>, Ints<'py>, Ints<'py>, Option<Floats<'py>>)> {
    struct Summarise(Counter, Precision, Summary, Vec<i64>, Vec<i64>, Option<Vec<f64>>);
    impl Consumer for Summarise {
        fn take<K: Key>(&mut self, bags: &mut [Bag<K>]) -> PyResult<()> {
            for bag in bags {
                bag.condense();
                if let Some(moments) = &mut self.5 {
                    let singles = Moments::of(&bag.singles, bag.family);
                    moments.extend(<[f64; 4]>::from(singles + Moments::of(&bag.pairs, bag.family)));
                }
                self.2.push(self.0.count(bag, self.1));
                self.3.push(bag.count as i64);
                self.4.push(bag.missing as i64);
            }
            Ok(())
        }
    }
    let mut found = Summarise(
        Counter::default(),
        precision,
        Summary::new(),
        vec![],
        vec![],
        moments.then(Vec::new),
    );
    pour_one(py, &part, weights.as_deref(), nonzero, &mut found)?;
    Ok((found.2.out(py), out(py, found.3), out(py, found.4), found.5.map(|own| out(py, own))))
}

/// Each column's rows, and its keys at the ranks that `ranks_of` gives for some columns' rows.
#[pyfunction]
pub fn quantiles<'py>(
    py: Python<'py>,
    parts: Vec<(PartIn, In<i64>)>,
    n_columns: usize,
    nonzero: bool,
    ranks_of: Py<PyAny>,
) -> PyResult<(Floats<'py>, Ints<'py>)> {
    struct Select(Selector, Py<PyAny>, Vec<f64>, Vec<i64>);
    impl Consumer for Select {
        fn take<K: Key>(&mut self, bags: &mut [Bag<K>]) -> PyResult<()> {
            let totals: Vec<_> = bags.iter().map(|bag| bag.count as f64).collect();
            self.2.extend(&totals);
            let ranks = Python::attach(|py| {
                PyResult::Ok(self.1.call1(py, (out(py, totals),))?.extract::<In<f64>>(py)?.to_vec())
            })?;
            let n_ranks = ranks.len() / bags.len();
            for (number, bag) in bags.iter_mut().enumerate() {
                let end = self.3.len();
                self.3.resize(end + n_ranks, 0);
                if bag.count > 0 {
                    self.0.of_bag(bag, &ranks[number * n_ranks..][..n_ranks], &mut self.3[end..]);
                }
            }
            Ok(())
        }
    }
    let mut found = Select(Selector::default(), ranks_of, vec![], vec![]);
    let parts: Vec<_> = parts.iter().map(|(part, columns)| (part, &columns[..])).collect();
    pour(py, &parts, n_columns, None, nonzero, &mut found)?;
    Ok((out(py, found.2), out(py, found.3)))
}

type TallyOut<'py> =
    ((Ints<'py>, Floats<'py>, Ints<'py>, Ints<'py>), Ints<'py>, Ints<'py>, Floats<'py>);

/// Each slot's rows, weight, lowest and highest key; and the offsets, keys and weights collected.
#[pyfunction]
pub fn tally<'py>(
    py: Python<'py>,
    part: PartIn,
    weights: Option<In<f64>>,
    cut_offsets: In<i64>,
    cuts: In<i64>,
    collect: In<bool>,
) -> PyResult<TallyOut<'py>> {
    struct Add<'a>(Tally, Vec<i64>, bool, &'a [i64], &'a [i64], &'a [bool]);
    impl Consumer for Add<'_> {
        fn take<K: Key>(&mut self, bags: &mut [Bag<K>]) -> PyResult<()> {
            let Self(tally, offsets, weighted, cut_offsets, cuts, collect) = self;
            for bag in bags {
                let cuts = &cuts[run(cut_offsets, offsets.len() - 1)];
                tally.add(bag, *weighted, cuts, &collect[tally.slots.len()..][..=cuts.len()]);
                offsets.push(tally.keys.len() as i64);
            }
            Ok(())
        }
    }
    let mut found =
        Add(Tally::default(), vec![0], weights.is_some(), &cut_offsets, &cuts, &collect);
    pour_one(py, &part, weights.as_deref(), false, &mut found)?;
    let Add(Tally { slots, mut keys, mut weights }, offsets, ..) = found;
    // They are held until the pass ends.
    keys.shrink_to_fit();
    weights.shrink_to_fit();
    let each = slots.iter().map(|slot| (slot.rows, slot.weight, slot.low, slot.high));
    let (rows, weight, low, high) = each.collect();
    let totals = (out(py, rows), out(py, weight), out(py, low), out(py, high));
    Ok((totals, out(py, offsets), out(py, keys), out(py, weights)))
}

/// Fills a bag with one segment's values, and closes it.
fn fill(
    bag: &mut Bag<i64>,
    tiles: &mut Tiles<i64>,
    (offsets, keys, weights): (&[i64], &[i64], Option<&[f64]>),
    segment: usize,
) {
    bag.clear();
    let weights = weights.map(|weights| &weights[run(offsets, segment)]);
    keys_block(offsets, keys).pour(segment, weights, tiles, bag);
    bag.close();
}

#[pyfunction]
pub fn count<'py>(
    py: Python<'py>,
    values: ValuesIn,
    precision: Precision,
) -> PyResult<SummaryOut<'py>> {
    let values = (&values.0[..], &values.1[..], values.2.as_deref());
    let summary = released(py, || {
        let (mut bag, mut tiles) = (Bag::new(Family::Whole, false), Tiles::default());
        let (mut counter, mut summary) = (Counter::default(), Summary::new());
        for segment in 0..values.0.len() - 1 {
            fill(&mut bag, &mut tiles, values, segment);
            bag.condense();
            summary.push(counter.count(&mut bag, precision));
        }
        summary
    })?;
    Ok(summary.out(py))
}

#[pyfunction]
pub fn select<'py>(
    py: Python<'py>,
    values: ValuesIn,
    rank_offsets: In<i64>,
    ranks: In<f64>,
) -> PyResult<Ints<'py>> {
    let values @ (offsets, keys, weights) = (&values.0[..], &values.1[..], values.2.as_deref());
    let (rank_offsets, ranks) = (&rank_offsets[..], &ranks[..]);
    let found = released(py, || {
        let (mut bag, mut tiles) = (Bag::new(Family::Whole, false), Tiles::default());
        let (mut selector, mut found, mut copy) =
            (Selector::default(), vec![0; ranks.len()], vec![]);
        for segment in 0..offsets.len() - 1 {
            let (own, asked) = (&keys[run(offsets, segment)], run(rank_offsets, segment));
            let (ranks, found) = (&ranks[asked.clone()], &mut found[asked]);
            if own.is_empty() || ranks.is_empty() {
                continue;
            }
            if weights.is_some() || own.len() >= SPREAD_FROM {
                fill(&mut bag, &mut tiles, values, segment);
                selector.of_bag(&mut bag, ranks, found);
            } else {
                own.clone_into(&mut copy);
                selector.of_keys(&mut copy, ranks, found);
            }
        }
        found
    })?;
    Ok(out(py, found))
}

/// Sorts each segment in place, and returns how many distinct keys each has.
#[pyfunction]
pub fn sort<'py>(
    py: Python<'py>,
    offsets: In<i64>,
    mut keys: PyReadwriteArray1<i64>,
    mut weights: Option<PyReadwriteArray1<f64>>,
) -> PyResult<Ints<'py>> {
    let (offsets, keys) = (&offsets[..], keys.as_slice_mut()?);
    let mut weights = weights.as_mut().map(|weights| weights.as_slice_mut()).transpose()?;
    let sorted = |segment| {
        let keys = &mut keys[run(offsets, segment)];
        if let Some(weights) = &mut weights {
            let weights = &mut weights[run(offsets, segment)];
            let mut pairs: Vec<_> = keys.iter().copied().zip(weights.iter().copied()).collect();
            Item::sort(&mut pairs);
            weights.iter_mut().zip(pairs).for_each(|(weight, pair)| *weight = pair.1);
        }
        keys.sort_unstable();
        let steps = keys.windows(2).filter(|pair| pair[0] != pair[1]).count();
        (steps + usize::from(!keys.is_empty())) as i64
    };
    Ok(out(py, released(py, || (0..offsets.len() - 1).map(sorted).collect())?))
}

/// Merges the summaries, and prunes them if there is a precision.
#[pyfunction]
pub fn combine<'py>(
    py: Python<'py>,
    summaries: Vec<SummaryIn>,
    precision: Option<Precision>,
) -> PyResult<SummaryOut<'py>> {
    let given: Vec<_> =
        summaries.iter().map(|s| (&s.0[..], &s.1[..], &s.2[..], &s.3[..])).collect();
    let summary = released(py, || {
        let (mut sides, mut both, mut summary) =
            (vec![Vec::new(); given.len()], Vec::new(), Summary::new());
        for segment in 0..given[0].0.len() - 1 {
            for (side, (offsets, keys, below, upto)) in sides.iter_mut().zip(&given) {
                let entry = |at| Entry { key: keys[at], below: below[at], upto: upto[at] };
                side.clear();
                side.extend(run(offsets, segment).map(entry));
            }
            // Neighbours are merged in pairs, round after round.
            for apart in (0..given.len().next_power_of_two().ilog2()).map(|round| 1 << round) {
                for left in (0..given.len() - apart).step_by(2 * apart) {
                    both.clear();
                    entries::merge(&sides[left], &sides[left + apart], &mut both);
                    std::mem::swap(&mut sides[left], &mut both);
                }
            }
            precision.inspect(|&precision| entries::prune(&mut sides[0], precision));
            summary.push(&sides[0]);
        }
        summary
    })?;
    Ok(summary.out(py))
}

/// `ranks` has equally many for each segment.
#[pyfunction]
pub fn query<'py>(
    py: Python<'py>,
    summary: SummaryIn,
    ranks: In<f64>,
) -> PyResult<(Ints<'py>, Floats<'py>)> {
    let (offsets, keys, below, upto) =
        (&summary.0[..], &summary.1[..], &summary.2[..], &summary.3[..]);
    let (ranks, n_ranks) = (&ranks[..], ranks.len() / (offsets.len() - 1).max(1));
    let answer = |(number, &rank): (usize, &f64)| match run(offsets, number / n_ranks) {
        own if own.is_empty() => (0, 0.0),
        own => {
            let (at, missed) = entries::query(&below[own.clone()], &upto[own.clone()], rank);
            (keys[own.start + at], missed)
        }
    };
    let (found, missed) = released(py, || ranks.iter().enumerate().map(answer).collect())?;
    Ok((out(py, found), out(py, missed)))
}

/// `ranks` and `points` each have equally many for each window.
#[pyfunction]
pub fn slide<'py>(
    py: Python<'py>,
    summary: SummaryIn,
    starts: In<i64>,
    ranks: In<f64>,
    points: In<i64>,
) -> PyResult<(Ints<'py>, Floats<'py>, Floats<'py>)> {
    let (offsets, keys, below, upto) = &summary;
    let segments = Segments { offsets, keys, below, upto };
    let (starts, ranks, points) = (&starts[..], &ranks[..], &points[..]);
    let ((found, missed), shares) = released(py, || {
        let (mut answers, mut shares) = ((vec![], vec![]), vec![]);
        Window::slide(&segments, starts, |at, window| {
            let own = |all: usize| at * (all / starts.len())..(at + 1) * (all / starts.len());
            answers.extend(ranks[own(ranks.len())].iter().map(|&rank| window.query(rank)));
            shares.extend(points[own(points.len())].iter().map(|&key| window.share(key)));
        });
        (answers, shares)
    })?;
    Ok((out(py, found), out(py, missed), out(py, shares)))
}
