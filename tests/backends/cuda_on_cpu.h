// A minimal CUDA emulation that runs the kernels on the CPU: one OS thread per CUDA
// thread, one block at a time, with real barriers.
// It uses pthreads, because <thread> and <barrier> take seconds to compile.
#include <pthread.h>

#include <cmath>
#include <utility>

using std::exp, std::fabs, std::fmin, std::pow, std::sqrt, std::tanh;

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __align__(bytes)
#define __ffs __builtin_ffs

struct Dim2 { unsigned x, y; };
static thread_local Dim2 threadIdx, blockIdx;
static Dim2 gridDim;

constexpr int BLOCK = 256, WARP = 32;
static pthread_barrier_t block_barrier, warp_barriers[BLOCK / WARP];
static double lanes[BLOCK];

inline void __syncthreads() { pthread_barrier_wait(&block_barrier); }

// Each thread publishes a value, then applies `read` to its warp's values.
template <class Read> auto exchange_in_warp(double value, Read read) {
    auto& barrier = warp_barriers[threadIdx.x / WARP];
    lanes[threadIdx.x] = value;
    pthread_barrier_wait(&barrier);
    auto result = read(lanes + threadIdx.x / WARP * WARP);
    pthread_barrier_wait(&barrier);
    return result;
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    return exchange_in_warp(vote, [](double* warp) {
        unsigned votes = 0;
        for (int lane = 0; lane < WARP; ++lane) votes |= unsigned(warp[lane]) << lane;
        return votes;
    });
}

template <class V> V __shfl_xor_sync(unsigned, V value, int mask) {
    return exchange_in_warp(value, [=](double* warp) { return V(warp[threadIdx.x % WARP ^ mask]); });
}

template <class... Argument>
void launch(void (*kernel)(Argument...), unsigned grid_x, unsigned grid_y, void** pointers) {
    gridDim = {grid_x, grid_y};
    auto run_thread = [=](size_t thread) {
        threadIdx = {unsigned(thread), 0};
        for (unsigned block = 0; block < grid_x * grid_y; ++block) {
            blockIdx = {block % grid_x, block / grid_x};
            [&]<size_t... i>(std::index_sequence<i...>) {
                kernel(*static_cast<Argument*>(pointers[i])...);
            }(std::index_sequence_for<Argument...>{});
            __syncthreads();
        }
    };
    static decltype(run_thread)* task;
    task = &run_thread;
    auto start_thread = [](void* thread) -> void* { return (*task)(size_t(thread)), nullptr; };

    pthread_barrier_init(&block_barrier, nullptr, BLOCK);
    for (auto& barrier : warp_barriers) pthread_barrier_init(&barrier, nullptr, WARP);
    pthread_t threads[BLOCK];
    for (size_t i = 0; i < BLOCK; ++i) pthread_create(threads + i, nullptr, start_thread, (void*)i);
    for (auto thread : threads) pthread_join(thread, nullptr);
    pthread_barrier_destroy(&block_barrier);
    for (auto& barrier : warp_barriers) pthread_barrier_destroy(&barrier);
}

#define EXPORT(name) \
    extern "C" void launch_##name(unsigned x, unsigned y, void** p) { launch(name, x, y, p); }
