// The CUDA kernels. backend.py prepends these macros:
//   T         float or double
//   PROFILE   the kernel's profile, an expression in t
//   SQUARED   1 for squared Euclidean distances, 0 for L1 distances
//   PARTS     0 for samples of type T, or float16 values per coordinate
//             (see reduced_precision.py)
//   FEATURES, OUTPUTS   only for fused_product
// Every array is C-contiguous, and every block has THREADS threads.

#define THREADS 256

__device__ __forceinline__ T profile(T t) { return PROFILE; }

__device__ __forceinline__ T distance_term(T d) { return SQUARED ? d * d : fabs(d); }

#if PARTS
typedef unsigned short Stored;

// Decode float16 bits and divide by the scale of 256. CUDA's __half requires a header.
__device__ __forceinline__ T decode_half(Stored bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const T magnitude = ldexpf(exponent ? fraction + 1024 : 2 * fraction, exponent - 25 - 8);
    return bits >> 15 ? -magnitude : magnitude;
}

__device__ __forceinline__ T subtract_coordinates(const Stored* x, const Stored* z, long long features) {
    const T high = decode_half(*x) - decode_half(*z);
    return PARTS == 1 ? high : high + (decode_half(x[features]) - decode_half(z[features]));
}
#else
typedef T Stored;

__device__ __forceinline__ T subtract_coordinates(const T* x, const T* z, long long) { return *x - *z; }
#endif

// Convert inner products to kernel values, in place. One block per row of the tile.
extern "C" __global__ void finish_products(T* tile, long long width) {
    T* row = tile + blockIdx.x * width;
    for (long long j = threadIdx.x; j < width; j += THREADS) row[j] = profile(row[j]);
}

// As finish_products, for the pairing |x - z|^2 / (|x|^2 + |z|^2).
extern "C" __global__ void finish_relative(
    const T* __restrict__ x_norms, const T* __restrict__ z_norms, T* tile, long long width)
{
    T* row = tile + blockIdx.x * width;
    for (long long j = threadIdx.x; j < width; j += THREADS) {
        const T sum = x_norms[blockIdx.x] + z_norms[j];
        row[j] = profile(sum > 0 ? 1 - 2 * row[j] / sum : 0);
    }
}

// As finish_products, for |x|^2 - 2 x.z + |z|^2. On cancellation, the whole warp
// recomputes the pair by direct differences, which keeps its reads coalesced.
extern "C" __global__ void finish_distances(
    const Stored* __restrict__ X, const T* __restrict__ x_norms,
    const Stored* __restrict__ Z, const T* __restrict__ z_norms,
    T* __restrict__ tile, long long width, long long features, T threshold)
{
    const int UNROLL = 4;
    const int lane = threadIdx.x % 32;
    const long long stride = features * (PARTS ? PARTS : 1);
    const Stored* x = X + blockIdx.x * stride;
    const T norm = x_norms[blockIdx.x];
    T* row = tile + blockIdx.x * width;

    for (long long first = 0; first < width; first += UNROLL * THREADS) {
        T distances[UNROLL];
        #pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            const long long j = first + u * THREADS + threadIdx.x;
            distances[u] = j < width ? norm + z_norms[j] - 2 * row[j] : 0;
        }
        #pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            const long long j = first + u * THREADS + threadIdx.x;
            const bool close = j < width && distances[u] <= threshold * norm;
            for (unsigned pending = __ballot_sync(~0u, close); pending; pending &= pending - 1) {
                const int owner = __ffs(pending) - 1;
                const Stored* z = Z + (j - lane + owner) * stride;
                T total = 0;
                for (long long f = lane; f < features; f += 32)
                    total += distance_term(subtract_coordinates(x + f, z + f, features));
                for (int step = 16; step; step /= 2) total += __shfl_xor_sync(~0u, total, step);
                if (lane == owner) distances[u] = total;
            }
            if (j < width) row[j] = profile(distances[u]);
        }
    }
}

