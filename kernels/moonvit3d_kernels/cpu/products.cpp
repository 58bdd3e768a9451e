// Matrix products in float32 and int8 for AVX2, and also in bfloat16 for AVX-512 with VNNI. The other builds leave
// them to the libraries.
//
// Output channels lie along the vector lanes, in panels of a few vectors, and the rows' values are broadcast from
// memory. Scales, bias and GELU are applied to each tile before it is stored.

#if defined(__AVX512VNNI__) || (defined(__AVX2__) && !defined(__AVX512F__))

#include <immintrin.h>

#include <algorithm>
#include <vector>

#include "vectors.h"

namespace {

constexpr int VECTORS = REGISTERS / 8, PANEL = VECTORS * LANES;
constexpr int STEPS = 4, SPAN = 4 * STEPS;  // as in reference.py

struct Int8Weight {  // as in reference.py, whose panels are 16 channels in every build
    int8_t* levels;
    int16_t* multipliers;
    float* scales;
    int32_t* starts;
};
struct PanelRow {
    Floats values[VECTORS];
};

// Copies a panel of a (channels, depth) matrix of words as (depth, PANEL). Channels past the end repeat the last one.
void transpose_panel(const void* weight, int64_t first, int64_t channels, int64_t depth, PanelRow* panel) {
    for (int v = 0; v < VECTORS; v++)
        transpose(static_cast<const float*>(weight) + std::min(first + v * LANES, channels - 1) * depth, depth,
                  std::max<int64_t>(1, channels - first - v * LANES), depth, &panel->values[v], VECTORS);
}

// Reads the weights where torch keeps them, and transposes a few panels at a time. A packed copy of a whole matrix
// would double the memory, and go stale when the weights are trained or edited. `depth` counts 32-bit words.
template <typename Products>
class FloatTiles {
  public:
    static constexpr int ROWS = 6, TASK_ROWS = 4096;
    static int64_t panels_per_task(int64_t depth) { return std::clamp<int64_t>(65536 / PANEL / depth, 1, 4); }  // for L2

    FloatTiles(const Rows& x, const void* weight, int64_t channels, int64_t depth)
        : x(static_cast<const uint32_t*>(x.values)), weight(weight), channels(channels), depth(depth) {}

    void prepare(int64_t first_panel, int64_t end_panel) {
        first = first_panel;
        static thread_local std::vector<PanelRow> buffer;  // new memory would cost page faults in every call
        buffer.resize(std::max<size_t>(buffer.size(), (end_panel - first) * depth));
        panels = buffer.data();
        for (int64_t panel = first; panel < end_panel; panel++)
            transpose_panel(weight, panel * PANEL, channels, depth, &panels[(panel - first) * depth]);
    }

    template <int COUNT>
    __attribute__((noinline)) void multiply(Floats (*__restrict tile)[VECTORS], int64_t row, int64_t panel) const {
        constexpr int64_t RUN = 384;  // summing in runs keeps the rounding error of a deep product small
        const PanelRow* w = &panels[(panel - first) * depth];
        const uint32_t* a = x + row * depth;
        std::memset(tile, 0, COUNT * sizeof tile[0]);
        for (int64_t start = 0; start < depth; start += RUN) {
            Floats sums[COUNT][VECTORS] = {};
#pragma GCC unroll 4
            for (int64_t k = start, end = std::min(start + RUN, depth); k < end; k++) {
                if (LANES == 16) __builtin_prefetch(a + COUNT * (depth + k));  // the next tile's rows
#pragma GCC unroll 6
                for (int r = 0; r < COUNT; r++)
#pragma GCC unroll 4
                    for (int v = 0; v < VECTORS; v++)
                        sums[r][v] = Products::multiply_add(sums[r][v], a[r * depth + k], (Words)w[k].values[v]);
            }
#pragma GCC unroll 6
            for (int r = 0; r < COUNT; r++)
#pragma GCC unroll 4
                for (int v = 0; v < VECTORS; v++) tile[r][v] += sums[r][v];
        }
    }

