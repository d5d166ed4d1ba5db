// The folded backbones' float32 kernels for a CPU. kernels.py compiles this file and calls it.
//
// The backbones' matrices are long and narrow, so a BLAS spends much of its time outside its inner loop, and every
// bias, shortcut and ReLU is one more pass over memory. Here a tile of the result stays in registers until all of that
// is done. Each entry is summed in one fixed order, whatever the batch and the number of threads.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

typedef int64_t Int;

#if defined(__AVX512F__)
constexpr int LANES = 16, PANEL = 64;  // the floats in a register, and the columns of a tile
#elif defined(__AVX2__)
constexpr int LANES = 8, PANEL = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, PANEL = 16;
#else
constexpr int LANES = 4, PANEL = 8;
#endif
constexpr int TILE_ROWS = 6, BLOCK_ROWS = 96, BLOCK_COLUMNS = 256, MOST_TAPS = 16;
constexpr Int PACKED_FLOATS = 48 * 1024;  // of the right operand at a time, so that they stay in the L2 cache
constexpr Int SMALL_JOB = 1 << 18;        // multiplications, below which more threads would not help

template <int N> struct Floats { typedef float Vector __attribute__((vector_size(4 * N))); };
template <> struct Floats<1> { typedef float Vector; };

template <class V> INLINE V load(const float* from) { V value; memcpy(&value, from, sizeof value); return value; }
template <class V> INLINE void store(float* to, V value) { memcpy(to, &value, sizeof value); }
template <class V> INLINE V rectified(V value) { return value < 0 ? V{} : value; }  // NaN stays NaN
INLINE Int least(Int a, Int b) { return a < b ? a : b; }

// A batch of matrices, and the floats from one batch, row and column to the next.
struct Matrices { float* at; Int batch, row, column; };

// out = a @ b + table + plus, and then perhaps a ReLU. The rows of `table` repeat with the period `table.batch`.
//
// With several taps it is a convolution in time. The batch then counts persons and frames, `b` is the taps' matrices
// one below the other, and each frame of `out` sums over some frames of `a`. `transposed` gives its input gradient.
struct Product {
    Matrices out, a, b, table, plus;
    Int batch, rows, depth, columns, relu, threads;
    Int taps, a_frames, out_frames, stride, gap, transposed;
};

// The rows of `a` that one tap multiplies, and the first row of its matrix in `b`.
struct Term { const float* a; Int first; };

// Some rows of one matrix of the batch.
struct Block {
    Term terms[MOST_TAPS];
    Int count, a_row, a_column, rows, phase;
    float* out;
    const float* plus;
};

template <int COLUMNS, int ROWS>
static void tile(const Product& job, const Block& block, const float* panel, Int row, Int column, Int& phase) {
    constexpr int L = COLUMNS < LANES ? COLUMNS : LANES, VECTORS = COLUMNS / L;
    typedef typename Floats<L>::Vector V;
    V sums[ROWS][VECTORS] = {};
    const Int a_row = block.a_row, a_column = block.a_column, depth = job.depth;
    for (Int term = 0; term < block.count; term++) {
        const float *a = block.terms[term].a + row * a_row, *b = panel + block.terms[term].first * COLUMNS;
        _Pragma("GCC unroll 2") for (Int k = 0; k < depth; k++, a += a_column, b += COLUMNS) {
            UNROLLED for (int r = 0; r < ROWS; r++)
                UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += a[r * a_row] * load<V>(b + v * L);
        }
    }
    if (job.table.at) {
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const float* table = job.table.at + phase * job.table.row;
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[r][v] += job.table.column ? load<V>(table + column + v * L) : *table - V{};
            if (++phase == job.table.batch) phase = 0;
        }
    }
    if (block.plus) {
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[r][v] += load<V>(block.plus + (row + r) * job.plus.row + column + v * L);
    }
    if (job.relu) {
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = rectified(sums[r][v]);
    }
    const Int out_row = job.out.row;
    float* out = block.out + row * out_row + column;
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) store(out + r * out_row + v * L, sums[r][v]);
}

// The rows are divided evenly, as a tile of one or two takes nearly as long as a full one.
template <int COLUMNS> static void tiles(const Product& job, const Block& block, const float* panel, Int column) {
    static constexpr decltype(&tile<COLUMNS, 1>) OF_HEIGHT[] = {
        tile<COLUMNS, 1>, tile<COLUMNS, 2>, tile<COLUMNS, 3>, tile<COLUMNS, 4>, tile<COLUMNS, 5>, tile<COLUMNS, 6>};
    const int count = (block.rows + TILE_ROWS - 1) / TILE_ROWS, rows = block.rows;
    const int low = rows / count, higher = rows % count;
    for (Int number = 0, row = 0, phase = block.phase; number < count; number++) {
        const int height = low + (number < higher);
        OF_HEIGHT[height - 1](job, block, panel, row, column, phase);
        row += height;
    }
}

