// The CUDA kernels of sketches, bins and exact quantiles.
//
// Compile with -DKEY=int or i64, the width of the values, and -DWEIGHTED=0 or 1.
//
// Values are read as bits. A float's key is its magnitude bits under its sign, in its own width, so
// no float32 is ever converted (CuPy compiles with flush-to-zero). Weights are summed in fixed
// point, so no result depends on the order of the threads.
//
// blockIdx.x is the column, and blockIdx.y a chunk of its values. Any block size works.

typedef long long i64;
typedef unsigned long long u64;
typedef KEY Key;

constexpr Key HIGHEST = (Key)(~0ull >> (65 - 8 * sizeof(Key)));
constexpr Key LOWEST = -HIGHEST - 1;
constexpr int CELLS = 512;
constexpr int FINE_BITS = 14;
constexpr int FINE = 1 << FINE_BITS;
constexpr int SAMPLE = 4096;
constexpr int HEAVY_VALUES = 256;

extern __shared__ u64 shared[];

// What every kernel that reads values is given first.
//   nulls, weights: may be null. `per_row` weights repeat for each column.
//   scales:         each column's weights count in units of 2^-scale.
//   infinity:       the bits of +inf, or 0 for integers.
//   skip:           whether values with the key `zero` are left out.
#define VALUES                                                                              \
    const Key* __restrict__ values, const bool* __restrict__ nulls,                         \
        const double* __restrict__ weights, const i64* __restrict__ offsets,                \
        const int* __restrict__ scales, i64 chunk, i64 infinity, i64 zero, i64 skip, i64 per_row
#define READER Reader(values, nulls, weights, offsets, scales, chunk, infinity, zero, skip, per_row)

#define EACH(i, first, stop) for (i64 i = (first) + threadIdx.x; i < (stop); i += blockDim.x)

enum State { PRESENT, MISSING, SKIPPED };

struct Reader {
    const Key* values;
    const bool* nulls;
    const double* weights;
    i64 start, stop;  // of the column
    i64 first, last;  // of this block's chunk
    i64 weight_start;
    int scale;
    Key infinity, zero;
    bool skip;

    __device__ Reader(VALUES)
        : values(values), nulls(nulls), weights(weights), start(offsets[blockIdx.x]),
          stop(offsets[blockIdx.x + 1]), first(start + blockIdx.y * chunk),
          last(first + chunk < stop ? first + chunk : stop), weight_start(per_row ? start : 0),
          scale(WEIGHTED ? scales[blockIdx.x] : 0), infinity((Key)infinity), zero((Key)zero),
          skip(skip != 0) {}

    __device__ State read(i64 i, Key& key) const {
        key = values[i];
        if (nulls && nulls[i]) return MISSING;
        if (infinity) {
            Key magnitude = key & HIGHEST;
            if (magnitude > infinity) return MISSING;
            key = key < 0 ? -magnitude : magnitude;
        }
        return skip && key == zero ? SKIPPED : PRESENT;
    }

    // Rounded up, so that a row with any weight has at least one unit.
    __device__ u64 units(i64 i) const {
        if (!WEIGHTED) return 1;
        double weight = weights[i - weight_start];
        return weight > 0 ? (u64)fmax(ceil(scalbn(weight, scale)), 1.0) : 0;
    }
};

// A map from keys to buckets that never decreases, as in cpu/grid.py.
struct Grid {
    Key origin, dead;
    float scale, shift;

    __device__ int place(Key key) const {
        Key near = origin > 0 ? (key < 0 ? 0 : key) : origin < 0 && key >= 0 ? -1 : key;
        Key distance = near - origin;
        Key live = distance > dead ? distance - dead : distance < -dead ? distance + dead : 0;
        float room = distance > 0 ? 1.5f * FINE : distance < 0 ? -1.5f * FINE : 0.0f;
        // Fused by hand, so that every kernel rounds alike and finds the same bucket.
        float at = __fmaf_rn((float)live, scale, shift) + room;
        return (int)fminf(fmaxf(at, 0.0f), CELLS * FINE - 1.0f);
    }

