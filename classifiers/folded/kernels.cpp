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
constexpr int TILE_ROWS = 6, BLOCK_ROWS = 96, BLOCK_COLUMNS = 512, MOST_TAPS = 16, LINE = 16;
constexpr Int PACKED_FLOATS = 32 * 1024;  // of the right operand at a time, so that they stay in the L2 cache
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
    Int count, a_row, a_column;
    float* out;
    const float* plus;
};

// Some neighbouring panels of one width: columns of `b`, packed so that a tile reads them in order.
struct Panels {
    void (*const* tiles)(const Product&, const Block&, const Panels&, Int row, Int phase);  // for each height
    float* packed;
    Int column, width, count;
};

template <int COLUMNS, int ROWS>
static void tiles(const Product& job, const Block& block, const Panels& panels, Int row, Int first_phase) {
    constexpr int L = COLUMNS < LANES ? COLUMNS : LANES, VECTORS = COLUMNS / L;
    typedef typename Floats<L>::Vector V;
    const Int a_row = block.a_row, a_column = block.a_column, depth = job.depth;
    const Int out_row = job.out.row, plus_row = job.plus.row;
    for (Int panel = 0; panel < panels.count; panel++) {
        const Int column = panels.column + panel * COLUMNS;
        float* out = block.out + row * out_row + column;
        if (COLUMNS >= LINE) {  // for the tile below this one
            UNROLLED for (int r = ROWS; r < 2 * ROWS; r++)
                UNROLLED for (int line = 0; line < COLUMNS; line += LINE) {
                    __builtin_prefetch(out + r * out_row + line, 1);
                    if (block.plus) __builtin_prefetch(block.plus + (row + r) * plus_row + column + line);
                }
        }
        V sums[ROWS][VECTORS] = {};
        for (Int term = 0; term < block.count; term++) {
            const float* a = block.terms[term].a + row * a_row;
            const float* b = panels.packed + (panel * job.taps * depth + block.terms[term].first) * COLUMNS;
            _Pragma("GCC unroll 2") for (Int k = 0; k < depth; k++, a += a_column, b += COLUMNS) {
                UNROLLED for (int r = 0; r < ROWS; r++)
                    UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += a[r * a_row] * load<V>(b + v * L);
            }
        }
        if (job.table.at) {
            Int phase = first_phase;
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
                    sums[r][v] += load<V>(block.plus + (row + r) * plus_row + column + v * L);
        }
        if (job.relu) {
            UNROLLED for (int r = 0; r < ROWS; r++)
                UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = rectified(sums[r][v]);
        }
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) store(out + r * out_row + v * L, sums[r][v]);
    }
}

// Lists the panels that cover the columns from `column` to `end`, and gives the end of that list. A last panel that is
// too wide is moved back, and so computes some columns twice.
template <int COLUMNS> static Panels* cover(Panels* list, float* packed, Int depth, Int start, Int column, Int end) {
    static constexpr decltype(&tiles<COLUMNS, 1>) OF_HEIGHT[TILE_ROWS] = {
        tiles<COLUMNS, 1>, tiles<COLUMNS, 2>, tiles<COLUMNS, 3>,
        tiles<COLUMNS, 4>, tiles<COLUMNS, 5>, tiles<COLUMNS, 6>};
    if (const Int count = (end - column) / COLUMNS) {
        *list++ = {OF_HEIGHT, packed, column, COLUMNS, count};
        packed += depth * COLUMNS * count, column += COLUMNS * count;
    }
    if (2 * (end - column) > COLUMNS && end - start >= COLUMNS)
        return *list = {OF_HEIGHT, packed, end - COLUMNS, COLUMNS, 1}, list + 1;
    if constexpr (COLUMNS > 1) return cover<COLUMNS / 2>(list, packed, depth, start, column, end);
    return list;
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
            V a = load<V>(in), b = load<V>(in + from_row);
            V c = load<V>(in + 2 * from_row), d = load<V>(in + 3 * from_row);
            V ab = {a[0], b[0], a[1], b[1]}, ab2 = {a[2], b[2], a[3], b[3]};
            V cd = {c[0], d[0], c[1], d[1]}, cd2 = {c[2], d[2], c[3], d[3]};
            float* out = to + i * to_row + j;
            store(out, V{ab[0], ab[1], cd[0], cd[1]});
            store(out + to_row, V{ab[2], ab[3], cd[2], cd[3]});
            store(out + 2 * to_row, V{ab2[0], ab2[1], cd2[0], cd2[1]});
            store(out + 3 * to_row, V{ab2[2], ab2[3], cd2[2], cd2[3]});
        }
}

static void pack(const Product& job, const float* b, const Panels& panels) {
    const Int depth = job.taps * job.depth, width = panels.width;
    b += panels.column * job.b.column;
    if (job.b.column != 1) {
        for (Int panel = 0; panel < panels.count; panel++)
            turn(panels.packed + panel * depth * width, width,
                 b + panel * width * job.b.column, job.b.column, depth, width);
    } else if (width == PANEL) {
        for (Int k = 0; k < depth; k++)
            for (Int panel = 0; panel < panels.count; panel++) {
                const float* from = b + k * job.b.row + panel * PANEL;
                UNROLLED for (int line = 0; line < PANEL; line += LINE) __builtin_prefetch(from + 2 * job.b.row + line);
                UNROLLED for (int v = 0; v < PANEL; v += LANES)
                    store(panels.packed + (panel * depth + k) * PANEL + v, load<Floats<LANES>::Vector>(from + v));
            }
    } else {
        for (Int k = 0; k < depth; k++) memcpy(panels.packed + k * width, b + k * job.b.row, 4 * width);
    }
}