// to[i][j] = from[j][i], for i < rows and j < columns.
INLINE void turn(float* to, Int to_row, const float* from, Int from_row, Int rows, Int columns) {
    typedef Floats<4>::Vector V;
    if (rows < 4 || columns < 4) {
        for (Int j = 0; j < columns; j++)
            for (Int i = 0; i < rows; i++) to[i * to_row + j] = from[j * from_row + i];
        return;
    }
    for (Int next_j = 0; next_j < columns; next_j += 4)
        for (Int next_i = 0; next_i < rows; next_i += 4) {
            const Int i = least(next_i, rows - 4), j = least(next_j, columns - 4);
            const float* in = from + j * from_row + i;
            V a = load<V>(in), b = load<V>(in + from_row), c = load<V>(in + 2 * from_row), d = load<V>(in + 3 * from_row);
            V ab = {a[0], b[0], a[1], b[1]}, ab2 = {a[2], b[2], a[3], b[3]};
            V cd = {c[0], d[0], c[1], d[1]}, cd2 = {c[2], d[2], c[3], d[3]};
            float* out = to + i * to_row + j;
            store(out, V{ab[0], ab[1], cd[0], cd[1]});
            store(out + to_row, V{ab[2], ab[3], cd[2], cd[3]});
            store(out + 2 * to_row, V{ab2[0], ab2[1], cd2[0], cd2[1]});
            store(out + 3 * to_row, V{ab2[2], ab2[3], cd2[2], cd2[3]});
        }
}

// Covers the columns from `first` to `end` with panels, and packs each from `b` or multiplies `block` with it. A last
// panel that is too wide is moved back, and so computes some columns twice.
template <int COLUMNS>
static void panels(const Product& job, const float* b, const Block* block, float* packed, Int start, Int first, Int end) {
    const Int depth = job.taps * job.depth;
    for (; 2 * (end - first) > COLUMNS && end - start >= COLUMNS; first += COLUMNS, packed += depth * COLUMNS) {
        const Int column = least(first, end - COLUMNS);
        if (block)
            tiles<COLUMNS>(job, *block, packed, column);
        else if (job.b.column == 1)
            for (Int k = 0; k < depth; k++) memcpy(packed + k * COLUMNS, b + k * job.b.row + column, 4 * COLUMNS);
        else
            turn(packed, COLUMNS, b + column * job.b.column, job.b.column, depth, COLUMNS);
    }
    if constexpr (COLUMNS > 1)
        if (first < end) panels<COLUMNS / 2>(job, b, block, packed, start, first, end);
}

static void find_terms(const Product& job, Int matrix, Int row, Block& block) {
    const Int person = matrix / job.out_frames, frame = matrix % job.out_frames;
    block.count = 0;
    for (Int tap = 0; tap < job.taps; tap++) {
        const Int shift = (tap - job.taps / 2) * job.gap;
        if (job.transposed && (frame - shift) % job.stride) continue;
        const Int source = job.transposed ? (frame - shift) / job.stride : frame * job.stride + shift;
        if (source < 0 || source >= job.a_frames) continue;
        const float* a = job.a.at + (person * job.a_frames + source) * job.a.batch + row * job.a.row;
        block.terms[block.count++] = {a, tap * job.depth};
    }
}