  private:
    const uint32_t* x;
    const void* weight;
    int64_t channels, depth, first = 0;
    PanelRow* panels = nullptr;
};

#ifdef __AVX512VNNI__
// `vpdpbusd` sums in 32 bits, so the weights have all 8 bits, and their multipliers are 1.
class Int8Tiles {
  public:
    static constexpr int ROWS = 6, TASK_ROWS = 4096;
    static int64_t panels_per_task(int64_t) { return 1; }

    Int8Tiles(const Rows& x, const Int8Weight& weight, int64_t channels, int64_t depth)
        : x(x), weight(weight), channels(channels), depth(depth) {}

    void prepare(int64_t, int64_t) {}

    template <int COUNT>
    __attribute__((noinline)) void multiply(Floats (*__restrict tile)[VECTORS], int64_t row, int64_t panel) const {
        const uint8_t* a = static_cast<const uint8_t*>(x.values) + row * depth;
        int64_t first[VECTORS];  // of each vector's channels. Those past the end repeat the last
        __m512i sums[COUNT][VECTORS];
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) {
            first[v] = std::min(panel * VECTORS + v, (channels - 1) / LANES) * LANES;
#pragma GCC unroll 6
            for (int r = 0; r < COUNT; r++) sums[r][v] = _mm512_loadu_si512(weight.starts + first[v]);
        }
        for (int64_t k = 0; k < depth; k += 4) {
            __builtin_prefetch(a + COUNT * (depth + k));  // the next tile's rows
#pragma GCC unroll 6
            for (int r = 0; r < COUNT; r++)
#pragma GCC unroll 4
                for (int v = 0; v < VECTORS; v++) {
                    const __m512i four = _mm512_set1_epi32(*reinterpret_cast<const int32_t*>(a + r * depth + k));
                    const __m512i w = _mm512_loadu_si512(weight.levels + first[v] * depth + k * LANES);
                    asm("vpdpbusd %2, %1, %0" : "+v"(sums[r][v]) : "v"(four), "v"(w));  // GCC would copy each sum
                }
        }
#pragma GCC unroll 6
        for (int r = 0; r < COUNT; r++)
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++)
                tile[r][v] = _mm512_cvtepi32_ps(sums[r][v]) * load(weight.scales + first[v]) * x.scales[row + r];
    }

  private:
    const Rows x;
    const Int8Weight weight;
    const int64_t channels, depth;
};

// Quantizes one vector of channels, from `channel` on.
void quantize_channels(const PanelRow* rows, int v, int64_t depth, const Int8Weight& out, int64_t channel) {
    Floats largest = broadcast(1e-30f), poison = {};
    for (int64_t k = 0; k < depth; k++) {
        largest = maximum(largest, maximum(rows[k].values[v], -rows[k].values[v]));
        poison += 0 * rows[k].values[v];  // NaN if a weight is not finite
    }
    const Floats scale = largest / 127 + poison, inverse = 1 / scale;
    Words start = {};
    for (int64_t k = 0; k < depth; k += 4) {
        Words four = {};
        for (int i = 0; i < 4; i++) {
            const Words level = (Words)_mm512_cvtps_epi32(rows[k + i].values[v] * inverse);
            four |= (level & 255) << 8 * i;
            start -= 128 * level;
        }
        std::memcpy(out.levels + channel * depth + k * LANES, &four, sizeof four);
    }
    std::fill_n(out.multipliers + channel * depth / SPAN * 2, LANES * depth / SPAN * 2, 1);
    std::memcpy(out.scales + channel, &scale, sizeof scale);
    std::memcpy(out.starts + channel, &start, sizeof start);
}

#else
INLINE __m256i load(const void* source) { return _mm256_loadu_si256(static_cast<const __m256i*>(source)); }
using ::load;

