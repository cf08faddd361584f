//! Evenly spaced entries of one segment, once its heavy values are set aside: the knots of a rank
//! scale, and the edges of equal-frequency bins.
//!
//! A bin is closed at the top. A heavy value gets a bin to itself, and the bins that are left go to
//! the stretches between the heavy values, in proportion to their weight.

/// The entries of a segment that has some.
pub struct Segment<'a> {
    pub below: &'a [f64],
    pub upto: &'a [f64],
    pub weighted: bool,
}

impl Segment<'_> {
    fn len(&self) -> usize {
        self.upto.len()
    }

    fn total(&self) -> f64 {
        self.upto[self.len() - 1]
    }

    /// As in `sketches/exact/bin_search.py`.
    fn tie(&self) -> f64 {
        if self.weighted { self.total() * 1e-9 } else { 0.0 }
    }

    /// The weight known to sit on an entry.
    fn on(&self, entry: usize) -> f64 {
        (self.upto[entry] - self.below[entry]).max(0.0)
    }

    /// The rank from which each entry is the best answer, and then the total.
    fn borders(&self) -> Vec<f64> {
        let gaps = self.upto.iter().zip(&self.below[1..]);
        let middles = gaps.map(|(upto, next)| upto + (next - upto).max(0.0) / 2.0);
        [0.0].into_iter().chain(middles).chain([self.total()]).collect()
    }

    /// The entry that answers a rank.
    fn at(&self, borders: &[f64], rank: f64) -> usize {
        let rank = rank - self.tie();
        borders[1..self.len()].partition_point(|&border| border < rank)
    }

    /// The entries that would each fill a part once the heavier ones have had theirs, ascending.
    fn heavy(&self, parts: usize) -> Vec<usize> {
        let fills = |weight: f64, n_before: usize, rest: f64| {
            weight > 0.0 && (weight + self.tie()) * (parts - n_before) as f64 >= rest
        };
        if !(0..self.len()).any(|entry| fills(self.on(entry), 0, self.total())) {
            return Vec::new();
        }
        let mut order: Vec<_> = (0..self.len()).collect();
        order.sort_by(|&a, &b| self.on(b).total_cmp(&self.on(a)));
        let (mut heavy, mut passed) = (Vec::new(), 0.0);
        for &entry in order.iter().take(parts - 1) {
            if !fills(self.on(entry), heavy.len(), self.total() - passed) {
                break;
            }
            passed += self.on(entry);
            heavy.push(entry);
        }
        heavy.sort_unstable();
        heavy
    }

    /// The ranks that cut the weight of the other values into the parts that are left.
    fn light_ranks(&self, heavy: &[usize], parts: usize) -> Vec<f64> {
        let weight = self.total() - heavy.iter().map(|&entry| self.on(entry)).sum::<f64>();
        let (left, mut ahead, mut passed) = (parts - heavy.len(), heavy.iter().peekable(), 0.0);
        let rank = |part: usize| {
            let light = part as f64 * weight / left as f64;
            while let Some(&entry) = ahead.next_if(|&&entry| self.below[entry] - passed < light) {
                passed += self.on(entry);
            }
            light + passed
        };
        (1..left).map(rank).collect()
    }

    /// The ranks at which to cut the stretches around the heavy values, and each stretch's bins.
    fn cut_ranks(&self, heavy: &[usize], n_bins: usize) -> (Vec<f64>, Vec<usize>) {
        let starts = [0.0].into_iter().chain(heavy.iter().map(|&entry| self.upto[entry]));
        let stops = heavy.iter().map(|&entry| self.below[entry]).chain([self.total()]);
        let weight = |(start, stop)| if stop - start > self.tie() { stop - start } else { 0.0 };
        let weights: Vec<f64> = starts.clone().zip(stops).map(weight).collect();
        let bins = allot(&weights, n_bins - heavy.len());
        let ranks = starts.zip(weights).zip(&bins).flat_map(|((start, weight), &n)| {
            (1..n).map(move |part| start + part as f64 * weight / n as f64)
        });
        (ranks.collect(), bins)
    }

    /// The ranks that exact entries do not answer yet: those between which no heavy value can hide,
    /// and once none does, those on which the edges depend.
    pub fn further_ranks(&self, n_bins: usize) -> Vec<f64> {
        let is_unanswered = |rank: &f64| {
            let rank = rank - self.tie();
            let reached = self.upto[..self.len() - 1].partition_point(|&upto| upto < rank);
            reached > 0 && self.below[reached] >= rank
        };
        let heavy = self.heavy(n_bins);
        let mut ranks = self.light_ranks(&heavy, n_bins);
        if !ranks.iter().any(is_unanswered) {
            ranks = self.cut_ranks(&heavy, n_bins).0;
            ranks.extend(heavy.iter().map(|&entry| self.below[entry]));
            ranks.sort_by(f64::total_cmp);
        }
        ranks.retain(is_unanswered);
        if ranks.is_empty() && self.len() <= n_bins {
            // Ties have left too few entries to fill the bins, so look into the gaps.
            let gaps =
                self.upto.iter().zip(&self.below[1..]).map(|(upto, next)| (upto, next - upto));
            let wide = gaps.filter(|(_, gap)| *gap > 4.0 * self.tie());
            ranks.extend(wide.map(|(upto, gap)| upto + gap / 2.0));
        }
        ranks
    }

    /// Both ends, the heavy values, and entries that divide the rest evenly. Each comes with the
    /// levels at which it starts and ends.
    pub fn knots(&self, parts: usize) -> impl Iterator<Item = (usize, f64, f64)> {
        let chosen = if self.len() <= parts + 1 {
            (0..self.len()).collect()
        } else {
            let (heavy, borders) = (self.heavy(parts), self.borders());
            let ranks = self.light_ranks(&heavy, parts);
            let inner = ranks.iter().map(|&rank| self.at(&borders, rank));
            distinct(inner.chain(heavy).chain([0, self.len() - 1]))
        };
        // As in linear interpolation, n rows span n - 1 steps. One row's weight is taken off each.
        let lightest = || (0..self.len()).map(|entry| self.on(entry)).fold(1.0, f64::min);
        let unit = if self.weighted { lightest() } else { 1.0 };
        let span = if self.total() == unit { 1.0 } else { self.total() - unit };
        let mut reached = 0.0_f64;
        chosen.into_iter().map(move |entry| {
            let (start, end) = (self.below[entry], self.upto[entry] - unit);
            let middle = start + (end - start) / 2.0;
            let [start, end] = [start.min(middle), end.max(middle)].map(|rank| {
                reached = reached.max(rank / span).min(1.0);
                reached
            });
            (entry, start, end)
        })
    }

    /// The highest entry of each bin but the last, and whether the bin reaches up to the next
    /// entry: values that the summary never saw must not join a heavy one.
    pub fn tops(&self, n_bins: usize) -> Vec<(usize, bool)> {
        if self.len() <= n_bins {
            return (0..self.len() - 1).map(|top| (top, false)).collect();
        }
        let (heavy, borders) = (self.heavy(n_bins), self.borders());
        let (ranks, bins) = self.cut_ranks(&heavy, n_bins);
        let mut tops: Vec<_> = ranks.iter().map(|&rank| self.at(&borders, rank)).collect();
        // A stretch without a bin joins the heavy value above it, or the last stretch the one below.
        for (i, &entry) in heavy.iter().enumerate() {
            tops.extend(entry.checked_sub(1).filter(|_| bins[i] > 0));
            tops.extend((i + 1 < heavy.len() || bins[i + 1] > 0).then_some(entry));
        }
        let mut bounds = distinct(tops.iter().map(|top| top + 1).chain([0, self.len()]));
        // Where ties made cuts coincide, halve the fullest bins until none is lost.
        while bounds.len() <= n_bins {
            let fullest = first_highest(bounds.windows(2).map(|bin| match bin[1] - bin[0] {
                1 => -1.0,
                _ => comparable(borders[bin[1]] - borders[bin[0]], self.total()),
            }));
            let (first, stop) = (bounds[fullest], bounds[fullest + 1]);
            let top = self.at(&borders, (borders[first] + borders[stop]) / 2.0);
            bounds.insert(fullest + 1, top.clamp(first, stop - 2) + 1);
        }
        let is_heavy = |entry: usize| heavy.binary_search(&entry).is_ok();
        let inner = &bounds[1..bounds.len() - 1];
        inner.iter().map(|&next| (next - 1, is_heavy(next) && !is_heavy(next - 1))).collect()
    }
}

