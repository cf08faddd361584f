// Just enough of CUDA to run our kernels on the CPU. cuda_on_cpu.py puts them after this file.
//
// A launch fails if its arguments do not fit the kernel's parameters, if a block writes past the
// shared memory that it was given, or if only some of a block's threads reach a barrier.
//
// A block's threads take turns, each running to its next barrier. With -DREAL_THREADS, which the
// sanitizers need, they are threads of the system, and two blocks run at once.
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <type_traits>
#include <utility>

#ifdef REAL_THREADS
#define OWN thread_local
#else
#define OWN
#endif
#define __global__
#define __shared__ OWN
#define __launch_bounds__(threads, blocks)
#define __device__ inline
#define shared (*shared_memory)

struct Index { unsigned x; };
static OWN Index threadIdx, blockIdx;
static Index blockDim;
OWN unsigned long long shared[];

template <class To, class From> To bits_as(From x) { To y; memcpy(&y, &x, 8); return y; }
static double __longlong_as_double(long long x) { return bits_as<double>(x); }
static long long __double_as_longlong(double x) { return bits_as<long long>(x); }
static int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
static float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
template <class T> T peek(const T* at) { return __atomic_load_n(at, __ATOMIC_RELAXED); }
template <class T> T atomicAdd(T* at, T x) { return __atomic_fetch_add(at, x, __ATOMIC_RELAXED); }
template <class T> void atomicMin(T* at, T x) {
    for (T old = peek(at); x < old && !__atomic_compare_exchange_n(at, &old, x, false, 0, 0);) {}
}
template <class T> void atomicMax(T* at, T x) {
    for (T old = peek(at); x > old && !__atomic_compare_exchange_n(at, &old, x, false, 0, 0);) {}
}

enum Status { DONE, WRONG_ARGUMENTS, SHARED_OVERRUN, DIVERGED };
struct Launch { long blocks, threads, shared_bytes, n_args; void** args; int* kinds; };
static const Launch* launch;
static void (*call_kernel)();

// A block's shared memory, which is rubbish at first, and some bytes after it that must stay so.
struct Memory {
    const long size = launch->shared_bytes, guarded = size + 256;
    unsigned char* const bytes = (unsigned char*)malloc(guarded);

    Memory() { spoil(); }
    ~Memory() { free(bytes); }
    void spoil() { memset(bytes, 0xA5, guarded); }
    void use() { shared_memory = (decltype(shared_memory))bytes; }
    bool overrun() { return bytes[size] != 0xA5 || memcmp(bytes + size, bytes + size + 1, 255); }
};

#ifdef REAL_THREADS
struct Team { Memory memory; pthread_barrier_t barrier; };
struct Member { Team* team; unsigned first_block, number; pthread_t thread; };
static thread_local Team* team;

static void __syncthreads() { pthread_barrier_wait(&team->barrier); }

static void* work(void* given) {
    const Member& member = *(Member*)given;
    team = member.team, threadIdx.x = member.number;
    team->memory.use();
    for (blockIdx.x = member.first_block; blockIdx.x < launch->blocks; blockIdx.x += 2) {
        call_kernel();
        __syncthreads();
    }
    return nullptr;
}

static Status run_blocks() {
    static Member members[2 * 1024];
    Team teams[2];
    for (Team& each : teams) pthread_barrier_init(&each.barrier, nullptr, blockDim.x);
    for (unsigned i = 0; i < 2 * blockDim.x; i++) {
        members[i] = {teams + i % 2, i % 2, i / 2};
        pthread_create(&members[i].thread, nullptr, work, members + i);
    }
    for (unsigned i = 0; i < 2 * blockDim.x; i++) pthread_join(members[i].thread, nullptr);
    return teams[0].memory.overrun() || teams[1].memory.overrun() ? SHARED_OVERRUN : DONE;
}
#else
// Each has a stack of its own. Unlike swapcontext, a jump makes no system call.
struct Fiber { jmp_buf place; bool made; };
static Fiber fibers[1024];
static jmp_buf scheduler;
static unsigned n_finished;

__attribute__((noinline)) static void __syncthreads() {
    if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static void work() {
    for (;; __syncthreads()) call_kernel(), n_finished++;
}

__attribute__((noinline)) static void resume(Fiber& fiber) {
    if (_setjmp(scheduler)) return;
    if (fiber.made) _longjmp(fiber.place, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(context.uc_stack.ss_size = 32 * 1024 + 64);
    makecontext(&context, work, 0);
    fiber.made = true;
    setcontext(&context);
}

static Status run_blocks() {
    Memory memory;
    memory.use();
    // The order of both blocks and threads changes, since no result may depend on it.
    static unsigned turn;
    const bool backwards = ++turn % 3 == 0;
    for (long block = 0; block < launch->blocks; block++, memory.spoil()) {
        blockIdx.x = backwards ? launch->blocks - 1 - block : block;
        for (n_finished = 0; !n_finished; turn++) {
            for (unsigned i = 0; i < blockDim.x; i++) {
                resume(fibers[threadIdx.x = turn % 2 ? i : blockDim.x - 1 - i]);
            }
        }
        if (n_finished < blockDim.x) return memset(fibers, 0, sizeof fibers), DIVERGED;
        if (memory.overrun()) return SHARED_OVERRUN;
    }
    return DONE;
}
#endif

// An argument's kind is its item size, plus 16 for a float and 32 for an array. Null is 0.
template <class T> bool fits(int kind) {
    using Item = std::remove_pointer_t<T>;
    if (std::is_pointer_v<T> && kind == 0) return true;
    return kind == sizeof(Item) + 16 * std::is_floating_point_v<Item> + 32 * std::is_pointer_v<T>;
}

template <auto kernel, class... Args, size_t... I>
Status run(void (*)(Args...), std::index_sequence<I...>) {
    if (launch->n_args != sizeof...(Args) || !(fits<Args>(launch->kinds[I]) && ...)) {
        return WRONG_ARGUMENTS;
    }
    blockDim.x = launch->threads;
    call_kernel = [] { kernel(*(Args*)launch->args[I]...); };
    return run_blocks();
}

template <class... Args> auto indices(void (*)(Args...)) {
    return std::index_sequence_for<Args...>{};
}

#define EXPORT(name)                                                                          \
    extern "C" __attribute__((visibility("default"))) int launch_##name(const Launch* given) { \
        return launch = given, run<name>(name, indices(name));                                \
    }