// `vpmaddubsw` multiplies bytes and adds neighbours into 16 bits. Widening those sums with `vpmaddwd` takes the same
// execution units, so STEPS of them are added up first. `quantize_channels` makes sure that they cannot overflow.
class Int8Tiles {
  public:
    static constexpr int ROWS = 3, TASK_ROWS = 96;  // a panel stays in the L1 cache, and a task's rows in L2
    static int64_t panels_per_task(int64_t) { return 1; }

    Int8Tiles(const Rows& x, const Int8Weight& weight, int64_t, int64_t depth) : x(x), weight(weight), depth(depth) {}

    void prepare(int64_t, int64_t) {}

    template <int COUNT>
    INLINE void multiply(Floats (*__restrict tile)[VECTORS], int64_t row, int64_t panel) const {
        const uint8_t* a = static_cast<const uint8_t*>(x.values) + row * depth;
        const int8_t* levels = weight.levels + panel * depth * PANEL;
        const int16_t* multipliers = weight.multipliers + panel * depth / SPAN * 2 * PANEL;
        __m256i wide[COUNT][VECTORS];
        for (int r = 0; r < COUNT; r++)
            for (int v = 0; v < VECTORS; v++) wide[r][v] = load(weight.starts + panel * PANEL + v * LANES);

        for (const uint8_t* end = a + depth; a < end; a += SPAN, levels += SPAN * PANEL, multipliers += 2 * PANEL) {
            __m256i narrow[COUNT][VECTORS];
#pragma GCC unroll 8
            for (int step = 0; step < STEPS; step++) {
                const __m256i w[] = {load(levels + 4 * step * PANEL), load(levels + 4 * (step * PANEL + LANES))};
#pragma GCC unroll 6
                for (int r = 0; r < COUNT; r++) {
                    const __m256i four = _mm256_set1_epi32(*reinterpret_cast<const int32_t*>(a + r * depth + 4 * step));
                    for (int v = 0; v < VECTORS; v++) {
                        const __m256i pairs = _mm256_maddubs_epi16(four, w[v]);
                        narrow[r][v] = step ? _mm256_add_epi16(narrow[r][v], pairs) : pairs;
                        asm volatile("" : "+x"(narrow[r][v]));  // or the compiler reorders, and runs out of registers
                    }
                }
            }
#pragma GCC unroll 6
            for (int r = 0; r < COUNT; r++)
                for (int v = 0; v < VECTORS; v++) {
                    const __m256i widened = _mm256_madd_epi16(narrow[r][v], load(multipliers + 2 * v * LANES));
                    wide[r][v] = _mm256_add_epi32(wide[r][v], widened);
                }
        }
#pragma GCC unroll 6
        for (int r = 0; r < COUNT; r++)
            for (int v = 0; v < VECTORS; v++) {
                const Floats scales = load(weight.scales + panel * PANEL + v * LANES) * x.scales[row + r];
                tile[r][v] = _mm256_cvtepi32_ps(wide[r][v]) * scales;
            }
    }

  private:
    const Rows x;
    const Int8Weight weight;
    const int64_t depth;
};

// The weights that share a 16-bit sum are at these places in their span, from 0 or from 2.
constexpr int SHARING = 2 * STEPS;
constexpr int place(int i) { return i / 2 * 4 + i % 2; }

// With activations up to 255, a sum fits in 16 bits if this is at most 128. It also keeps each level within 127.
INLINE Floats reach(const Floats* w) {
    Floats positive = {}, negative = {}, largest = {};
    for (int i = 0; i < SHARING; i++) {
        positive += maximum(w[i], Floats{});
        negative += maximum(-w[i], Floats{});
        largest = maximum(largest, w[i]);
    }
    return maximum(maximum(positive, negative), largest * (128.0f / 127));
}

