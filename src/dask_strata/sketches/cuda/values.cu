// The kernels that read a block's values.
//
// Compile with -DKEY=int or i64, the width of the values, and -DWEIGHTED=0 or 1.
//
// Values are read as bits. A float's key is its magnitude bits under its sign, in its own width, so
// no float32 is ever converted (CuPy compiles with flush-to-zero). Weights are summed in fixed
// point, so no sum depends on the order of the threads.
//
// Unless a kernel says otherwise, it has one block for each chunk of a column.

typedef KEY Key;

constexpr Key HIGHEST = (Key)(~0ull >> (65 - 8 * sizeof(Key)));
constexpr Key LOWEST = -HIGHEST - 1;
constexpr int FINE_BITS = 14;
constexpr int FINE = 1 << FINE_BITS;
constexpr int SAMPLE = 4096;
constexpr int AHEAD = WEIGHTED ? 1 : 16 / sizeof(Key);
// A column's weight comes to about 2^UNIT_BITS units.
constexpr int UNIT_BITS = 60;
// As in counting.py.
constexpr int CELLS = 512;
constexpr int VALUES_A_NOTE = 6;
// The rows of `facts`, which has an item for each column, as in columns.py.
enum Fact { N_MISSING, N_SKIPPED, SCALE, N_ITEMS, LONGEST, READ_AGAIN };

// What every kernel is given first.
//   nulls, weights:  may be null. `per_row` weights repeat for each column.
//   heaviest, rough: what `weigh` found, or null before it has.
//   infinity:        the bits of +inf, or 0 for integers.
//   skip:            whether values with the key `zero` are left out.
#define VALUES                                                                                \
    const Key* __restrict__ values, const bool* __restrict__ nulls,                           \
        const double* __restrict__ weights, const i64* offsets, const i64* chunk_offsets,     \
        const i64* heaviest, const i64* rough, i64 n_columns, i64 chunk, i64 infinity,        \
        i64 zero, i64 skip, i64 per_row
#define READER_OF(column)                                                                     \
    Reader(column, values, nulls, weights, offsets, chunk_offsets, heaviest, rough, n_columns, \
           chunk, infinity, zero, skip, per_row)
#define READER READER_OF(segment_of(chunk_offsets, n_columns, blockIdx.x))
#define FACT(row) facts[row * n_columns + in.column]

enum State { PRESENT, MISSING, SKIPPED, WEIGHTLESS };

__device__ int bit_length(i64 x) { return 64 - __clzll(x); }

struct Reader {
    const Key* values;
    const bool* nulls;
    const double* weights;
    i64 column, start, stop;
    i64 first, last;  // of this block's chunk
    i64 weight_start;
    int scale = 0;  // Weights count in units of 2^-scale.
    Key infinity, zero;
    bool skip;

    __device__ Reader(i64 column, VALUES)
        : values(values), nulls(nulls), weights(weights), column(column), start(offsets[column]),
          stop(offsets[column + 1]), first(start + (blockIdx.x - chunk_offsets[column]) * chunk),
          last(least(first + chunk, stop)), weight_start(per_row ? start : 0),
          infinity((Key)infinity), zero((Key)zero), skip(skip != 0) {
        if (!WEIGHTED || !heaviest || !heaviest[column]) return;
        const int exponent = ilogb(__longlong_as_double(heaviest[column])) + 1;
        scale = UNIT_BITS - exponent - bit_length(stop - start);
        if (rough) scale += greatest(UNIT_BITS - bit_length(rough[column]), 0);
    }

    __device__ State read(i64 i, Key& key) const { return decode(i, key = values[i]); }

    // Call `use(i, state, key)` for this thread's values of the chunk. It asks for a few at once,
    // since one load a thread is too little to keep the memory busy.
    template <class Use> __device__ void each(Use use) const {
        const int size = (int)(last - first), step = blockDim.x;
        for (int at = threadIdx.x; at < size; at += AHEAD * step) {
            Key keys[AHEAD];
#pragma unroll
            for (int k = 0; k < AHEAD; k++) keys[k] = values[first + least(at + k * step, size - 1)];
#pragma unroll
            for (int k = 0; k < AHEAD; k++) if (at + k * step < size) {
                const State state = decode(first + at + k * step, keys[k]);
                use(first + at + k * step, state, keys[k]);
            }
        }
    }