// Gives 1 if memory ran out.
extern "C" int product(const Product* given) {
    const Product& job = *given;
    const Int depth = job.taps * job.depth, fitting = PACKED_FLOATS / depth / PANEL * PANEL;
    const Int width = least(fitting < PANEL ? PANEL : fitting, BLOCK_COLUMNS);
    const Int across = (job.columns + width - 1) / width, down = (job.rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
    const bool gathers = job.a.column > BLOCK_ROWS;  // or each entry of a row would be on a page of its own
    const bool shares_b = job.b.batch == 0;
    int failed = 0;
#pragma omp parallel num_threads(job.threads) if (job.batch * job.rows * depth * job.columns > SMALL_JOB)
    {
        const Int floats = depth * (width + PANEL + gathers * BLOCK_ROWS);
        float* packed = (float*)aligned_alloc(64, (floats + 15) / 16 * 64);
        const float* packed_matrix = nullptr;
        Int packed_column = 0;
        if (!packed) __atomic_store_n(&failed, 1, __ATOMIC_RELAXED);
#pragma omp for schedule(static)
        for (Int task = 0; task < job.batch * across * down; task++) {
            if (!packed) continue;
            const Int pair = task / down, row = task % down * BLOCK_ROWS;
            const Int matrix = shares_b ? pair % job.batch : pair / across;
            const Int first = (shares_b ? pair / job.batch : pair % across) * width, end = least(first + width, job.columns);
            const float* b = job.b.at + matrix * job.b.batch;
            if (b != packed_matrix || first != packed_column) panels<PANEL>(job, b, nullptr, packed, first, first, end);
            packed_matrix = b, packed_column = first;

            Block block;
            find_terms(job, matrix, row, block);
            block.a_row = job.a.row, block.a_column = job.a.column, block.rows = least(BLOCK_ROWS, job.rows - row);
            block.phase = job.table.at ? (matrix * job.rows + row) % job.table.batch : 0;
            block.out = job.out.at + matrix * job.out.batch + row * job.out.row;
            block.plus = job.plus.at ? job.plus.at + matrix * job.plus.batch + row * job.plus.row : nullptr;
            if (gathers) {
                float* gathered = packed + depth * (width + PANEL);
                for (Int k = 0; k < depth; k++)
                    memcpy(gathered + k * BLOCK_ROWS, block.terms[0].a + k * job.a.column, 4 * block.rows);
                block.terms[0].a = gathered, block.a_column = BLOCK_ROWS;
            }
            panels<PANEL>(job, b, &block, packed, first, first, end);
        }
        free(packed);
    }
    return failed;
}

// out = the maximum of `in` over three frames, times `scale`, plus `shift` and `plus`, and then perhaps a ReLU. With
// `in_gradient`, `out` is given as the gradient before that ReLU, and the first of the largest frames gets it.
struct Pooling {
    Matrices out, in, plus, in_gradient;
    const float *scale, *shift;
    Int persons, in_frames, out_frames, stride, rows, columns, relu, threads;
};

template <int L> static void pool_frame(const Pooling& job, Int person, Int frame, Int column) {
    typedef typename Floats<L>::Vector V;
    const Int middle = person * job.in_frames + frame * job.stride, matrix = person * job.out_frames + frame;
    const Int before = middle - (frame > 0), after = middle + (frame * job.stride + 1 < job.in_frames);
    for (; column + L <= job.columns; column += L) {
        const V scale = load<V>(job.scale + column), shift = load<V>(job.shift + column);
        for (Int row = 0; row < job.rows; row++) {
            auto at = [&](const Matrices& all, Int which) { return all.at + which * all.batch + row * all.row + column; };
            const V a = load<V>(at(job.in, before)), b = load<V>(at(job.in, middle)), c = load<V>(at(job.in, after));
            const auto second = (b > a) | (b != b);
            const V most = second ? b : a;
            const auto third = (c > most) | (c != c);
            if (job.in_gradient.at) {
                const V gradient = scale * load<V>(at(job.out, matrix)), earlier = third ? V{} : gradient;
                auto add = [&](Int which, V part) { store(at(job.in_gradient, which), load<V>(at(job.in_gradient, which)) + part); };
                add(before, second ? V{} : earlier), add(middle, second ? earlier : V{}), add(after, third ? gradient : V{});
            } else {
                V value = (third ? c : most) * scale + shift;
                if (job.plus.at) value += load<V>(at(job.plus, matrix));
                store(at(job.out, matrix), job.relu ? rectified(value) : value);
            }
        }
    }
    if constexpr (L > 1) pool_frame<L / 2>(job, person, frame, column);
}

extern "C" int pool(const Pooling* given) {
    const Pooling job = *given;
#pragma omp parallel for num_threads(job.threads) schedule(static)
    for (Int person = 0; person < job.persons; person++)
        for (Int frame = 0; frame < job.out_frames; frame++) pool_frame<LANES>(job, person, frame, 0);
    return 0;
}

// out = the transpose of `in`, plus `plus`, and then perhaps a ReLU.
struct Transpose {
    Matrices out, in, plus;
    Int rows, columns, relu, threads;
};

extern "C" int transpose(const Transpose* given) {
    static const float ZEROS[64] = {};
    const Transpose job = *given;
#pragma omp parallel for num_threads(job.threads) schedule(static) if (job.rows * job.columns > SMALL_JOB / 8)
    for (Int top = 0; top < job.rows; top += 64)
        for (Int left = 0; left < job.columns; left += 64) {
            const Int rows = least(64, job.rows - top), columns = least(64, job.columns - left);
            float turned[64 * 64];
            turn(turned, 64, job.in.at + left * job.in.row + top, job.in.row, rows, columns);
            for (Int row = 0; row < rows; row++) {
                float* out = job.out.at + (top + row) * job.out.row + left;
                const float* plus = job.plus.at ? job.plus.at + (top + row) * job.plus.row + left : ZEROS;
                const float floor = job.relu ? 0 : -__builtin_inff();
                _Pragma("omp simd") for (Int column = 0; column < columns; column++) {
                    const float value = turned[64 * row + column] + plus[column];
                    out[column] = value < floor ? floor : value;
                }
            }
        }
    return 0;
}