// The weights that share a sum get a scale of their own, so that each such set uses all of its 16 bits. That scale
// is a whole multiple of the channel's, and `vpmaddwd` applies it for nothing.
void quantize_channels(const PanelRow* rows, int v, int64_t depth, const Int8Weight& out, int64_t channel) {
    auto sharing = [&](int64_t span, int half, Floats* w) {
        for (int i = 0; i < SHARING; i++) w[i] = rows[span * SPAN + 2 * half + place(i)].values[v];
    };
    const int64_t spans = depth / SPAN, panel = channel / PANEL;
    Floats w[SHARING], levels[SHARING], widest = broadcast(1e-30f), poison = {}, total = {};
    for (int64_t set = 0; set < 2 * spans; set++) {
        sharing(set / 2, set % 2, w);
        widest = maximum(widest, reach(w));
        for (Floats each : w) poison += 0 * each;  // NaN if a weight is not finite
    }
    // A set adds at most 2^15 times its multiplier to a 32-bit sum. Rounding may raise a multiplier by a sixteenth.
    const float top = std::clamp<int64_t>((1 << 14) / spans, 1, 64);
    const Floats scale = widest / (128 * top) + poison;

    Ints start = {};
    for (int64_t set = 0; set < 2 * spans; set++) {
        sharing(set / 2, set % 2, w);
        Floats multiplier = maximum(_mm256_ceil_ps(reach(w) / (128 * scale)), broadcast(1));
        for (bool fits = false; !fits;) {
            const Floats inverse = 1 / (multiplier * scale);
            for (int i = 0; i < SHARING; i++) levels[i] = _mm256_round_ps(w[i] * inverse, _MM_FROUND_TO_NEAREST_INT);
            const Ints overflows = reach(levels) > 128.5f;
            multiplier += overflows ? broadcast(1) : Floats{};
            fits = !_mm256_movemask_ps((__m256)overflows);
        }
        const int64_t span = panel * spans + set / 2;
        const Ints whole = convert_lanes<Ints>(multiplier);
        for (int lane = 0; lane < LANES; lane++)
            out.multipliers[(span * PANEL + v * LANES + lane) * 2 + set % 2] = whole[lane];
        for (int step = 0; step < STEPS; step++) {
            const Ints even = convert_lanes<Ints>(levels[2 * step]);
            const Ints odd = convert_lanes<Ints>(levels[2 * step + 1]);
            const __m256i pair = (__m256i)(((Words)even & 255) | ((Words)odd & 255) << 8);
            auto* target = reinterpret_cast<__m256i*>(out.levels + 4 * ((span * STEPS + step) * PANEL + v * LANES));
            _mm256_storeu_si256(target, set % 2 ? _mm256_loadu_si256(target) | _mm256_slli_epi32(pair, 16) : pair);
            start -= 128 * whole * (even + odd);
        }
    }
    std::memcpy(out.scales + channel, &scale, sizeof scale);
    std::memcpy(out.starts + channel, &start, sizeof start);
}
#endif

struct Output {
    void* values;  // (rows, channels), in float32 or bfloat16
    const float* bias;  // (channels,), or null
    int64_t dtype, gelu, rows, channels;
};

// One tile of up to COUNT rows. A bfloat16 result needs no more than a rough GELU.
template <typename Element, typename Tiles, int COUNT = Tiles::ROWS>
INLINE void run_tile(const Tiles& tiles, const Output& out, const PanelRow& bias, int64_t row, int64_t panel) {
    if constexpr (COUNT > 1)
        if (out.rows - row < COUNT) return run_tile<Element, Tiles, COUNT - 1>(tiles, out, bias, row, panel);

    // Each row of a tile lies on another page, so the hardware does not see the stores coming.
    const int64_t channel = panel * PANEL;
    Element* target = static_cast<Element*>(out.values) + row * out.channels + channel;
    for (int r = 0; r < COUNT; r++) prefetch(target + r * out.channels, PANEL);

    Floats tile[COUNT][VECTORS];
    tiles.template multiply<COUNT>(tile, row, panel);
    for (int r = 0; r < COUNT; r++)
        for (int v = 0; v < VECTORS; v++) tile[r][v] += bias.values[v];
    if (out.gelu)
        for (int r = 0; r < COUNT; r++)
            for (int v = 0; v < VECTORS; v++) tile[r][v] = gelu_lanes<sizeof(Element) == 4 ? 6 : 3>(tile[r][v]);
    for (int r = 0; r < COUNT; r++)
        for (int v = 0; v < VECTORS; v++)
            if (channel + PANEL <= out.channels) store(target + r * out.channels + v * LANES, tile[r][v], LANES);
            else store(target + r * out.channels + v * LANES, tile[r][v], out.channels - channel - v * LANES);
}