    __device__ int bucket(Key key, const int* firsts) const {
        int at = place(key), cell = at >> FINE_BITS;
        return firsts[cell] + ((at & (FINE - 1)) * (firsts[cell + 1] - firsts[cell]) >> FINE_BITS);
    }
};

// For each column: `zones` has the origin and the dead zone, `lines` the scale and the shift, and
// `firsts` the first bucket of each cell.
#define GRIDS i64* zones, float* lines, int* firsts

__device__ Grid grid_of(const i64* zones, const float* lines) {
    const i64 at = 2 * (i64)blockIdx.x;
    return Grid{(Key)zones[at], (Key)zones[at + 1], lines[at], lines[at + 1]};
}

__device__ bool sampled(const Reader& in, u64 number, Key& key) {
    if (in.start == in.stop) return false;
    i64 i = in.start + (i64)__umul64hi(number * 0x9E3779B97F4A7C15ull, (u64)(in.stop - in.start));
    return in.read(i, key) == PRESENT;
}

// One block a column. It needs 32 + 4 * CELLS bytes of shared memory.
extern "C" __global__ void __launch_bounds__(1024) fit_grids(VALUES, i64 about, i64 spare, GRIDS) {
    const Reader in = READER;
    i64* ends = (i64*)shared;  // the lowest key, the highest, and the nearest to zero
    int* spread = (int*)(shared + 3);
    int* counts = (int*)(shared + 4);
    if (threadIdx.x == 0) ends[0] = ends[2] = HIGHEST, ends[1] = LOWEST, *spread = 1;
    EACH(cell, 0, CELLS) counts[cell] = 0;
    __syncthreads();
    Key key;
    EACH(i, 0, SAMPLE) if (sampled(in, i, key)) {
        atomicMin(ends, (i64)key);
        atomicMax(ends + 1, (i64)key);
        if (key != 0 && key != LOWEST) atomicMin(ends + 2, (i64)(key < 0 ? -key : key));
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
    const Grid grid{(Key)origin, (Key)dead, (float)scale, (float)(left * scale + 2 * FINE)};
    EACH(i, 0, SAMPLE) if (sampled(in, i, key) && key != grid.origin) {
        atomicAdd(counts + (grid.place(key) >> FINE_BITS), 1);
        atomicAdd(spread, 1);
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    const i64 column = blockIdx.x;
    zones[2 * column] = origin, zones[2 * column + 1] = dead;
    lines[2 * column] = grid.scale, lines[2 * column + 1] = grid.shift;
    int* own = firsts + column * (CELLS + 1);
    int next = own[0] = 0;
    for (int cell = 0; cell < CELLS; cell++) {
        next += (int)spare + counts[cell] * (int)about / *spread;
        own[cell + 1] = next;
    }
}

// Each value's bucket.
extern "C" __global__ void __launch_bounds__(1024) locate(VALUES, GRIDS, int* slots) {
    const Reader in = READER;
    const Grid grid = grid_of(zones, lines);
    const int* own = firsts + (i64)blockIdx.x * (CELLS + 1);
    Key key;
    EACH(i, in.first, in.last) slots[i] = in.read(i, key) == MISSING ? -1 : grid.bucket(key, own);
}

// Which values have weight and lie in a slot that is flagged.
extern "C" __global__ void __launch_bounds__(1024)
mark(VALUES, const int* slots, const i64* slot_offsets, const bool* flags, bool* marks) {
    const Reader in = READER;
    const bool* own = flags + slot_offsets[blockIdx.x];
    Key key;
    EACH(i, in.first, in.last) {
        marks[i] = in.read(i, key) == PRESENT && own[slots[i]] && in.units(i);
    }
}

// How many of its column's cuts lie below each value, or -1 where it is missing. Fewer than `room`
// cuts are searched as a tree in shared memory, laid out level by level to spread over its banks.
extern "C" __global__ void __launch_bounds__(1024)
search(VALUES, const i64* cuts, const i64* cut_offsets, i64 room, int* slots) {
    const Reader in = READER;
    const i64* own = cuts + cut_offsets[blockIdx.x];
    const int n_cuts = (int)(cut_offsets[blockIdx.x + 1] - cut_offsets[blockIdx.x]);
    const int depth = 32 - __clz(n_cuts);
    const bool near = n_cuts < room;
    i64* tree = (i64*)shared;
    if (in.first >= in.last) return;
    if (near) EACH(node, 1, 1 << depth) {
        int level = 31 - __clz((int)node);
        int at = ((2 * ((int)node - (1 << level)) + 1) << (depth - 1 - level)) - 1;
        tree[node] = at < n_cuts ? own[at] : 0x7FFFFFFFFFFFFFFFll;
    }
    __syncthreads();
    Key key;
#pragma unroll 4
    EACH(i, in.first, in.last) {
        const bool missing = in.read(i, key) == MISSING;
        int slot = 0;
        if (near) {
            int node = 1;
            for (int level = 0; level < depth; level++) node = 2 * node + (tree[node] < key);
            slot = node - (1 << depth);
        } else {
            for (int step = 1 << (depth - 1); step; step >>= 1) {
                if (slot + step <= n_cuts && own[slot + step - 1] < key) slot += step;
            }
        }
        slots[i] = missing ? -1 : slot;
    }
}

// Float32 values as doubles, with one block for each chunk. A conversion would flush denormals.
extern "C" __global__ void __launch_bounds__(1024)
widen(const int* __restrict__ bits, i64 size, i64 chunk, double* __restrict__ wide) {
    const i64 first = blockIdx.x * chunk;
    EACH(i, first, first + chunk < size ? first + chunk : size) {
        const int magnitude = bits[i] & 0x7FFFFFFF;
        const double value = magnitude >> 23 ? __int_as_float(magnitude) : magnitude * 0x1p-149;
        wide[i] = bits[i] < 0 ? -value : value;
    }
}

// Each column's weight, from which the host chooses the finest scale that cannot overflow.
extern "C" __global__ void __launch_bounds__(1024) weigh(VALUES, u64* totals) {
    const Reader in = READER;
    u64 total = 0;
    Key key;
    EACH(i, in.first, in.last) if (in.read(i, key) == PRESENT) total += in.units(i);
    if (total) atomicAdd(totals + blockIdx.x, total);
}

template <class Count>
struct Table {
    Count* rows;
    u64* units;
    Key *low, *high;

    __device__ void add(int slot, Count n, u64 weight, Key least, Key most) const {
        atomicAdd(rows + slot, n);
        if (WEIGHTED) atomicAdd(units + slot, weight);
        // A stale read can only cause a needless atomic, since the bounds move one way.
        if (least < low[slot]) atomicMin(low + slot, least);
        if (most > high[slot]) atomicMax(high + slot, most);
    }
};

template <class Count>
__device__ void count_chunk(const Reader& in, const int* slots, const Grid& grid, const int* firsts,
                            const Table<Count>& table, u64* left_out) {
    // Zeros are counted in registers: by the million, they would queue up at one address.
    u64 missing = 0, skipped = 0, zero_units = 0;
    int zeros = 0, zero_slot = 0;
    Key key;
#pragma unroll 4
    EACH(i, in.first, in.last) {
        const State state = in.read(i, key);
        missing += state == MISSING;
        skipped += state == SKIPPED;
        const u64 units = state == PRESENT ? in.units(i) : 0;
        if (!units) continue;
        const int slot = slots ? slots[i] : grid.bucket(key, firsts);
        if (key == in.zero) zeros++, zero_units += units, zero_slot = slot;
        else table.add(slot, 1, units, key, key);
    }
    if (zeros) table.add(zero_slot, zeros, zero_units, in.zero, in.zero);
    if (missing) atomicAdd(left_out + 2 * (i64)blockIdx.x, missing);
    if (skipped) atomicAdd(left_out + 2 * (i64)blockIdx.x + 1, skipped);
}

// The rows, the weight, and the lowest and highest key of each slot: of `slots` if they are given,
// and else of the grid. A column with at most `room` slots is counted in shared memory first.
// `left_out` gets each column's missing and skipped values.
extern "C" __global__ void __launch_bounds__(1024)
count(VALUES, GRIDS, const int* slots, const i64* slot_offsets, i64 room, u64* rows, u64* units,
      Key* low, Key* high, u64* left_out) {
    const Reader in = READER;
    if (in.first >= in.last) return;
    const i64 at = slot_offsets[blockIdx.x], size = slot_offsets[blockIdx.x + 1] - at;
    const Table<u64> whole{rows + at, WEIGHTED ? units + at : units, low + at, high + at};
    const Grid grid = slots ? Grid{} : grid_of(zones, lines);
    const int* own = slots ? firsts : firsts + (i64)blockIdx.x * (CELLS + 1);
    if (size > room) return count_chunk(in, slots, grid, own, whole, left_out);

    Key* keys = (Key*)(shared + (WEIGHTED ? size : 0));
    const Table<unsigned> near{(unsigned*)(keys + 2 * size), shared, keys, keys + size};
    EACH(slot, 0, size) {
        near.rows[slot] = 0, near.low[slot] = HIGHEST, near.high[slot] = LOWEST;
        if (WEIGHTED) near.units[slot] = 0;
    }
    __syncthreads();
    count_chunk(in, slots, grid, own, near, left_out);
    __syncthreads();
    EACH(slot, 0, size) if (near.rows[slot]) {
        const u64 weight = WEIGHTED ? near.units[slot] : 0;
        whole.add((int)slot, near.rows[slot], weight, near.low[slot], near.high[slot]);
    }
}

// The widest gap that each column may have, from the weight `on` each of its entries: none while it
// may be exact, and else a share of its light weight, as in cpu/entries.py, times `slack`.
// One block a column, with 24 bytes of shared memory.
extern "C" __global__ void __launch_bounds__(1024)
allowed_gaps(const i64* on, const i64* offsets, const i64* totals, double gap, double slack,
             i64 exact, i64* allowed) {
    const double total = (double)totals[blockIdx.x];
    double light = total;
    u64 distinct = 0;
    for (int round = 0; round < 8; round++) {
        EACH(i, 0, 3) shared[i] = 0;
        __syncthreads();
        u64 seen = 0, heavy = 0, weight = 0;
        EACH(i, offsets[blockIdx.x], offsets[blockIdx.x + 1]) if (on[i]) {
            seen++;
            if ((double)on[i] * HEAVY_VALUES >= light) heavy++, weight += on[i];
        }
        if (seen) atomicAdd(shared, seen);
        if (heavy) atomicAdd(shared + 1, heavy), atomicAdd(shared + 2, weight);
        __syncthreads();
        distinct = shared[0], heavy = shared[1];
        const double rest = fmax(total - (double)shared[2], total * 1e-6);
        __syncthreads();
        if (heavy > HEAVY_VALUES || rest > 0.98 * light) break;
        light = rest;
    }
    if (threadIdx.x != 0) return;
    allowed[blockIdx.x] = distinct <= (u64)exact ? -1 : (i64)(gap * fmin(total, slack * light));
}

// Which entries to keep so that no gap grows past what is allowed. One thread a column.
extern "C" __global__ void __launch_bounds__(1024)
thin(const i64* __restrict__ below, const i64* __restrict__ upto, const i64* offsets,
     const i64* allowed, double rising, double negligible, bool* __restrict__ keep) {
    if (threadIdx.x != 0) return;
    const i64 start = offsets[blockIdx.x], stop = offsets[blockIdx.x + 1];
    const i64 most = allowed[blockIdx.x];
    const i64 total = start < stop ? upto[stop - 1] : 0;
    const double falling = rising / (1 + rising), least = negligible * total / (1 + rising);
    i64 reach = -1;
#pragma unroll 8
    for (i64 i = start; i < stop - 1; i++) {
        const bool kept = below[i + 1] > reach;
        keep[i] = kept;
        const double tail = fmin(rising * upto[i], falling * (total - upto[i])) + least;
        reach = kept ? upto[i] + (i64)fmin((double)most, tail) : reach;
    }
    if (start < stop) keep[stop - 1] = true;
}
