// What stands before both values.cu and entries.cu. Every kernel works with any block size.

typedef long long i64;
typedef unsigned long long u64;

// As in core/src/entries.rs.
constexpr int HEAVY_VALUES = 256;

extern __shared__ u64 shared[];

// Without the 1, ptxas spills registers to fit two of the largest blocks on a multiprocessor.
#define KERNEL extern "C" __global__ void __launch_bounds__(1024, 1)
#define EACH(i, first, stop) for (i64 i = (first) + threadIdx.x; i < (stop); i += blockDim.x)

template <class T> __device__ T least(T a, T b) { return b < a ? b : a; }
template <class T> __device__ T greatest(T a, T b) { return b > a ? b : a; }

#ifdef __CUDACC__
// Read what other threads may be changing.
template <class T> __device__ T peek(const T* at) { return *(const volatile T*)at; }
#endif

// The first place from `low` whose item is not under `x`, or `high`.
template <class T> __device__ i64 first_from(const T* items, i64 low, i64 high, T x) {
    while (low < high) {
        const i64 middle = (low + high) >> 1;
        if (items[middle] < x) low = middle + 1;
        else high = middle;
    }
    return low;
}

// The first place from `low` whose item is above `x`, or `high`.
template <class T> __device__ i64 first_above(const T* items, i64 low, i64 high, T x) {
    while (low < high) {
        const i64 middle = (low + high) >> 1;
        if (items[middle] <= x) low = middle + 1;
        else high = middle;
    }
    return low;
}

// The same, in fewer steps if that place is near `low`.
template <class T> __device__ i64 next_above(const T* items, i64 low, i64 high, T x) {
    i64 step = 1;
    for (; low + step <= high && items[low + step - 1] <= x; step *= 2) low += step;
    return first_above(items, low, least(low + step - 1, high), x);
}

// Which of `n` segments holds item `i`.
__device__ i64 segment_of(const i64* offsets, i64 n, i64 i) {
    return first_above(offsets, 1, n, i) - 1;
}

// Every thread's `x` combined, always in the same order. It takes a shared `T` a thread.
template <class T, class Combine> __device__ T combined(T x, Combine combine) {
    T* all = (T*)shared;
    const unsigned own = threadIdx.x;
    all[own] = x;
    __syncthreads();
    for (unsigned step = 1; step < blockDim.x; step *= 2) {
        const bool leads = !(own & (2 * step - 1)) && own + step < blockDim.x;
        if (leads) all[own] = combine(all[own], all[own + step]);
        __syncthreads();
    }
    x = all[0];
    __syncthreads();
    return x;
}

template <class T> __device__ T summed(T x) {
    return combined(x, [](T a, T b) { return a + b; });
}

// `total` less the weight of the heavy values, as in core/src/entries.rs, from the weight `on` each.
template <class On> __device__ double light_weight(i64 start, i64 stop, double total, On on) {
    double light = total;
    for (int round = 0; round < 8; round++) {
        double heavy = 0, weight = 0;
        EACH(i, start, stop) {
            const double own = on(i);
            if (own * HEAVY_VALUES >= light) heavy++, weight += own;
        }
        const double rest = fmax(total - summed(weight), total * 1e-6);
        if (rest > 0.98 * light || summed(heavy) > HEAVY_VALUES) break;
        light = rest;
    }
    return light;
}