static void find_terms(const Product& job, uint32_t matrix, Int row, Block& block) {
    const int person = matrix / uint32_t(job.out_frames), frame = matrix % uint32_t(job.out_frames);
    const int stride = job.stride;
    block.count = 0;
    for (int tap = 0; tap < job.taps; tap++) {
        const int shift = (tap - job.taps / 2) * job.gap;
        int source = job.transposed ? frame - shift : frame * stride + shift;
        if (job.transposed && stride > 1) source = source % stride ? -1 : source / stride;
        if (source < 0 || source >= job.a_frames) continue;
        const float* a = job.a.at + (person * job.a_frames + source) * job.a.batch + row * job.a.row;
        block.terms[block.count++] = {a, tap * job.depth};
    }
}

// Copies a block of an `a` that is laid out by columns, in which each entry of a row would be on a page of its own.
static void gather(const Product& job, Int rows, float* gathered, Block& block) {
    for (Int k = 0; k < job.depth; k++) {
        const float* from = block.terms[0].a + k * job.a.column;
        for (Int line = 0; line < rows; line += LINE) __builtin_prefetch(from + 4 * job.a.column + line);
        memcpy(gathered + k * BLOCK_ROWS, from, 4 * rows);
    }
    block.terms[0].a = gathered, block.a_column = BLOCK_ROWS;
}

// Multiplies some rows of one matrix with the packed panels. The rows are divided evenly, as a tile of one or two takes
// nearly as long as a full one.
static void multiply(const Product& job, Int matrix, Int top, const Panels* list, const Panels* end, float* gathered) {
    const int rows = least(BLOCK_ROWS, job.rows - top), count = (rows + TILE_ROWS - 1) / TILE_ROWS;
    Block block;
    find_terms(job, matrix, top, block);
    block.a_row = job.a.row, block.a_column = job.a.column;
    block.out = job.out.at + matrix * job.out.batch + top * job.out.row;
    block.plus = job.plus.at ? job.plus.at + matrix * job.plus.batch + top * job.plus.row : nullptr;
    if (gathered) gather(job, rows, gathered, block);
    const Int period = job.table.batch;
    Int phase = period > 1 ? (matrix * job.rows + top) % period : 0;
    for (int number = 0, row = 0; number < count; number++) {
        const int height = rows / count + (number < rows % count);
        for (const Panels* panels = list; panels < end; panels++)
            panels->tiles[height - 1](job, block, *panels, row, phase);
        row += height;
        if (period > 1) for (phase += height; phase >= period;) phase -= period;
    }
}

// Gives 1 if memory ran out.
extern "C" int product(const Product* given) {
    const Product job = *given;
    const Int depth = job.taps * job.depth, fitting = PACKED_FLOATS / depth / PANEL * PANEL;
    const Int width = least(fitting < 64 ? 64 : fitting, BLOCK_COLUMNS);
    const Int across = (job.columns + width - 1) / width, down = (job.rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
    const bool gathers = job.a.column > BLOCK_ROWS;
    int failed = 0;
#pragma omp parallel num_threads(job.threads) if (job.batch * job.rows * depth * job.columns > SMALL_JOB)
    {
        const Int floats = depth * (least(width, job.columns) + PANEL);
        float* packed = (float*)aligned_alloc(64, (floats + gathers * depth * BLOCK_ROWS + 15) / 16 * 64);
        if (!packed) __atomic_store_n(&failed, 1, __ATOMIC_RELAXED);
        Panels list[16], *end = list;
        const float* packed_matrix = nullptr;
        Int packed_column = -1;
#pragma omp for collapse(3) schedule(static) nowait
        for (Int column = 0; column < across * width; column += width)
            for (Int matrix = 0; matrix < job.batch; matrix++)
                for (Int top = 0; top < down * BLOCK_ROWS; top += BLOCK_ROWS) {
                    if (!packed) continue;
                    const float* b = job.b.at + matrix * job.b.batch;
                    if (column != packed_column)
                        end = cover<PANEL>(list, packed, depth, column, column, least(column + width, job.columns));
                    if (column != packed_column || b != packed_matrix)
                        for (const Panels* panels = list; panels < end; panels++) pack(job, b, *panels);
                    packed_matrix = b, packed_column = column;
                    multiply(job, matrix, top, list, end, gathers ? packed + floats : nullptr);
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
            auto at = [&](const Matrices& all, Int n) { return all.at + n * all.batch + row * all.row + column; };
            const V a = load<V>(at(job.in, before)), b = load<V>(at(job.in, middle)), c = load<V>(at(job.in, after));
            const auto second = (b > a) | (b != b);
            const V most = second ? b : a;
            const auto third = (c > most) | (c != c);
            if (job.in_gradient.at) {
                const V gradient = scale * load<V>(at(job.out, matrix)), earlier = third ? V{} : gradient;
                auto add = [](float* to, V part) { store(to, load<V>(to) + part); };
                add(at(job.in_gradient, before), second ? V{} : earlier);
                add(at(job.in_gradient, middle), second ? earlier : V{});
                add(at(job.in_gradient, after), third ? gradient : V{});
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
            const float* in = job.in.at + left * job.in.row + top;
            for (Int column = 0; column < columns; column++)
                for (Int line = 0; line < rows; line += LINE) __builtin_prefetch(in + column * job.in.row + line, 0, 2);
            turn(turned, 64, in, job.in.row, rows, columns);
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