/// One bin for each stretch while they last, and the others to whichever is fullest.
fn allot(weights: &[f64], n_bins: usize) -> Vec<usize> {
    let total = weights.iter().sum();
    let shares: Vec<_> = weights.iter().map(|&weight| comparable(weight, total)).collect();
    let mut order: Vec<_> = (0..weights.len()).collect();
    order.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
    let mut bins = vec![0; weights.len()];
    for &stretch in order.iter().take(n_bins) {
        bins[stretch] = usize::from(weights[stretch] > 0.0);
    }
    let spare = n_bins - bins.iter().sum::<usize>();
    if spare == n_bins {
        return bins;
    }
    for (n, share) in bins.iter_mut().zip(shares) {
        *n += (spare as f64 * share - 1.0) as usize;
    }
    for _ in bins.iter().sum()..n_bins {
        let loads = weights.iter().zip(&bins).map(|(weight, &n)| weight / n.max(1) as f64);
        let sum = loads.clone().sum();
        let fullest = first_highest(loads.map(|load| comparable(load, sum)));
        bins[fullest] += 1;
    }
    bins
}

/// A share without the last digits, which depend on the order of the sums.
fn comparable(weight: f64, total: f64) -> f64 {
    if total > 0.0 { (weight / total * 1e9).round_ties_even() / 1e9 } else { 0.0 }
}

fn first_highest(items: impl Iterator<Item = f64>) -> usize {
    items.enumerate().min_by(|a, b| b.1.total_cmp(&a.1)).map_or(0, |(at, _)| at)
}

fn distinct(entries: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut entries: Vec<_> = entries.collect();
    entries.sort();
    entries.dedup();
    entries
}