    __device__ State decode(i64 i, Key& key) const {
        if (nulls && nulls[i]) return MISSING;
        if (infinity) {
            Key magnitude = key & HIGHEST;
            if (magnitude > infinity) return MISSING;
            key = key < 0 ? -magnitude : magnitude;
        }
        return skip && key == zero ? SKIPPED : weight(i) > 0 ? PRESENT : WEIGHTLESS;
    }

    __device__ double weight(i64 i) const { return WEIGHTED ? weights[i - weight_start] : 1.0; }

    // Rounded up, so that a value that is present has at least one unit.
    __device__ u64 units(i64 i) const {
        return WEIGHTED ? (u64)fmax(ceil(scalbn(weight(i), scale)), 1.0) : 1;
    }

    // The key as all else knows it, for which a float32 counts as a float64.
    __device__ i64 wide(Key key) const {
        if (sizeof(Key) == 8 || !infinity) return key;
        const i64 magnitude = key < 0 ? -(i64)key : key;
        i64 bits = (magnitude << 29) + ((magnitude == infinity ? 1792ll : 896ll) << 52);
        if (!(magnitude >> 23)) bits = __double_as_longlong(magnitude * 0x1p-149);
        return key < 0 ? -bits : bits;
    }
};

// First the bits of each column's largest weight. Given those, its weight at a scale that cannot
// overflow, from which `Reader` finds the finest such scale.
KERNEL weigh(VALUES, u64* found) {
    const Reader in = READER;
    u64 own = 0;
    Key key;
    EACH(i, in.first, in.last) if (in.read(i, key) == PRESENT) {
        own = heaviest ? own + in.units(i) : greatest(own, (u64)__double_as_longlong(in.weight(i)));
    }
    if (own && heaviest) atomicAdd(found + in.column, own);
    else if (own) atomicMax(found + in.column, own);
}

// The sum of two floats, as in core/src/moments.rs. Products are written as `fma`, since the
// compiler would fuse a plain one with the next sum, which then rounds as its error does not expect.
struct Long {
    double high, low;

    __device__ static Long sum(double a, double b) {
        const double sum = a + b, part = sum - a;
        return {sum, isfinite(sum) ? (a - (sum - part)) + (b - part) : 0.0};
    }

    __device__ static Long mended(double high, double low) {
        return sum(high, isfinite(high) ? low : 0.0);
    }

    __device__ Long operator+(Long other) const {
        const Long both = sum(high, other.high);
        return sum(both.high, both.low + low + other.low);
    }

    __device__ Long operator*(double factor) const {
        const double product = fma(high, factor, 0.0);
        return mended(product, fma(low, factor, fma(high, factor, -product)));
    }

    __device__ Long operator/(double divisor) const {
        const double quotient = high / divisor;
        return mended(quotient, (fma(quotient, -divisor, high) + low) / divisor);
    }
};

// As `families_of` numbers them.
enum Family { WHOLE, FLOAT, UNSIGNED };

__device__ Long value_of(i64 key, i64 family) {
    if (family == FLOAT) return {__longlong_as_double(key < 0 ? -key | 1ull << 63 : key), 0.0};
    const i64 upper = (key >> 32) + (family == UNSIGNED ? 1ll << 31 : 0);
    return Long::sum(upper * 0x1p32, (double)(unsigned)key);
}

// Each chunk's row of moments, with 16 shared bytes a thread. The first read finds the mean, and
// the second the distances from it. Another order of the values may change the last digits.
KERNEL measure(VALUES, const i64* families, double* found) {
    const Reader in = READER;
    const i64 family = families[in.column];
    Long weight{}, sum{};
    Key key;
    EACH(i, in.first, in.last) if (in.read(i, key) == PRESENT) {
        const Long value = value_of(in.wide(key), family);
        if (WEIGHTED) weight = weight + Long{in.weight(i), 0.0};
        else weight.high++;
        sum = sum + (WEIGHTED ? value * in.weight(i) : value);
    }
    weight = summed(weight), sum = summed(sum);
    // The sum loses what the weight does, so that the mean stays.
    if (weight.low) sum = Long::mended(sum.high, sum.low - sum.high * (weight.low / weight.high));
    const Long mean = sum / weight.high;
    double squares = 0;
    EACH(i, in.first, in.last) if (in.read(i, key) == PRESENT) {
        const Long value = value_of(in.wide(key), family);
        const double apart = (value.high - mean.high) + (value.low - mean.low);
        squares += in.weight(i) * apart * apart;
    }
    squares = summed(squares);
    if (threadIdx.x != 0) return;
    double* row = found + 4 * (i64)blockIdx.x;
    row[0] = weight.high, row[1] = sum.high, row[2] = sum.low, row[3] = squares;
}