// Fill a tile by direct differences: 64 x 64 entries per block, 4 x 4 per thread.
extern "C" __global__ void fill_by_differences(
    const T* __restrict__ X, const T* __restrict__ Z, T* __restrict__ tile,
    long long height, long long width, long long features)
{
    const int SIDE = 64, DEPTH = 16;
    __shared__ T xs[DEPTH][SIDE + 1], zs[DEPTH][SIDE + 1];
    const long long column_blocks = (width + SIDE - 1) / SIDE;
    const long long top = blockIdx.x / column_blocks * SIDE, left = blockIdx.x % column_blocks * SIDE;
    const int thread_row = threadIdx.x / 16, thread_column = threadIdx.x % 16;
    T totals[4][4] = {};

    for (long long first = 0; first < features; first += DEPTH) {
        const long long f = first + thread_column;
        for (int r = thread_row; r < SIDE; r += 16) {
            xs[thread_column][r] = f < features && top + r < height ? X[(top + r) * features + f] : 0;
            zs[thread_column][r] = f < features && left + r < width ? Z[(left + r) * features + f] : 0;
        }
        __syncthreads();
        const int depth = features - first < DEPTH ? features - first : DEPTH;
        for (int k = 0; k < depth; ++k)
            #pragma unroll
            for (int e = 0; e < 16; ++e)
                totals[e / 4][e % 4] += distance_term(xs[k][thread_row + e / 4 * 16] - zs[k][thread_column + e % 4 * 16]);
        __syncthreads();
    }
    #pragma unroll
    for (int e = 0; e < 16; ++e) {
        const long long i = top + thread_row + e / 4 * 16, j = left + thread_column + e % 4 * 16;
        if (i < height && j < width) tile[i * width + j] = profile(totals[e / 4][e % 4]);
    }
}

#ifdef FEATURES
// Compute k(X, Z) @ coef without storing a tile. Each thread keeps ROWS samples of X in
// registers. blockIdx.y selects a subset of Z, and the caller adds the partial sums.
extern "C" __global__ void fused_product(
    const T* __restrict__ X, const T* __restrict__ Z, const T* __restrict__ coef,
    double* __restrict__ partial_sums, long long height, long long width)
{
    const int ROWS = 2, CHUNK = 64;
    __shared__ __align__(16) T zs[CHUNK * FEATURES], cs[CHUNK * OUTPUTS];
    const long long top = (long long)blockIdx.x * ROWS * THREADS + threadIdx.x;
    T x[ROWS][FEATURES];
    double totals[ROWS][OUTPUTS] = {};
    #pragma unroll
    for (int r = 0; r < ROWS; ++r)
        #pragma unroll
        for (int f = 0; f < FEATURES; ++f)
            x[r][f] = top + r * THREADS < height ? X[(top + r * THREADS) * FEATURES + f] : 0;

    for (long long first = blockIdx.y * CHUNK; first < width; first += gridDim.y * CHUNK) {
        const int count = width - first < CHUNK ? width - first : CHUNK;
        for (int e = threadIdx.x; e < CHUNK * FEATURES; e += THREADS)
            zs[e] = e < count * FEATURES ? Z[first * FEATURES + e] : 0;
        for (int e = threadIdx.x; e < CHUNK * OUTPUTS; e += THREADS)
            cs[e] = e < count * OUTPUTS ? coef[first * OUTPUTS + e] : 0;
        __syncthreads();
        T sums[ROWS][OUTPUTS] = {};
        #pragma unroll 4
        for (int j = 0; j < CHUNK; ++j)
            #pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                T t = 0;
                #pragma unroll
                for (int f = 0; f < FEATURES; ++f) t += distance_term(x[r][f] - zs[j * FEATURES + f]);
                const T value = profile(t);
                #pragma unroll
                for (int c = 0; c < OUTPUTS; ++c) sums[r][c] += value * cs[j * OUTPUTS + c];
            }
        #pragma unroll
        for (int e = 0; e < ROWS * OUTPUTS; ++e)
            totals[e / OUTPUTS][e % OUTPUTS] += sums[e / OUTPUTS][e % OUTPUTS];
        __syncthreads();
    }
    #pragma unroll
    for (int e = 0; e < ROWS * OUTPUTS; ++e) {
        const long long i = top + e / OUTPUTS * THREADS;
        if (i < height)
            partial_sums[(blockIdx.y * height + i) * OUTPUTS + e % OUTPUTS] = totals[e / OUTPUTS][e % OUTPUTS];
    }
}
#endif
