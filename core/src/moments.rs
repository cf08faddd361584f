//! The weight, sum and spread of values, as `sketches/moments.py` defines them.

use std::ops::{Add, Div, Mul, Range};

use multiversion::multiversion;

use crate::TILE;
use crate::keys::{Family, Item, Key};

/// The sum of two floats, of which the second is too small to change the first.
#[derive(Clone, Copy, Default)]
struct Long(f64, f64);

impl Long {
    fn sum(a: f64, b: f64) -> Self {
        let sum = a + b;
        let part = sum - a;
        Self(sum, if sum.is_finite() { (a - (sum - part)) + (b - part) } else { 0.0 })
    }

    fn whole(number: i128) -> Self {
        Self::sum(
            (number >> 40) as i64 as f64 * (1u64 << 40) as f64,
            (number as u64 % (1 << 40)) as f64,
        )
    }

    /// `high`, and unless that is infinite, the `low` that it lacks.
    fn mended(high: f64, low: f64) -> Self {
        Self::sum(high, if high.is_finite() { low } else { 0.0 })
    }
}

impl Add for Long {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        let Self(high, low) = Self::sum(self.0, other.0);
        Self::sum(high, low + self.1 + other.1)
    }
}

impl Mul<f64> for Long {
    type Output = Self;
    fn mul(self, factor: f64) -> Self {
        let high = self.0 * factor;
        Self::mended(high, self.0.mul_add(factor, -high) + self.1 * factor)
    }
}

impl Div<f64> for Long {
    type Output = Self;
    fn div(self, divisor: f64) -> Self {
        let high = self.0 / divisor;
        Self::mended(high, (high.mul_add(-divisor, self.0) + self.1) / divisor)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Moments {
    weight: f64,
    sum: Long,
    /// Of the distances from the mean.
    squares: f64,
}

impl From<[f64; 4]> for Moments {
    fn from([weight, high, low, squares]: [f64; 4]) -> Self {
        Self { weight, sum: Long(high, low), squares }
    }
}

impl From<Moments> for [f64; 4] {
    fn from(Moments { weight, sum, squares }: Moments) -> Self {
        [weight, sum.0, sum.1, squares]
    }
}

impl Add for Moments {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        if self.weight == 0.0 || other.weight == 0.0 {
            return if self.weight == 0.0 { other } else { self };
        }
        let (mean, others) = (self.sum / self.weight, other.sum / other.weight);
        let apart = (others.0 - mean.0) + (others.1 - mean.1);
        let Long(weight, lost) = Long::sum(self.weight, other.weight);
        let between = apart * apart * (self.weight * (other.weight / weight));
        // The sum loses what the weight does, or the mean would move by more than a narrow spread.
        let sum = self.sum + other.sum;
        let sum = Long::mended(sum.0, sum.1 - sum.0 * (lost / weight));
        Self { weight, sum, squares: self.squares + other.squares + between }
    }
}

impl Moments {
    /// Of the same values, each multiplied by `times` and divided by `over`.
    pub fn scaled(self, times: f64, over: f64) -> Self {
        let squares = self.squares * (times / over).powi(2);
        Self { sum: self.sum * times / over, squares, ..self }
    }

    /// Of items that are not missing, and that have weight.
    pub fn of<T: Item>(items: &[T], family: Family) -> Self {
        let mut far = false;
        let each = items.chunks(TILE).map(|tile| Self::of_tile(tile, family, &mut far));
        each.fold(Self::default(), Add::add)
    }