// A map from keys to buckets that never decreases.
struct Axis {
    i64 origin, dead;
    float scale, shift;
    int low, high;  // The buckets outside of these are the tails.

    __device__ int place(Key key) const {
        const Key from = (Key)origin, zone = (Key)dead;
        Key near = from > 0 ? (key < 0 ? 0 : key) : from < 0 && key >= 0 ? -1 : key;
        Key distance = near - from;
        Key live = distance > zone ? distance - zone : distance < -zone ? distance + zone : 0;
        float room = distance > 0 ? 1.5f * FINE : distance < 0 ? -1.5f * FINE : 0.0f;
        // Fused by hand, so that every kernel rounds alike and finds the same bucket.
        float at = __fmaf_rn((float)live, scale, shift) + room;
        return (int)fminf(fmaxf(at, 0.0f), CELLS * FINE - 1.0f);
    }

    __device__ bool in_tail(int bucket) const { return bucket < low || bucket > high; }
};

struct Grid {
    Axis axis;
    int firsts[CELLS + 2];  // The first bucket of each cell.
};

// How values find their slots. They are given as `slots`, or else are the buckets of the column's
// grid. `grid_offsets` tell which columns have one; any other has a single slot.
#define SLOTS const i64* slot_offsets, const int* slots, const i64* grid_offsets, i64* grids
#define SLOTTER Slotter(in.column, slot_offsets, slots, grid_offsets, grids)

struct Slotter {
    i64 at, size;
    const int *slots, *firsts = nullptr;
    Axis axis{};

    __device__ Slotter(i64 column, SLOTS)
        : at(slot_offsets[column]), size(slot_offsets[column + 1] - at), slots(slots) {
        if (slots || grid_offsets[column] == grid_offsets[column + 1]) return;
        const Grid* grid = (const Grid*)grids + grid_offsets[column];
        axis = grid->axis, firsts = grid->firsts;
    }

    __device__ int bucket(Key key) const {
        const int place = axis.place(key), cell = place >> FINE_BITS, first = firsts[cell];
        return first + ((place & (FINE - 1)) * (firsts[cell + 1] - first) >> FINE_BITS);
    }

    __device__ int slot(i64 i, Key key) const {
        return slots ? slots[i] : firsts ? bucket(key) : 0;
    }
};

