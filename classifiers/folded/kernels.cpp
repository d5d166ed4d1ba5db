// The folded backbones' kernels for a CPU. kernels.py compiles this file and calls it.
//
// The backbones' matrices are long and narrow, so a BLAS spends much of its time outside its inner loop, and every
// bias, shortcut and ReLU is one more pass over memory. Here a tile of the result stays in registers until all of that
// is done. Each entry is summed in one fixed order, whatever the batch and the number of threads.
//
// All tensors are float32. A `rounded` product multiplies their values in bfloat16, and still sums in float32. Two
// neighbours in a sum then share one word of 32 bits, so the same loops serve both precisions.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <initializer_list>
#include <utility>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef int64_t Int;

// The floats in a register, and the most rows of a tile for each number of registers across it.
#if defined(__AVX512F__)
constexpr int LANES = 16, HEIGHTS[] = {10, 9, 7, 6};
#elif defined(__AVX2__)
constexpr int LANES = 8, HEIGHTS[] = {9, 6};
#elif defined(__aarch64__)
constexpr int LANES = 4, HEIGHTS[] = {9, 9, 7, 6};
#else
constexpr int LANES = 4, HEIGHTS[] = {9, 6};
#endif
constexpr int MOST_VECTORS = sizeof HEIGHTS / sizeof(int), LINE = 16;
constexpr int BLOCK_ROWS = 96, BLOCK_COLUMNS = 512, MOST_TAPS = 16, LONGEST_WINDOW = 64;
constexpr Int PACKED_WORDS = 32 * 1024;  // of the right operand at a time, so that they stay in the L2 cache
constexpr Int SMALL_JOB = 1 << 18;       // multiplications, below which more threads would not help

typedef float V __attribute__((vector_size(4 * LANES)));
typedef int32_t Words __attribute__((vector_size(4 * LANES)));

INLINE Int least(Int a, Int b) { return a < b ? a : b; }
INLINE Int parts(Int whole, Int part) { return (whole + part - 1) / part; }
INLINE V load(const float* from) { V value; memcpy(&value, from, sizeof value); return value; }
INLINE void store(float* to, V value) { memcpy(to, &value, sizeof value); }
INLINE V spread(const float* from) { int32_t word; memcpy(&word, from, 4); return (V)(Words{} + word); }
INLINE V rectified(V value) { return value < 0 ? V{} : value; }  // NaN stays NaN

// The first `count` lanes of a register. The others are loaded as zeros, and their memory is never touched.
struct First {
#if defined(__AVX512F__)
    __mmask16 mask;
    First(Int count = 0) : mask(count >= LANES ? 0xffff : count > 0 ? (1 << count) - 1 : 0) {}
    V load(const float* from) const { return _mm512_maskz_loadu_ps(mask, from); }
    void store(float* to, V value) const { _mm512_mask_storeu_ps(to, mask, value); }
#else
    Int count;
    First(Int count = 0) : count(count) {}
    V load(const float* from) const { return count >= LANES ? ::load(from) : load_few(from, count); }
    void store(float* to, V value) const { count >= LANES ? ::store(to, value) : store_few(to, value, count); }
#if defined(__AVX2__)
    static __m256i mask(int count) { return (__m256i)(Words{0, 1, 2, 3, 4, 5, 6, 7} < count); }
    static V load_few(const float* from, Int count) { return _mm256_maskload_ps(from, mask(count)); }
#else
    __attribute__((noinline)) static V load_few(const float* from, Int count) {
        V value = {};
        for (int lane = 0; lane < count; lane++) value[lane] = from[lane];
        return value;
    }
#endif
    __attribute__((noinline)) static void store_few(float* to, V value, Int count) {
        UNROLLED for (int lane = 0; lane < LANES - 1; lane++) if (lane < count) to[lane] = value[lane];
    }
#endif
};