    /// Powers are summed from zero. Once that is too `far` to leave the spread its digits, they are
    /// summed from the heaviest item, which costs no more than a factor of the tile's length.
    fn of_tile<T: Item>(tile: &[T], family: Family, far: &mut bool) -> Self {
        let heavier = |a: T, b: T| if b.weight() > a.weight() { b } else { a };
        let from_zero = || (family.zero(), powers(tile, family, family.zero()));
        let near = (!*far).then(from_zero);
        *far = near.is_none_or(|(_, sums)| 256.0 * squares_of(sums) <= sums[2]);
        let from_heaviest = far.then(|| {
            let origin = tile.iter().copied().fold(tile[0], heavier).key();
            (origin, powers(tile, family, origin))
        });
        // Distances from an infinity, or between the largest floats, say nothing of the sum.
        let usable = from_heaviest.filter(|(_, sums)| sums[1].is_finite());
        let (origin, sums @ [weight, first, second]) = usable.or(near).unwrap_or_else(from_zero);
        let whole = |key: T::Key| i128::from(key.into()) - i128::from(family.zero::<i64>());
        let from = |start: Long, rest: Long| start * weight + rest;
        let sum = if family == Family::Float {
            from(Long(float(origin), 0.0), Long(first, 0.0))
        } else if second * weight < 2f64.powi(104) {
            // No partial sum has reached 2^53.
            from(Long::whole(whole(origin)), Long(first, 0.0))
        } else if T::LEAST > 0.0 {
            Long::whole(tile.iter().map(|item| whole(item.key())).sum())
        } else {
            let term = |item: &T| Long::whole(whole(item.key()) - whole(origin)) * item.weight();
            from(Long::whole(whole(origin)), tile.iter().map(term).fold(Long::default(), Add::add))
        };
        Self { weight, sum, squares: squares_of(sums) }
    }
}

/// About the mean, from `powers`. It is NaN if a value is infinite.
fn squares_of([weight, first, second]: [f64; 3]) -> f64 {
    if second.is_infinite() && first.is_finite() {
        return second;
    }
    let squares = second - first * (first / weight);
    if squares < 0.0 { 0.0 } else { squares }
}

#[inline(always)]
fn float<K: Key>(key: K) -> f64 {
    let key: i64 = key.into();
    if K::NARROW {
        let key = key as i32;
        f32::from_bits(key.unsigned_abs() | (key & i32::MIN) as u32).into()
    } else {
        f64::from_bits(key.unsigned_abs() | (key & i64::MIN) as u64)
    }
}

/// The weighted sums of the distances from `origin`, to the powers 0, 1 and 2.
#[multiversion(targets("x86_64+avx2+bmi2"))]
fn powers<T: Item>(items: &[T], family: Family, origin: T::Key) -> [f64; 3] {
    #[inline(always)]
    fn each<T: Item>(items: &[T], distance: impl Fn(T::Key) -> f64) -> [f64; 3] {
        const LANES: usize = 16;
        let [mut weights, mut firsts, mut seconds] = [[0.0; LANES]; 3];
        let (groups, rest) = items.as_chunks::<LANES>();
        for group in groups {
            for lane in 0..LANES {
                let (apart, weight) = (distance(group[lane].key()), group[lane].weight());
                weights[lane] += weight;
                firsts[lane] += weight * apart;
                seconds[lane] += weight * apart * apart;
            }
        }
        let [mut total, mut first, mut second] =
            [weights, firsts, seconds].map(|lanes| lanes.iter().sum::<f64>());
        for item in rest {
            let (apart, weight) = (distance(item.key()), item.weight());
            total += weight;
            first += weight * apart;
            second += weight * apart * apart;
        }
        [if T::LEAST > 0.0 { items.len() as f64 } else { total }, first, second]
    }
    let (start, whole): (f64, i64) = (float(origin), origin.into());
    if family == Family::Float {
        each(items, |key| float(key) - start)
    } else if T::Key::NARROW {
        each(items, |key| f64::from(key.into() as i32) - whole as f64)
    } else {
        each(items, |key| {
            let size = whole.abs_diff(key.into()) as f64;
            if key < origin { -size } else { size }
        })
    }
}

/// The moments of each range of `parts`. Ranges that move on cost only what enters and leaves them.
///
/// Nothing is subtracted: a range is the end of one stretch, and the beginning of the next.
pub fn pool(
    parts: &[[f64; 4]],
    ranges: impl Iterator<Item = Range<usize>>,
) -> impl Iterator<Item = Moments> {
    // `ends[n]` has the `n` parts before `middle`, and `since` those from there to `reached`.
    let (mut ends, mut since) = (Vec::new(), Moments::default());
    let (mut middle, mut reached) = (0, 0);
    ranges.map(move |Range { start, end }| {
        if start >= middle || middle - start >= ends.len() || end < reached {
            ends.clear();
            ends.push(Moments::default());
            for &part in parts[start..end].iter().rev() {
                ends.push(Moments::from(part) + ends[ends.len() - 1]);
            }
            (since, middle, reached) = (Moments::default(), end, end);
        }
        since = parts[reached..end].iter().fold(since, |all, &part| all + part.into());
        reached = end;
        ends[middle - start] + since
    })
}
