// The kernels that sort, merge, prune and query segments of 64-bit keys.
//
// On their way to `thin`, entries may repeat, whole and side by side. That keeps the size of every
// result known beforehand, so the host need not wait for it.

// As in runtime.py.
constexpr i64 TILE = 1024;
// For a kernel with one block a tile of items.
#define EACH_ITEM(i, size) EACH(i, blockIdx.x * TILE, least((blockIdx.x + 1ll) * TILE, size))

// Where item `i` goes when the sorted stretches either side of `middle` merge. Ties keep order.
__device__ i64 merged_place(const i64* keys, i64 i, i64 first, i64 middle, i64 stop) {
    if (i < middle) return i + first_from(keys, middle, stop, keys[i]) - middle;
    return i + first_above(keys, first, middle, keys[i]) - middle;
}

// The same for the stretches of `width` from `pair`, of which only `start` to `stop` takes part.
__device__ i64 place_in_pair(const i64* keys, i64 i, i64 pair, i64 width, i64 start, i64 stop) {
    const i64 middle = least(greatest(pair + width, start), stop);
    return merged_place(keys, i, greatest(pair, start), middle, least(pair + 2 * width, stop));
}

// Sort the part of each segment that lies in one tile. It takes 28 shared bytes an item.
KERNEL sort_tiles(i64* keys, i64* loads, const i64* offsets, i64 n_segments) {
    const i64 first = blockIdx.x * TILE, size = least(TILE, offsets[n_segments] - first);
    i64 *from = (i64*)shared, *to = from + TILE;
    short *places = (short*)(shared + 2 * TILE), *next_places = places + TILE;
    int *starts = (int*)(next_places + TILE), *stops = starts + TILE;
    EACH(i, 0, size) {
        const i64 segment = segment_of(offsets, n_segments, first + i);
        starts[i] = (int)greatest(offsets[segment] - first, 0ll);
        stops[i] = (int)least(offsets[segment + 1] - first, size);
        from[i] = keys[first + i], places[i] = (short)i;
    }
    __syncthreads();
    for (i64 width = 1; width < size; width *= 2) {
        EACH(i, 0, size) {
            const i64 at = place_in_pair(from, i, i & -2 * width, width, starts[i], stops[i]);
            to[at] = from[i], next_places[at] = places[i];
        }
        __syncthreads();
        i64* const spent = from;
        short* const spent_places = places;
        from = to, to = spent, places = next_places, next_places = spent_places;
    }
    EACH(i, 0, size) {
        keys[first + i] = from[i];
        if (loads) to[i] = loads[first + places[i]];
    }
    __syncthreads();
    if (loads) EACH(i, 0, size) loads[first + i] = to[i];
}

// In each segment, merge the sorted stretches of `width`, which count from its first tile.
KERNEL merge_tiles(const i64* keys, const i64* loads, const i64* offsets, i64 n_segments, i64 width,
                   i64* out_keys, i64* out_loads) {
    EACH_ITEM(i, offsets[n_segments]) {
        const i64 segment = segment_of(offsets, n_segments, i);
        const i64 start = offsets[segment], origin = start & -TILE;
        const i64 pair = origin + ((i - origin) & -2 * width);
        const i64 at = place_in_pair(keys, i, pair, width, start, offsets[segment + 1]);
        out_keys[at] = keys[i];
        if (loads) out_loads[at] = loads[i];
    }
}

// An entry for each sorted item. `passed` sums their units over all segments, and may wrap. Of
// the units of an item that `hides`, one is on its key and the others are somewhere before it.
KERNEL rank_items(const i64* keys, const u64* passed, const bool* hides, const i64* offsets,
                  i64 n_segments, const i64* scales, double* below, double* upto) {
    EACH_ITEM(i, offsets[n_segments]) {
        const i64 segment = segment_of(offsets, n_segments, i);
        const i64 start = offsets[segment], key = keys[i];
        const i64 first = i > start && keys[i - 1] == key ? first_from(keys, start, i, key) : i;
        const i64 last = next_above(keys, i + 1, offsets[segment + 1], key) - 1;
        const u64 base = start ? passed[start - 1] : 0;
        const u64 under = hides[i] ? passed[i] - 1 : first ? passed[first - 1] : 0;
        below[i] = scalbn((double)(under - base), -(int)scales[segment]);
        upto[i] = scalbn((double)(passed[last] - base), -(int)scales[segment]);
    }
}

#define ENTRIES const i64* keys, const double* below, const double* upto, const i64* offsets
#define OUT_ENTRIES i64* out_keys, double* out_below, double* out_upto

