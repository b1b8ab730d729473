// As much of CUDA as the lattice kernels use, for a C++ compiler. A block's threads are fibres of
// one thread, which take turns at every barrier and shuffle.

#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <utility>

#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

struct alignas(8) float2 { float x, y; };
struct alignas(16) double2 { double x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, gridDim;

#define fmaf __builtin_fmaf
static unsigned max(unsigned x, unsigned y) { return x > y ? x : y; }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

static unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
    unsigned chosen = 0;
    for (int i = 0; i < 4; ++i) chosen |= (bytes >> 8 * (choices >> 4 * i & 7) & 255) << 8 * i;
    return chosen;
}

template <class T> T __ldcs(const T* address) { return *address; }

constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 16;
static jmp_buf scheduler, fibres[MOST_THREADS];
static bool has_started[MOST_THREADS], has_ended[MOST_THREADS];
static void (*body)();

static void __syncthreads() {
    if (!_setjmp(fibres[threadIdx.x])) _longjmp(scheduler, 1);
}

static double __shfl_xor_sync(unsigned, double value, int distance) {
    static double values[MOST_THREADS];
    values[threadIdx.x] = value;
    __syncthreads();
    value = values[threadIdx.x ^ distance];
    __syncthreads();
    return value;
}

static void live() {
    for (;;) {
        body();
        has_ended[threadIdx.x] = true;
        __syncthreads();
    }
}

static void give_turn() {
    if (_setjmp(scheduler)) return;
    if (std::exchange(has_started[threadIdx.x], true)) _longjmp(fibres[threadIdx.x], 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {std::malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, live, 0);
    setcontext(&context);
}

template <class... Parameters, std::size_t... I>
static void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<I...>) {
    kernel(*static_cast<Parameters*>(arguments[I])...);
}

// Gives false unless the arguments have the parameters' number and sizes.
template <class... Parameters>
static bool run(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, void** arguments,
                const int* sizes) {
    int place = 0;
    if (!((sizes[place++] == sizeof(Parameters)) && ...) || sizes[place]) return false;
    static decltype(kernel) current;
    static void** values;
    current = kernel, values = arguments, gridDim.x = blocks;
    body = [] { call(current, values, std::index_sequence_for<Parameters...>{}); };
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        for (unsigned i = 0; i < threads; ++i) has_ended[i] = false;
        for (bool is_running = true; std::exchange(is_running, false);)
            for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
                if (!has_ended[threadIdx.x]) give_turn(), is_running = true;
    }
    return true;
}