// `along` rounds two registers of neighbours to one of pairs, and `across` pairs each lane of one with the other's.
#ifdef __AVX512BF16__
constexpr bool ROUNDS = true;
INLINE V along(V first, V second) { return (V)_mm512_cvtne2ps_pbh(second, first); }
INLINE V across(V first, V second) {
    const Words order = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
    return (V)_mm512_permutexvar_epi16((__m512i)order, (__m512i)along(first, second));
}
INLINE V add_pairs(V sum, V a, V b) {  // with the intrinsic, GCC moves the sums from register to register
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#else
constexpr bool ROUNDS = false;
V along(V, V), across(V, V), add_pairs(V, V, V);  // never called
#endif

template <bool ROUNDED> INLINE V add_products(V sum, V a, V b) {
    if constexpr (ROUNDED) return add_pairs(sum, a, b);
    return sum + a * b;
}

extern "C" int rounds() { return ROUNDS; }

template <int HALF, int... I> INLINE V zipped(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (I % 2 * LANES + I / 2 + HALF * LANES / 2)...);
#else
    return __builtin_shuffle(a, b, Words{(I % 2 * LANES + I / 2 + HALF * LANES / 2)...});
#endif
}

// Transposes a square of registers.
INLINE void turn(V (&square)[LANES]) {
    constexpr auto lanes = std::make_integer_sequence<int, LANES>();
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        V next[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = zipped<0>(square[i], square[i + LANES / 2], lanes);
            next[2 * i + 1] = zipped<1>(square[i], square[i + LANES / 2], lanes);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

// A batch of matrices, and the floats from one batch, row and column to the next.
struct Matrices { float* at; Int batch, row, column; };

// Some graphs over `nodes` rows. Graph g gives node n the entries from starts[n * graphs + g] up to the next start.
struct Graphs { const int32_t *starts, *sources; const float* weights; Int nodes; };

// out = a @ b + table + plus, and then perhaps a ReLU. The rows of `table` repeat with the period `table.batch`.
// Where `gate` is not positive, `out` is zero: so a gradient passes the ReLU that gave `gate`.
//
// With several taps it is a convolution in time. The batch then counts persons and frames, `b` is the taps' matrices
// one below the other, and each frame of `out` sums over some frames of `a`. `transposed` gives its input gradient.
// With `graphs` it is a graph convolution, whose taps are the graphs: each mixes the rows of every pose of `a`.
struct Product {
    Matrices out, a, b, table, plus, gate;
    Int batch, rows, depth, columns, relu, rounded, threads;
    Int taps, a_frames, out_frames, stride, gap, transposed;
    Graphs graphs;
};

// What a tile sums over: some rows of `a`, and the row of the packed panel at which their matrix of `b` starts.
struct Term { const float* a; Int first; };

// Some rows of one matrix of the result, and its columns that the packed panels of `b` cover.
struct Block {
    Term terms[MOST_TAPS];
    Int count, words, a_row, a_column;
    const float* packed;
    Int panel_words, columns;
    Matrices out, table, plus, gate;
    bool relu;
};

template <bool ROUNDED, int VECTORS, int ROWS> static void tiles(const Block& block, Int row, Int first_phase) {
    constexpr int PANEL = VECTORS * LANES;
    const Int a_row = block.a_row, a_column = block.a_column, words = block.words;
    const Matrices out = block.out, table = block.table, plus = block.plus, gate = block.gate;
    const float* packed = block.packed;
    for (Int column = 0; column < block.columns; column += PANEL, packed += block.panel_words) {
        auto at = [&](const Matrices& matrix, int r) { return matrix.at + (row + r) * matrix.row + column; };
        for (const Matrices* matrix : {&block.out, &block.plus, &block.gate})  // for the tile below this one
            for (int r = ROWS; matrix->at && r < 2 * ROWS; r++)
                UNROLLED for (int line = 0; line < PANEL; line += LINE) __builtin_prefetch(at(*matrix, r) + line);
        V sums[ROWS][VECTORS] = {};
        for (Int term = 0; term < block.count; term++) {
            const float *a = block.terms[term].a + row * a_row, *b = packed + block.terms[term].first * PANEL;
            for (const float* end = b + words * PANEL; b < end; a += a_column, b += PANEL)
                UNROLLED for (int r = 0; r < ROWS; r++)
                    UNROLLED for (int v = 0; v < VECTORS; v++)
                        sums[r][v] = add_products<ROUNDED>(sums[r][v], spread(a + r * a_row), load(b + v * LANES));
        }
        First used[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) used[v] = block.columns - column - v * LANES;
#define EACH(statement) UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < VECTORS; v++) statement
        if (Int phase = first_phase; table.at)
            UNROLLED for (int r = 0; r < ROWS; r++) {
                const float* added = table.at + phase * table.row;
                if (table.column)
                    UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += used[v].load(added + column + v * LANES);
                else
                    UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += *added;
                if (++phase == table.batch) phase = 0;
            }
        if (plus.at) EACH(sums[r][v] += used[v].load(at(plus, r) + v * LANES));
        if (block.relu) EACH(sums[r][v] = rectified(sums[r][v]));
        if (gate.at) EACH(sums[r][v] = used[v].load(at(gate, r) + v * LANES) <= 0 ? V{} : sums[r][v]);
        EACH(used[v].store(at(out, r) + v * LANES, sums[r][v]));
    }
}

typedef void (*Tiles)(const Block&, Int row, Int phase);

template <bool ROUNDED, int VECTORS = MOST_VECTORS, int ROWS = HEIGHTS[VECTORS - 1]>
static Tiles tiles_of(int vectors, int rows) {
    if constexpr (VECTORS > 1 && ROWS == HEIGHTS[VECTORS - 1])
        if (vectors < VECTORS) return tiles_of<ROUNDED, VECTORS - 1>(vectors, rows);
    if constexpr (ROWS > 1)
        if (rows < ROWS) return tiles_of<ROUNDED, VECTORS, ROWS - 1>(vectors, rows);
    return tiles<ROUNDED, VECTORS, ROWS>;
}

// How the columns are divided into panels of equal width, and the rows into tiles of nearly equal height: a tile of one
// or two rows takes nearly as long as a full one.
template <bool ROUNDED> struct Tiling {
    int vectors, panel, tallest;
    Tiles of_height[HEIGHTS[0] + 1];

    Tiling(Int columns) {
        const Int all = parts(columns, LANES);
        vectors = parts(all, parts(all, MOST_VECTORS)), panel = vectors * LANES, tallest = HEIGHTS[vectors - 1];
        for (int height = 1; height <= tallest; height++) of_height[height] = tiles_of<ROUNDED>(vectors, height);
    }

    template <class Visit> void over(int rows, Visit visit) const {
        const int count = (rows + tallest - 1) / tallest, usual = rows / count, taller = rows % count;
        for (int number = 0, row = 0; number < count; row += usual + (number++ < taller))
            visit(row, usual + (number < taller));
    }
};

// The words from `word` on of a row that runs along the sum.
template <bool ROUNDED> INLINE V words_along(const float* row, Int word, Int depth) {
    if constexpr (ROUNDED) {
        const Int k = 2 * word;
        return along(First(depth - k).load(row + k), First(depth - k - LANES).load(row + k + LANES));
    }
    return First(depth - word).load(row + word);
}

// Copies a matrix (depth, columns) into panels of a width, each of which has one row for each word of the sum.
template <bool ROUNDED>
static void pack(float* packed, Int panel, Int panel_words, const Matrices from, Int depth, Int columns) {
    const Int words = parts(depth, 1 + ROUNDED);
    for (Int left = 0; left < columns; left += panel, packed += panel_words)
        if (from.column == 1)
            for (Int word = 0; word < words; word++) {
                const Int k = word * (1 + ROUNDED);
                const float* row = from.at + k * from.row + left;
                for (Int column = 0; column < panel; column += LANES) {
                    const First used = columns - left - column;
                    V value = used.load(row + column);
                    __builtin_prefetch(row + column + panel);
                    if constexpr (ROUNDED) {
                        __builtin_prefetch(row + from.row + column + panel);
                        value = across(value, k + 1 < depth ? used.load(row + from.row + column) : V{});
                    }
                    store(packed + word * panel + column, value);
                }
            }
        else
            for (Int column = left; column < left + panel; column += LANES)
                for (Int word = 0; word < words; word += LANES) {
                    V square[LANES];
                    UNROLLED for (int i = 0; i < LANES; i++) {
                        const float* row = from.at + (column + i) * from.column;
                        __builtin_prefetch(row + LANES * from.column + word * (1 + ROUNDED));
                        square[i] = column + i < columns ? words_along<ROUNDED>(row, word, depth) : V{};
                    }
                    turn(square);
                    UNROLLED for (int i = 0; i < LANES; i++)
                        if (word + i < words) store(packed + (word + i) * panel + column - left, square[i]);
                }
}

INLINE Matrices from(const Matrices& all, Int matrix, Int row, Int column) {
    return {all.at ? all.at + matrix * all.batch + row * all.row + column * all.column : nullptr,
            all.batch, all.row, all.column};
}

// One thread's share of a product. It copies blocks of `a` that are to be rounded, or that are laid out by columns and
// so have each entry of a row on a page of its own. The copies of a window's frames serve the next frames too.
template <bool ROUNDED> struct Multiplier {
    const Product& job;
    const Tiling<ROUNDED> tiling;
    const Int words, padded, width, window;
    const bool by_columns, copies;
    float *packed, *copied;
    const float *packed_from = nullptr, *copied_from[LONGEST_WINDOW] = {};
    Int copied_rows = 0;

    Multiplier(const Product& job)
        : job(job), tiling(job.columns), words(parts(job.depth, 1 + ROUNDED)), padded(parts(words, LANES) * LANES),
          width(tiling.panel * (1 + least(PACKED_WORDS / (job.taps * words), BLOCK_COLUMNS - 1) / tiling.panel)),
          window((job.taps - 1) * job.gap + 1), by_columns(job.a.column != 1),
          copies(ROUNDED || job.graphs.nodes || job.a.column > BLOCK_ROWS) {
        const Int size = job.taps * words * least(width, parts(job.columns, tiling.panel) * tiling.panel);
        packed = (float*)aligned_alloc(64, parts(size + copies * window * padded * BLOCK_ROWS, LINE) * 64);
        copied = packed + size;
    }
    ~Multiplier() { free(packed); }

    void multiply(Int matrix, Int top, Int left) {
        const Int rows = least(BLOCK_ROWS, job.rows - top), period = job.table.batch;
        Block block;
        block.words = words, block.packed = packed, block.panel_words = job.taps * words * tiling.panel;
        block.columns = least(width, job.columns - left), block.relu = job.relu;
        block.out = from(job.out, matrix, top, left), block.table = from(job.table, 0, 0, left);
        block.plus = from(job.plus, matrix, top, left), block.gate = from(job.gate, matrix, top, left);
        block.a_row = copies && !by_columns ? padded : job.a.row;
        block.a_column = copies && by_columns ? BLOCK_ROWS : job.a.column;
        if (const float* b = from(job.b, matrix, 0, left).at; b != std::exchange(packed_from, b))
            for (Int tap = 0; tap < job.taps; tap++)
                pack<ROUNDED>(packed + tap * words * tiling.panel, tiling.panel, block.panel_words,
                              from(job.b, matrix, tap * job.depth, left), job.depth, block.columns);
        if (rows != std::exchange(copied_rows, rows)) memset(copied_from, 0, sizeof copied_from);
        Copy pending[MOST_TAPS];
        const int count = job.graphs.nodes ? 0 : find_terms(matrix, top, rows, block, pending);
        Int phase = period > 1 ? (matrix * job.rows + top) % period : 0;
        tiling.over(rows, [&](int row, int height) {
            for (int n = 0; n < count; n++) round_rows(pending[n], row, height);
            if (job.graphs.nodes) mix_rows(block, top, row, height);
            tiling.of_height[height](block, row, phase);
            if (period > 1) for (phase += height; phase >= period;) phase -= period;
        });
    }

    struct Copy { float* to; const float* from; };

    // Gives the number of copies that are left to `round_rows`, where reading memory overlaps with the tiles' work.
    int find_terms(uint32_t matrix, Int top, Int rows, Block& block, Copy* pending) {
        const int person = matrix / uint32_t(job.out_frames), frame = matrix % uint32_t(job.out_frames);
        const int stride = job.stride;
        int count = block.count = 0;
        for (int tap = 0; tap < job.taps; tap++) {
            const int shift = (tap - job.taps / 2) * job.gap;
            int source = job.transposed ? frame - shift : frame * stride + shift;
            if (job.transposed && stride > 1) source = source % stride ? -1 : source / stride;
            if (source < 0 || source >= job.a_frames) continue;
            const float* a = from(job.a, person * job.a_frames + source, top, 0).at;
            const int slot = copies ? source % int(window) : 0;
            float* copy = copied + slot * padded * BLOCK_ROWS;
            if (copies && a != std::exchange(copied_from[slot], a)) {
                if (by_columns) pack<ROUNDED>(copy, BLOCK_ROWS, 0, {(float*)a, 0, job.a.column, 1}, job.depth, rows);
                else pending[count++] = {copy, a};
            }
            block.terms[block.count++] = {copies ? copy : a, tap * words};
        }
        return count;
    }

    void mix_rows(Block& block, uint32_t top, int first, int height) const {
        const Graphs graphs = job.graphs;
        const Int a_row = job.a.row, depth = job.depth, taps = block.count = job.taps, padded = this->padded;
        Int node = (top + first) % uint32_t(graphs.nodes);
        for (Int tap = 0; tap < taps; tap++)  // every tile's rows are put in one place, which stays in the L1 cache
            block.terms[tap] = {copied + (tap * HEIGHTS[0] - first) * padded, tap * words};
        for (Int row = 0; row < height; row++, node = node + 1 < graphs.nodes ? node + 1 : 0)
            for (Int word = 0; word < padded; word += LANES) {
                const Int k = word * (1 + ROUNDED);
                const float* pose = job.a.at + (top + first + row - node) * a_row + k;
                const First low = depth - k, high = depth - k - LANES;
                for (int line = 0; line <= ROUNDED; line++)
                    __builtin_prefetch(pose + (node + graphs.nodes) * a_row + line * LINE);
                for (Int tap = 0, entry = graphs.starts[node * taps]; tap < taps; tap++) {
                    V sums[2] = {};
                    for (const Int end = graphs.starts[node * taps + tap + 1]; entry < end; entry++) {
                        const float* source = pose + graphs.sources[entry] * a_row;
                        sums[0] += graphs.weights[entry] * low.load(source);
                        if constexpr (ROUNDED) sums[1] += graphs.weights[entry] * high.load(source + LANES);
                    }
                    if constexpr (ROUNDED) sums[0] = along(sums[0], sums[1]);
                    store(copied + (tap * HEIGHTS[0] + row) * padded + word, sums[0]);
                }
            }
    }

    void round_rows(const Copy copy, int first, int height) const {
        const Int a_row = job.a.row, depth = job.depth, padded = this->padded;
        for (Int word = 0; word < padded; word += LANES)
            for (Int row = first; row < first + height; row++) {
                const float* a = copy.from + row * a_row;
                __builtin_prefetch(a + 2 * height * a_row + 2 * word);
                __builtin_prefetch(a + 2 * height * a_row + 2 * word + LINE);
                store(copy.to + row * padded + word, words_along<ROUNDED>(a, word, depth));
            }
    }
};

template <bool ROUNDED> static int multiply(const Product& job) {
    // Down the frames first if they are a convolution's, whose windows overlap.
    const Int down = parts(job.rows, BLOCK_ROWS), blocks = job.batch * down;
    const bool overlaps = job.taps > 1;
    int failed = 0;
#pragma omp parallel num_threads(job.threads) if (job.batch * job.rows * job.taps * job.depth * job.columns > SMALL_JOB)
    {
        Multiplier<ROUNDED> own(job);
        if (!own.packed) __atomic_store_n(&failed, 1, __ATOMIC_RELAXED);
        const Int across = parts(job.columns, own.width);
#pragma omp for collapse(2) schedule(static) nowait
        for (Int part = 0; part < across; part++)
            for (Int block = 0; block < blocks; block++) {
                const Int matrix = overlaps ? block % job.batch : block / down;
                const Int top = overlaps ? block / job.batch : block % down;
                if (own.packed) own.multiply(matrix, top * BLOCK_ROWS, part * own.width);
            }
    }
    return failed;
}

// Gives 1 if memory ran out.
extern "C" int product(const Product* job) {
    if (!(job->batch && job->rows && job->columns)) return 0;
    return job->rounded ? multiply<ROUNDS>(*job) : multiply<false>(*job);
}

// out = the maximum of `in` over three frames, times `scale`, plus `shift` and `plus`, and then perhaps a ReLU. With
// `in_gradient`, `out` is given as the gradient before that ReLU, and the first of the largest frames gets it,
// if it is positive: `in` has passed a ReLU of its own.
struct Pooling {
    Matrices out, in, plus, in_gradient;
    const float *scale, *shift;
    Int persons, in_frames, out_frames, stride, rows, columns, relu, threads;
};

static void pool_frame(const Pooling& job, Int person, Int frame) {
    const Int middle = person * job.in_frames + frame * job.stride, matrix = person * job.out_frames + frame;
    const Int before = middle - (frame > 0), after = middle + (frame * job.stride + 1 < job.in_frames);
    for (Int column = 0; column < job.columns; column += LANES) {
        const First used = job.columns - column;
        const V scale = used.load(job.scale + column), shift = used.load(job.shift + column);
        for (Int row = 0; row < job.rows; row++) {
            auto at = [&](const Matrices& all, Int n) { return all.at + n * all.batch + row * all.row + column; };
            const V a = used.load(at(job.in, before)), b = used.load(at(job.in, middle));
            const V c = used.load(at(job.in, after));
            const auto second = (b > a) | (b != b);
            const V most = second ? b : a;
            const auto third = (c > most) | (c != c);
            if (job.in_gradient.at) {
                const V gradient = (third ? c : most) <= 0 ? V{} : scale * used.load(at(job.out, matrix));
                const V earlier = third ? V{} : gradient;
                auto add = [&](float* to, V part) { used.store(to, used.load(to) + part); };
                add(at(job.in_gradient, before), second ? V{} : earlier);
                add(at(job.in_gradient, middle), second ? earlier : V{});
                add(at(job.in_gradient, after), third ? gradient : V{});
            } else {
                V value = (third ? c : most) * scale + shift;
                if (job.plus.at) value += used.load(at(job.plus, matrix));
                used.store(at(job.out, matrix), job.relu ? rectified(value) : value);
            }
        }
    }
}

extern "C" int pool(const Pooling* given) {
    const Pooling job = *given;
#pragma omp parallel for num_threads(job.threads) schedule(static)
    for (Int person = 0; person < job.persons; person++)
        for (Int frame = 0; frame < job.out_frames; frame++) pool_frame(job, person, frame);
    return 0;
}

// A batch of matrices whose entries are rows of channels, in several parts.
struct ChannelMatrices { float* at; Int part, batch, row, column; };

// A matrix product for each channel alone. With `summed` the parts' products are added up, then `shift` and `plus`,
// and a ReLU follows.
struct ChannelProduct {
    ChannelMatrices out, a, b, plus;
    const float* shift;
    Int parts, batch, rows, depth, columns, channels, summed, rounded, threads;
};

constexpr int SIDE = MOST_VECTORS > 2 ? 5 : 3;  // of a tile, in which each entry is a register of channels
constexpr int GROUPS = 64 / LANES;              // the registers of channels at a time, so that memory is read in runs

// The products of some neighbouring channels, for one matrix of the result.
template <bool ROUNDED> struct ChannelMultiplier {
    const ChannelProduct& job;
    const Int first, last, matrix, channel;  // of the parts, the last is left out
    const Int words = (last - first) * parts(job.depth, 1 + ROUNDED), panel = words * SIDE;
    const Int groups = least(GROUPS, parts(job.channels - channel, LANES));

    float* at(const ChannelMatrices& all, Int part, Int row, Int column) const {
        return all.at + part * all.part + matrix * all.batch + row * all.row + column * all.column + channel;
    }

    // Copies up to `SIDE` rows from `top` on, as a panel for each group.
    void pack(V* to, const ChannelMatrices from, Int top, Int rows) const {
        const Int depth = job.depth, channels = job.channels - channel, groups = this->groups, panel = this->panel;
        for (Int part = first; part < last; part++)
            for (Int k = 0; k < depth; k += 1 + ROUNDED)
                for (Int row = top; row < top + SIDE; row++, to++) {
                    const float* term = at(from, part, least(row, rows - 1), k);
                    for (Int group = 0; group < groups; group++, term += LANES) {
                        const First used = channels - group * LANES;
                        V value = used.load(term);
                        __builtin_prefetch(term + SIDE * from.row, 0, 2);
                        if constexpr (ROUNDED) {
                            value = across(value, k + 1 < depth ? used.load(term + from.column) : V{});
                            __builtin_prefetch(term + SIDE * from.row + from.column, 0, 2);
                        }
                        to[group * panel] = value;
                    }
                }
    }

    void tile(const V* a, const V* b, Int top, Int left, Int group) const {
        const Int rows = job.rows - top, columns = job.columns - left, offset = group * LANES;
        const ChannelMatrices out = job.out, plus = job.plus;
        float* const to = at(out, first, top, left) + offset;
        const float* const added = job.summed ? at(plus, 0, top, left) + offset : nullptr;
#define ENTRIES UNROLLED for (int i = 0; i < SIDE; i++) UNROLLED for (int j = 0; j < SIDE; j++)
        ENTRIES __builtin_prefetch(to + i * out.row + j * out.column);
        if (added) ENTRIES __builtin_prefetch(added + i * plus.row + j * plus.column);
        V sums[SIDE][SIDE] = {};
        for (const V* end = a + panel; a < end; a += SIDE, b += SIDE)
            ENTRIES sums[i][j] = add_products<ROUNDED>(sums[i][j], a[i], b[j]);
        const First used = job.channels - channel - offset;
        const V shift = added ? used.load(job.shift + channel + offset) : V{};
        ENTRIES if (i < rows && j < columns) {
            if (added) sums[i][j] = rectified(sums[i][j] + shift + used.load(added + i * plus.row + j * plus.column));
            used.store(to + i * out.row + j * out.column, sums[i][j]);
        }
    }

    void multiply(V* a) const {
        V* const b = a + groups * panel;
        for (Int left = 0; left < job.columns; left += SIDE)
            pack(b + left * groups * words, {job.b.at, job.b.part, job.b.batch, job.b.column, job.b.row}, left,
                 job.columns);
        for (Int top = 0; top < job.rows; top += SIDE) {
            pack(a, job.a, top, job.rows);
            for (Int left = 0; left < job.columns; left += SIDE)
                for (Int group = 0; group < groups; group++)
                    tile(a + group * panel, b + left * groups * words + group * panel, top, left, group);
        }
    }
};

extern "C" int channel_product(const ChannelProduct* given) {
    const ChannelProduct job = *given;
    const Int summed = job.summed ? job.parts : 1, size = GROUPS * summed * job.depth * (job.columns + 2 * SIDE);
    int failed = 0;
#pragma omp parallel num_threads(job.threads)
    {
        V* scratch = (V*)aligned_alloc(sizeof(V), size * sizeof(V));
        if (!scratch) __atomic_store_n(&failed, 1, __ATOMIC_RELAXED);
#pragma omp for collapse(3) schedule(static) nowait
        for (Int matrix = 0; matrix < job.batch; matrix++)
            for (Int part = 0; part < job.parts; part += summed)
                for (Int channel = 0; channel < job.channels; channel += GROUPS * LANES) {
                    if (!scratch) continue;
                    if (job.rounded) ChannelMultiplier<ROUNDS>{job, part, part + summed, matrix, channel}.multiply(scratch);
                    else ChannelMultiplier<false>{job, part, part + summed, matrix, channel}.multiply(scratch);
                }
        free(scratch);
    }
    return failed;
}