// Unite `n_parts` summaries of `n` segments each, which stand one after another.
KERNEL merge(ENTRIES, i64 n_parts, i64 n, const i64* out_offsets, OUT_ENTRIES) {
    EACH_ITEM(i, out_offsets[n]) {
        const i64 own = segment_of(offsets, n_parts * n, i), segment = own % n, key = keys[i];
        i64 at = out_offsets[segment];
        double under = 0, reached = 0;
        for (i64 other = segment; other < n_parts * n; other += n) {
            const i64 start = offsets[other], stop = offsets[other + 1];
            const i64 from = first_from(keys, start, stop, key);
            const i64 after = next_above(keys, from, stop, key);
            at += (other < own ? after : other == own ? i : from) - start;
            if (start < stop) under += from < stop ? below[from] : upto[stop - 1];
            if (start < after) reached += upto[after - 1];
        }
        out_keys[at] = key, out_below[at] = under, out_upto[at] = reached;
    }
}

// Which entries to keep, by the rule of `prune` in core/src/entries.rs, with one block a segment. It is
// cut into at most `stretches`, whose ends stay, so that as many threads can walk it at once.
// `found` gets each segment's kept entries, and its weight.
KERNEL thin(ENTRIES, double gap, i64 exact, i64 most, double rising, double negligible,
            i64 stretches, bool* keep, double* found) {
    const i64 start = offsets[blockIdx.x], stop = offsets[blockIdx.x + 1];
    const double total = start < stop ? upto[stop - 1] : 0;
    const auto is_last = [=](i64 i) { return i == stop - 1 || keys[i] != keys[i + 1]; };
    const auto last_copy = [=](i64 i) { return next_above(keys, i + 1, stop, keys[i]) - 1; };
    i64 kept = 0;
    EACH(i, start, stop) kept += keep[i] = is_last(i);
    if (start < stop) kept = summed(kept);
    if (kept > exact) {
        double excess = negligible * total;
        EACH(i, start, stop - 1) {
            const double beyond = fmin(upto[i], total - below[i + 1]);
            excess = fmax(excess, below[i + 1] - upto[i] - rising * beyond);
        }
        excess = combined(excess, [](double a, double b) { return fmax(a, b); });
        const auto on = [=](i64 i) { return is_last(i) ? upto[i] - below[i] : 0.0; };
        const double light = light_weight(start, stop, total, on);
        const double falling = rising / (1 + rising), lessened = excess / (1 + rising);
        const i64 length = greatest((stop - start - 1) / stretches + 1, 32ll);
        for (int round = 0; round == 0 || (round == 1 && kept > most); round++) {
            const double allowed = gap * (round ? total : light);
            EACH(i, start, stop) keep[i] = false;
            __syncthreads();
            kept = 0;
            EACH(stretch, 0, (stop - start - 1) / length + 1) {
                i64 i = last_copy(start + stretch * length);
                const i64 end = last_copy(least(start + (stretch + 1) * length, stop - 1));
                if (stretch == 0) keep[i] = true, kept++;
                while (i < end) {
                    const double tail =
                        fmin(rising * upto[i] + excess, falling * (total - upto[i]) + lessened);
                    const double reach = upto[i] + fmin(allowed, tail);
                    i = last_copy(next_above(below, i + 2, end + 1, reach) - 1);
                    keep[i] = true, kept++;
                }
            }
            kept = summed(kept);
        }
    }
    if (threadIdx.x == 0) found[2ll * blockIdx.x] = kept, found[2ll * blockIdx.x + 1] = total;
}

// Copy the entries to keep. `kept` counts them up to and including each.
KERNEL compact(const i64* keys, const double* below, const double* upto, const i64* kept, i64 size,
               OUT_ENTRIES) {
    EACH_ITEM(i, size) {
        const i64 at = i ? kept[i - 1] : 0;
        if (kept[i] > at) out_keys[at] = keys[i], out_below[at] = below[i], out_upto[at] = upto[i];
    }
}

// For each of a segment's ranks, the first entry whose gap's middle reaches it, or zeros.
KERNEL query(ENTRIES, const double* ranks, const i64* rank_offsets, i64 n, i64* found,
             double* missed) {
    EACH_ITEM(target, rank_offsets[n]) {
        const i64 segment = segment_of(rank_offsets, n, target), stop = offsets[segment + 1];
        i64 i = offsets[segment], last = stop - 1;
        found[target] = 0, missed[target] = 0;
        if (i == stop) continue;
        while (i < last) {
            const i64 middle = (i + last) >> 1;
            const double border = upto[middle] + (below[middle + 1] - upto[middle]) / 2;
            if (border < ranks[target]) i = middle + 1;
            else last = middle;
        }
        const double rank = fmin(ranks[target], upto[stop - 1]);
        found[target] = keys[i], missed[target] = fmax(fmax(below[i] - rank, rank - upto[i]), 0.0);
    }
}