// A task is a few panels and up to TASK_ROWS rows, or fewer if that is needed to keep every thread busy.
template <typename Tiles>
void run(Tiles tiles, const Output out, int64_t depth, int64_t threads) {
    const int64_t panels = ceil_div(out.channels, PANEL), task_panels = Tiles::panels_per_task(depth);
    const int64_t row_splits = ceil_div(4 * threads, ceil_div(panels, task_panels));
    const int64_t share = std::min<int64_t>(Tiles::TASK_ROWS, ceil_div(out.rows, row_splits));
    const int64_t task_rows = round_up(share, Tiles::ROWS);
    std::vector<PanelRow> bias(panels);
    if (out.bias) std::memcpy(bias.data(), out.bias, 4 * out.channels);

#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads) firstprivate(tiles, out)
    for (int64_t first_row = 0; first_row < out.rows; first_row += task_rows)
        for (int64_t first_panel = 0; first_panel < panels; first_panel += task_panels) {
            const int64_t end_panel = std::min(first_panel + task_panels, panels);
            tiles.prepare(first_panel, end_panel);
            for (int64_t row = first_row; row < std::min(first_row + task_rows, out.rows); row += Tiles::ROWS)
                for (int64_t panel = first_panel; panel < end_panel; panel++)
                    if (out.dtype == BFLOAT16) run_tile<BFloat16>(tiles, out, bias[panel], row, panel);
                    else run_tile<float>(tiles, out, bias[panel], row, panel);
        }
}

}  // namespace

EXPORT void float_product(const Rows* x, const void* weight, const float* bias, int64_t gelu, const Rows* result,
                          int64_t rows, int64_t channels, int64_t depth, int64_t threads) {
    const Output out{result->values, bias, result->dtype, gelu, rows, channels};
#ifdef __AVX512BF16__
    if (x->dtype == BFLOAT16)
        return run(FloatTiles<BFloat16Products>(*x, weight, channels, depth / 2), out, depth / 2, threads);
#endif
    run(FloatTiles<Float32Products>(*x, weight, channels, depth), out, depth, threads);
}

EXPORT void int8_product(const Rows* x, int8_t* levels, int16_t* multipliers, float* scales, int32_t* starts,
                         const float* bias, int64_t gelu, const Rows* result, int64_t rows, int64_t channels,
                         int64_t depth, int64_t threads) {
    const Int8Tiles tiles(*x, {levels, multipliers, scales, starts}, channels, depth);
    run(tiles, {result->values, bias, result->dtype, gelu, rows, channels}, depth, threads);
}

EXPORT void quantize_weight(const float* weight, int8_t* levels, int16_t* multipliers, float* scales, int32_t* starts,
                            int64_t channels, int64_t depth, int64_t threads) {
    const Int8Weight output{levels, multipliers, scales, starts};
#pragma omp parallel num_threads(threads)
    {
        std::vector<PanelRow> rows(depth);
#pragma omp for schedule(dynamic)
        for (int64_t panel = 0; panel < ceil_div(channels, PANEL); panel++) {
            transpose_panel(weight, panel * PANEL, channels, depth, rows.data());
            for (int v = 0; v < VECTORS; v++)
                if (const int64_t channel = panel * PANEL + v * LANES; channel < round_up(channels, 16))
                    quantize_channels(rows.data(), v, depth, output, channel);
        }
    }
}

#endif