// One block a grid, with 32 + 4 * CELLS bytes of shared memory. It looks at a sample, or at `every`
// value if their order is left to chance, so that the grid is the same each time.
KERNEL fit_grids(VALUES, SLOTS, double rising, i64 every) {
    const Reader in = READER_OF(segment_of(grid_offsets, n_columns, blockIdx.x));
    i64* ends = (i64*)shared;  // the lowest key, the highest, and the nearest to zero
    unsigned* counts = (unsigned*)(shared + 4);
    const i64 length = in.stop - in.start, n_seen = every ? length : SAMPLE;
    const auto seen = [&](i64 number, Key& key) {
        const i64 i = every ? number : __umul64hi(number * 0x9E3779B97F4A7C15ull, length);
        return in.read(in.start + i, key) == PRESENT;
    };
    if (threadIdx.x == 0) ends[0] = ends[2] = HIGHEST, ends[1] = LOWEST;
    EACH(cell, 0, CELLS) counts[cell] = 0;
    __syncthreads();
    Key key;
    EACH(i, 0, n_seen) if (seen(i, key)) {
        const i64 size = key == 0 || key == LOWEST ? HIGHEST : key < 0 ? -key : key;
        if (key < peek(ends)) atomicMin(ends, (i64)key);
        if (key > peek(ends + 1)) atomicMax(ends + 1, (i64)key);
        if (size < peek(ends + 2)) atomicMin(ends + 2, size);
    }
    __syncthreads();
    const bool any = ends[0] <= ends[1];
    const i64 low = any ? ends[0] : 0, high = any ? ends[1] : 0;
    const i64 origin = low > 0 ? low : high < 0 ? high : 0;
    i64 dead = origin == 0 && ends[2] != HIGHEST ? ends[2] : 0;
    double left = fmax(-(double)(low - origin) - dead, 0.0);
    double right = fmax((double)(high - origin) - dead, 0.0);
    const double margin = (left + right) / 16 + 1;
    dead = dead > (i64)margin ? dead - (i64)margin : 0;
    left += margin * (low < origin ? 2 : 1);
    right += margin * (high > origin ? 2 : 1);
    const double scale = (CELLS - 4.0) * FINE / (left + right);
    Axis axis{origin, dead, (float)scale, (float)(left * scale + 2 * FINE), 0, 0};
    EACH(i, 0, n_seen) if (seen(i, key) && key != origin) {
        atomicAdd(counts + (axis.place(key) >> FINE_BITS), 1u);
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    Grid& grid = ((Grid*)grids)[blockIdx.x];
    const int width = (int)(slot_offsets[in.column + 1] - slot_offsets[in.column]);
    const int spare = greatest(1, width / (3 * CELLS)), about = width - spare * CELLS - 1;
    i64 spread = 1, passed = 0;
    for (int cell = 0; cell < CELLS; cell++) spread += counts[cell];
    // A tail reaches twice as far as the place where a usual bucket begins to hide too much.
    const i64 tail = (i64)(spread * fmin(2 / (about * rising), 0.4 / VALUES_A_NOTE));
    int next = grid.firsts[0] = 0;
    for (int cell = 0; cell < CELLS; passed += counts[cell++]) {
        const i64 count = counts[cell], buckets = spare + count * about / spread;
        const i64 lower = tail - passed, upper = spread - 2 - tail - passed;
        if (0 <= lower && lower < count) axis.low = next + buckets * lower / count + 1;
        if (0 <= upper && upper < count) axis.high = next + buckets * upper / count - 1;
        grid.firsts[cell + 1] = next += buckets;
    }
    grid.axis = axis;
}

#define TABLE u64* rows, u64* units, Key* low, Key* high
// The keys and units that `count` met in the tails, in room that lies at each chunk's own place,
// and how many each chunk had. They are of no use if they did not fit.
#define NOTES Key* noted_keys, u64* noted_units, unsigned* n_noted

template <class Count>
struct Table {
    Count* rows;
    u64* units;
    Key *low, *high;

    __device__ void add(int slot, Count n, u64 weight, Key lowest, Key highest) const {
        atomicAdd(rows + slot, n);
        if (WEIGHTED) atomicAdd(units + slot, weight);
        // A stale read can only cause a needless atomic, since the bounds move one way.
        if (lowest < peek(low + slot)) atomicMin(low + slot, lowest);
        if (highest > peek(high + slot)) atomicMax(high + slot, highest);
    }
};

// The rows, the weight, and the lowest and highest key of each slot. A column with at most `room`
// slots is counted in shared memory first, behind 8 bytes that count the notes.
KERNEL count(VALUES, SLOTS, TABLE, NOTES, i64 room, u64* facts) {
    const Reader in = READER;
    const Slotter to = SLOTTER;
    const Table<u64> whole{rows + to.at, units + to.at, low + to.at, high + to.at};
    const i64 size = to.size <= room ? to.size : 0;
    Key* keys = (Key*)(shared + 1 + (WEIGHTED ? size : 0));
    const Table<unsigned> near{(unsigned*)(keys + 2 * size), shared + 1, keys, keys + size};
    unsigned* notes = (unsigned*)shared;
    if (threadIdx.x == 0) *notes = 0;
    EACH(slot, 0, size) {
        near.rows[slot] = 0, near.low[slot] = HIGHEST, near.high[slot] = LOWEST;
        if (WEIGHTED) near.units[slot] = 0;
    }
    __syncthreads();
    const auto add = [&](int slot, unsigned n, u64 weight, Key key) {
        if (size) near.add(slot, n, weight, key, key);
        else whole.add(slot, n, weight, key, key);
    };
    // Zeros are counted in registers: by the million, they would queue up at one address.
    unsigned missing = 0, skipped = 0, zeros = 0;
    u64 zero_units = 0;
    int zero_slot = 0;
    in.each([&](i64 i, State state, Key key) {
        missing += state == MISSING, skipped += state == SKIPPED;
        if (state != PRESENT) return;
        const int slot = to.slot(i, key);
        const u64 weight = in.units(i);
        if (key == in.zero) zeros++, zero_units += weight, zero_slot = slot;
        else add(slot, 1, weight, key);
        // The origin has a bucket to itself, which hides nothing.
        if (!to.firsts || !to.axis.in_tail(slot) || key == to.axis.origin) return;
        const i64 note = in.first / VALUES_A_NOTE + atomicAdd(notes, 1u);
        if (note >= in.last / VALUES_A_NOTE) return;
        noted_keys[note] = key;
        if (WEIGHTED) noted_units[note] = weight;
    });
    if (zeros) add(zero_slot, zeros, zero_units, in.zero);
    if (missing) atomicAdd(&FACT(N_MISSING), (u64)missing);
    if (skipped) atomicAdd(&FACT(N_SKIPPED), (u64)skipped);
    __syncthreads();
    if (threadIdx.x == 0 && to.firsts) n_noted[blockIdx.x] = *notes;
    if (threadIdx.x == 0 && in.first == in.start) FACT(SCALE) = (u64)(i64)in.scale;
    EACH(slot, 0, size) if (near.rows[slot]) {
        const u64 weight = WEIGHTED ? near.units[slot] : 0;
        whole.add((int)slot, near.rows[slot], weight, near.low[slot], near.high[slot]);
    }
}

// Which buckets hide too much and are to be `opened`, and how many
// `items` each gives: its values if so, and else its ends. One block a column.
KERNEL plan(VALUES, SLOTS, TABLE, double gap, i64 exact, double rising, double negligible,
            bool* opened, i64* items, u64* facts) {
    const Reader in = READER_OF(blockIdx.x);
    const Slotter to = SLOTTER;
    const i64 stop = to.at + to.size, length = (to.size - 1) / blockDim.x + 1;
    const i64 first = least(to.at + threadIdx.x * length, stop), last = least(first + length, stop);
    u64 own = 0, passed = 0, ends = 0;
    for (i64 s = first; s < last; s++) own += units[s], ends += (rows[s] > 0) + (low[s] < high[s]);
    shared[threadIdx.x] = own;
    __syncthreads();
    if (first < last) for (unsigned other = 0; other < threadIdx.x; other++) passed += shared[other];
    __syncthreads();
    const u64 total = summed(own);
    double allowed = -1;
    if (summed(ends) > (u64)exact) {
        const auto on = [=](i64 s) { return low[s] < high[s] ? 0.0 : (double)units[s]; };
        // Only the share of the total is promised. Within twice the light share, less is sorted.
        allowed = gap * fmin((double)total, 2 * light_weight(to.at, stop, (double)total, on));
    }
    u64 n_items = 0, longest = 0;
    bool again = false;
    for (i64 s = first; s < last; passed += units[s++]) {
        const double tail = rising * least(passed, total - passed - units[s]) + negligible * total;
        const bool mixed = low[s] < high[s];
        opened[s] = mixed && units[s] - 2 > fmax(fmin(allowed, tail), 0.0);
        n_items += items[s] = opened[s] ? rows[s] : (rows[s] > 0) + mixed;
        if (!opened[s]) continue;
        longest = greatest(longest, rows[s]);
        again |= !to.firsts || !to.axis.in_tail((int)(s - to.at));
    }
    if (n_items) atomicAdd(&FACT(N_ITEMS), n_items);
    if (longest) atomicMax(&FACT(LONGEST), longest);
    if (again) atomicMax(&FACT(READ_AGAIN), 1ull);
}

// Write the ends of the buckets that are not opened as items, from their `starts`. A column's first
// chunk does so.
KERNEL write_ends(VALUES, SLOTS, TABLE, const bool* opened, const i64* starts, i64* keys,
                  u64* loads, bool* hides) {
    const Reader in = READER;
    if (in.first != in.start) return;
    EACH(s, slot_offsets[in.column], slot_offsets[in.column + 1]) if (rows[s] && !opened[s]) {
        const bool mixed = low[s] < high[s];
        const i64 last = starts[s] + mixed;
        if (mixed) keys[last - 1] = in.wide(low[s]), loads[last - 1] = 1;
        keys[last] = in.wide(high[s]), loads[last] = units[s] - mixed, hides[last] = mixed;
    }
}

// Write the values of the opened slots as items, counting their `rows` down. Their loads are their
// units, or where `slots` are given, the bits of their weights. A chunk is read only if its notes
// do not have them all.
KERNEL collect(VALUES, SLOTS, NOTES, u64* rows, const bool* opened, const i64* starts,
               const u64* facts, i64* keys, u64* loads) {
    const Reader in = READER;
    const Slotter to = SLOTTER;
    if (!slots && !FACT(LONGEST)) return;
    const auto write = [&](i64 slot, Key key, u64 load) {
        const i64 at = starts[slot] + (i64)atomicAdd(rows + slot, ~0ull) - 1;
        keys[at] = in.wide(key);
        if (loads) loads[at] = load;
    };
    const i64 first = in.first / VALUES_A_NOTE, stop = first + (to.firsts ? n_noted[blockIdx.x] : 0);
    if (to.firsts && !FACT(READ_AGAIN) && stop <= in.last / VALUES_A_NOTE) {
        EACH(note, first, stop) {
            const i64 slot = to.at + to.bucket(noted_keys[note]);
            if (opened[slot]) write(slot, noted_keys[note], WEIGHTED ? noted_units[note] : 1);
        }
        return;
    }
    Key key;
    EACH(i, in.first, in.last) if (in.read(i, key) == PRESENT) {
        const i64 slot = to.at + to.slot(i, key);
        if (opened[slot]) write(slot, key, slots ? __double_as_longlong(in.weight(i)) : in.units(i));
    }
}

// The lowest and highest key of each slot that has rows, as all else knows them.
KERNEL widen_ends(VALUES, SLOTS, TABLE, i64* lowest, i64* highest) {
    const Reader in = READER;
    if (in.first != in.start) return;
    EACH(s, slot_offsets[in.column], slot_offsets[in.column + 1]) if (rows[s]) {
        lowest[s] = in.wide(low[s]), highest[s] = in.wide(high[s]);
    }
}

// A column's sorted cuts. Fewer than `room` are searched as a tree in shared memory, laid out level
// by level to spread over its banks. With `homes`, each value has a segment of its own, and `room`
// is 0.
#define CUTS const i64* cuts, const i64* cut_offsets, const int* homes, i64 room

struct Searcher {
    const i64* own;
    int size, depth;
    bool near;

    __device__ Searcher(i64 column, CUTS)
        : own(cuts + cut_offsets[column]),
          size((int)(cut_offsets[column + 1] - cut_offsets[column])), depth(bit_length(size)),
          near(size < room) {
        if (near) EACH(node, 1, 1 << depth) {
            const int level = bit_length(node) - 1;
            const int at = ((2 * ((int)node - (1 << level)) + 1) << (depth - 1 - level)) - 1;
            shared[node] = at < size ? own[at] : 0x7FFFFFFFFFFFFFFFll;
        }
        __syncthreads();
    }

    // The searcher of value `i`.
    __device__ Searcher of(i64 i, CUTS) const {
        Searcher found = *this;
        if (!homes) return found;
        found.own = cuts + cut_offsets[homes[i]];
        found.size = (int)(cut_offsets[homes[i] + 1] - cut_offsets[homes[i]]);
        return found;
    }

    __device__ int under(i64 key) const {
        if (!near) return (int)first_from(own, 0, size, key);
        int node = 1;
        for (int level = 0; level < depth; level++) node = 2 * node + ((i64)shared[node] < key);
        return node - (1 << depth);
    }
};

// How many of its column's cuts lie below each value, or -1 where it is missing.
KERNEL search(VALUES, CUTS, int* slots) {
    const Reader in = READER;
    const Searcher column(in.column, cuts, cut_offsets, homes, room);
    in.each([&](i64 i, State state, Key key) {
        const Searcher among = column.of(i, cuts, cut_offsets, homes, room);
        slots[i] = state == MISSING ? -1 : among.under(in.wide(key));
    });
}

__device__ double float_of(i64 key) {
    return key < 0 ? -__longlong_as_double(-key) : __longlong_as_double(key);
}

// Each value's level between its column's knots, as Kernels.levels defines it.
KERNEL levels(VALUES, CUTS, const double* starts, const double* ends, double* found) {
    const Reader in = READER;
    const Searcher column(in.column, cuts, cut_offsets, homes, room);
    const double inf = __longlong_as_double(0x7FF0000000000000ll);
    const auto distance = [&](i64 high, i64 low) {
        return infinity ? float_of(high) - float_of(low) : (double)((u64)high - (u64)low);
    };
    const auto level = [&](const Searcher& knots, i64 key) {
        const int s = knots.under(key);
        const i64 next = knots.own - cuts + s;
        if (s == 0 || s == knots.size) return s ? 1.0 : 0.0;
        const i64 left = knots.own[s - 1], right = knots.own[s];
        if (key == right) return s == knots.size - 1 ? 1.0 : (starts[next] + ends[next]) / 2;
        const double base = infinity && float_of(left) == -inf ? starts[next] : ends[next - 1];
        const double width = distance(right, left);
        return width < inf ? base + distance(key, left) / width * (starts[next] - base) : base;
    };
    Key key;
    EACH(i, in.first, in.last) {
        const Searcher knots = column.of(i, cuts, cut_offsets, homes, room);
        const bool blank = in.read(i, key) == MISSING || !knots.size;
        found[i] = blank ? __longlong_as_double(0x7FF8000000000000ll) : level(knots, in.wide(key));
    }
}

// Each row's group, and for a sparse block, each value's row. If the groups are few, `near` is their
// number, and else 0. A chunk then counts in shared memory, 16 bytes a group, or all the device's
// threads would queue up at a few addresses.
#define GROUPS const unsigned* groups, i64 n_groups, i64 near, const i64* value_rows
#define GROUP(i) groups[value_rows ? value_rows[i] : i - in.start]

// How many values of each state there are, for states by columns by groups.
KERNEL size_groups(VALUES, GROUPS, u64* sizes) {
    const Reader in = READER;
    unsigned* counts = (unsigned*)shared;
    sizes += in.column * n_groups;
    EACH(i, 0, 4 * near) counts[i] = 0;
    __syncthreads();
    Key key;
    EACH(i, in.first, in.last) {
        const State state = in.read(i, key);
        if (near) atomicAdd(counts + state * near + GROUP(i), 1u);
        else atomicAdd(sizes + state * n_columns * n_groups + GROUP(i), 1ull);
    }
    __syncthreads();
    EACH(i, 0, 4 * near) if (counts[i]) {
        atomicAdd(sizes + i / near * n_columns * n_groups + i % near, (u64)counts[i]);
    }
}

// Write each value that is present at the cursor of its segment.
KERNEL deal(VALUES, GROUPS, u64* cursors, i64* keys, double* out_weights) {
    const Reader in = READER;
    unsigned* counts = (unsigned*)(shared + near);
    cursors += in.column * n_groups;
    Key key;
    if (near) {
        EACH(group, 0, near) counts[group] = 0;
        __syncthreads();
        EACH(i, in.first, in.last) if (in.read(i, key) == PRESENT) atomicAdd(counts + GROUP(i), 1u);
        __syncthreads();
        EACH(group, 0, near) shared[group] = atomicAdd(cursors + group, (u64)counts[group]);
        __syncthreads();
    }
    EACH(i, in.first, in.last) if (in.read(i, key) == PRESENT) {
        const unsigned group = GROUP(i);
        const u64 at = near ? shared[group] + atomicAdd(counts + group, ~0u) - 1
                            : atomicAdd(cursors + group, 1ull);
        keys[at] = in.wide(key);
        if (WEIGHTED) out_weights[at] = in.weight(i);
    }
}