// Copy `n` segments of 8-byte items, from source to target. `offsets` sums their lengths.
KERNEL copy_segments(const i64* items, const i64* offsets, i64 n, const i64* sources,
                 const i64* targets, i64* out) {
    EACH_ITEM(i, offsets[n]) {
        const i64 segment = segment_of(offsets, n, i), inside = i - offsets[segment];
        out[targets[segment] + inside] = items[sources[segment] + inside];
    }
}

// What some entries add to `upto`, and to the `below` of what follows, as in core/src/windows.rs.
struct Steps {
    double upto, below;
    __device__ Steps operator+(Steps other) const { return {upto + other.upto, below + other.below}; }
    __device__ double both() const { return upto + below; }
};

// The steps of the leaves before `node`, or of the rest.
__device__ Steps beside(const Steps* tree, i64 node, bool before) {
    Steps sum = before ? Steps{0, 0} : tree[node];
    for (; node > 1; node /= 2) {
        if ((node & 1) == before) sum = sum + tree[node ^ 1];
    }
    return sum;
}

// Slide a window as in core/src/windows.rs, with one block for each of the `runs` of segments whose
// windows overlap. `sorted` has each run's keys in order, and `places` where each entry stands there.
// Each run has a tree among `nodes`, which are zeros.
KERNEL slide(const i64* sorted, const double* below, const double* upto, const i64* offsets,
             const i64* places, const i64* starts, const i64* runs, const i64* tree_offsets,
             double* nodes, const double* ranks, i64 n_ranks, const i64* points, i64 n_points,
             i64* found, double* missed, double* shares) {
    const i64 first = runs[blockIdx.x], stop = runs[blockIdx.x + 1];
    const i64 low = offsets[first], high = offsets[stop];
    const i64 width = (tree_offsets[blockIdx.x + 1] - tree_offsets[blockIdx.x]) / 2;
    const i64 shift = width - low;
    Steps* const tree = (Steps*)nodes + tree_offsets[blockIdx.x];
    const auto set = [=](i64 segment, bool enters) {
        const i64 from = offsets[segment], to = offsets[segment + 1];
        EACH(i, from, to) {
            const double step = fmax(upto[i] - (i > from ? upto[i - 1] : 0), 0x1p-1022);
            const double next = fmax((i + 1 < to ? below[i + 1] : upto[i]) - below[i], 0.0);
            tree[places[i] + shift] = enters ? Steps{step, next} : Steps{0, 0};
        }
        __syncthreads();
        for (int level = 1; width >> level; level++) {
            // The first of the entries under a node sums it.
            EACH(i, from, to) {
                const i64 node = (places[i] + shift) >> level;
                const bool leads = i == from || (places[i - 1] + shift) >> level != node;
                if (leads) tree[node] = tree[2 * node] + tree[2 * node + 1];
            }
            __syncthreads();
        }
    };
    for (i64 newest = first, oldest = first; newest < stop; newest++) {
        while (oldest < starts[newest]) set(oldest++, false);
        set(newest, true);
        EACH(i, newest * n_ranks, (newest + 1) * n_ranks) {
            found[i] = 0, missed[i] = 0;
            if (tree[1].upto == 0) continue;
            i64 node = 1;
            for (double passed = 0; node < width;) {
                const double left = tree[2 * node].both(), right = tree[2 * node + 1].both();
                node *= 2;
                if (left == 0 || (right > 0 && passed + left < 2 * ranks[i])) node++, passed += left;
            }
            const i64 key = found[i] = sorted[node - shift];
            const double rank = fmin(ranks[i], tree[1].upto);
            const Steps under = beside(tree, first_from(sorted, low, high, key) + shift, true);
            const Steps on = beside(tree, first_above(sorted, low, high, key) + shift, true);
            missed[i] = fmax(fmax(under.below - rank, rank - on.upto), 0.0);
        }
        EACH(i, newest * n_points, (newest + 1) * n_points) {
            const i64 node = first_above(sorted, low, high, points[i]) + shift;
            const double passed = beside(tree, node, true).both();
            shares[i] = passed / (passed + beside(tree, node, false).both());
        }
        __syncthreads();
    }
}
