// Attention over packed sequences, by online softmax.
//
// The queries lie along the vector lanes, so scores and outputs are held transposed: (keys, queries) and
// (channels, queries). A query's maximum and sum then need no operation across lanes, and both products are the same
// register tile, with k or v broadcast from memory.

#include <algorithm>
#include <cmath>
#include <vector>

#include "vectors.h"

namespace {

constexpr int TILE_ROWS = 6;  // head size 72 is 12 tiles, with no padding
constexpr int TILE_VECTORS = REGISTERS == 32 ? 4 : 2;
constexpr int BLOCK_M = TILE_VECTORS * LANES;  // queries
constexpr int BLOCK_N = 96;  // keys; a block of scores stays in the L1 cache
constexpr int MAX_CHANNELS = round_up(128, TILE_ROWS);

// For int8 models. Keys and values lie within +-TOP. Queries, offset by QUERY_ZERO, and weights are the vector operand.
#if defined(__AVX512VNNI__) || defined(EMULATE_VNNI)
#define INTEGER_PRODUCTS
struct IntegerProducts {
    using Level = int8_t;
    static constexpr int PER_WORD = 4, TOP = 127, TOP_WEIGHT = 255, QUERY_ZERO = 128;

    static INLINE Ints multiply_add(Ints sum, uint32_t a, Words b) {
#ifdef EMULATE_VNNI  // lets any CPU test the arithmetic
        for (int shift = 0; shift < 32; shift += 8) sum += (Ints)(b >> shift & 255) * int32_t{int8_t(a >> shift)};
        return sum;
#else
        return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)b, _mm512_set1_epi32(a));
#endif
    }
};
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define INTEGER_PRODUCTS
struct IntegerProducts {
    using Level = int16_t;
    static constexpr int PER_WORD = 2, TOP = 4095, TOP_WEIGHT = 4095, QUERY_ZERO = 0;  // 128 products fit in 31 bits

    static INLINE Ints multiply_add(Ints sum, uint32_t a, Words b) {
        sum += (Ints)_mm256_madd_epi16((__m256i)b, _mm256_set1_epi32(a));
        asm("" : "+x"(sum));  // or the compiler does all of a step's products first, and runs out of registers
        return sum;
    }
};
#endif

// tile[row] += sum over step of a[row, step] * b[step]
template <typename Products, typename Sums, int VECTORS>
INLINE void multiply_tile(Sums (&tile)[TILE_ROWS][VECTORS], const uint32_t* a, int row_stride, int step_stride,
                          const Words (*b)[VECTORS], int steps) {
    for (int step = 0; step < steps; step++, a += step_stride)
#pragma GCC unroll 6
        for (int row = 0; row < TILE_ROWS; row++)
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++)
                tile[row][v] = Products::multiply_add(tile[row][v], a[row * row_stride], b[step][v]);
}

constexpr int KEYS_AHEAD = 8;  // each row of a head lies on another page, so the hardware does not see it coming

// (channels, queries) to the rows of the output.
template <typename Element, int VECTORS>
INLINE void store_transposed(Element* rows, int width, const Floats (*out)[VECTORS], int queries, int channels) {
    for (int channel = 0; channel < channels; channel += LANES) {
        Floats by_query[VECTORS * LANES];
        transpose(reinterpret_cast<const float*>(out[channel]), VECTORS * LANES, channels - channel, VECTORS * LANES, by_query, 1);
        for (int query = 0; query < queries; query++)
            store(rows + int64_t{query} * width + channel, by_query[query], channels - channel);
    }
}

// Rows of MAX_CHANNELS words to (words, queries). The lanes past the last query repeat it.
template <int VECTORS>
INLINE void transpose_queries(const uint32_t (*rows)[MAX_CHANNELS], int queries, int words, Words (*q)[VECTORS]) {
    for (int v = 0; v < VECTORS; v++)
        transpose(reinterpret_cast<const float*>(rows[v * LANES]), MAX_CHANNELS, queries - v * LANES, words,
                  reinterpret_cast<Floats*>(&q[0][v]), VECTORS);
}

struct Arguments {
    const void* qkv;  // (patches, 3, heads, head_size)
    void* output;  // (patches, heads, head_size)
    const int32_t* cu_seqlens;  // (sequences + 1,)
    int64_t dtype, sequences, heads, head_size, threads;
};

// One head of one sequence. Its keys and values are copied together, since in qkv each row is on another page.
template <typename Element, typename Products>
class Head {
  public:
    explicit Head(const Arguments& arguments)
        : args(arguments), size(args.head_size), width(args.heads * size), words(ceil_div(size, PER_WORD)),
          channels(round_up(size, TILE_ROWS)) {}

    void load(int sequence, int head) {
        qkv = static_cast<const Element*>(args.qkv) + head * size;
        output = static_cast<Element*>(args.output) + head * size;
        const int64_t first = args.cu_seqlens[sequence];
        const int count = args.cu_seqlens[sequence + 1] - first;

        keys = round_up(count, TILE_ROWS);
        k.assign(int64_t{keys} * words, 0);
        v.assign(int64_t{keys} / PER_WORD * channels, 0);
        bias.assign(keys, -INFINITY);
        for (int key = 0; key < count; key++) {
            prefetch(qkv + (3 * (first + key + KEYS_AHEAD) + 1) * width, size);
            prefetch(qkv + (3 * (first + key) + 2) * width, size);
            pack_row(qkv + (3 * (first + key) + 1) * width, &k[int64_t{key} * words]);
            bias[key] = 0;
        }
        for (int key = 0; key < count; key += PER_WORD) {
            const Element* even = qkv + (3 * (first + key) + 2) * width;
            const Element* odd = qkv + (3 * (first + std::min(key + 1, count - 1)) + 2) * width;
            uint32_t* packed = &v[int64_t{key} / PER_WORD * channels];
            for (int channel = 0; channel < size; channel++) packed[channel] = Products::pack(even[channel], odd[channel]);
        }
    }

    // The output of up to BLOCK_M queries, computed with as few vectors as hold them.
    template <int VECTORS = TILE_VECTORS>
    void attend(int64_t first, int count) const {
        if constexpr (VECTORS > 1)
            if (count <= (VECTORS - 1) * LANES) return attend<VECTORS - 1>(first, count);

        Words q[MAX_CHANNELS][VECTORS];
        uint32_t rows[BLOCK_M][MAX_CHANNELS];
        for (int query = 0; query < count; query++) {
            prefetch(qkv + 3 * (first + query + BLOCK_M) * width, size);
            prefetch(output + (first + query) * width, size);
            pack_row(qkv + 3 * (first + query) * width, rows[query]);
        }
        transpose_queries(rows, count, words, q);

        Floats out[MAX_CHANNELS][VECTORS], row_max[VECTORS], row_sum[VECTORS] = {};
        std::memset(out, 0, channels * sizeof out[0]);
        std::fill_n(row_max, VECTORS, broadcast(-3e38f));
        for (int key = 0; key < keys; key += BLOCK_N) {
            Floats scores[BLOCK_N][VECTORS], decay[VECTORS];
            int block_keys = std::min(BLOCK_N, keys - key);
            score(scores, q, key, block_keys);
            softmax(scores, block_keys, row_max, row_sum, decay);
            accumulate(out, decay, reinterpret_cast<Words(*)[VECTORS]>(scores), key, block_keys);
        }

        for (int channel = 0; channel < size; channel++)
            for (int v = 0; v < VECTORS; v++) out[channel][v] *= 1 / row_sum[v];
        store_transposed(output + first * width, width, out, count, size);
    }

  private:
    static constexpr int PER_WORD = Products::PER_WORD;

    INLINE void pack_row(const Element* __restrict row, uint32_t* __restrict packed) const {
        const int whole = size / PER_WORD;
        for (int word = 0; word < whole; word++)
            if constexpr (sizeof(Element) * PER_WORD == 4) std::memcpy(packed + word, row + word * PER_WORD, 4);
            else packed[word] = Products::pack(row[word], row[word]);
        if (whole < words) packed[whole] = Products::pack(row[size - 1], Element{});
    }

    // scores = k q^T + bias, not yet scaled
    template <int VECTORS>
    void score(Floats (*scores)[VECTORS], const Words (*q)[VECTORS], int first_key, int block_keys) const {
        for (int key = 0; key < block_keys; key += TILE_ROWS) {
            Floats tile[TILE_ROWS][VECTORS];
            for (int row = 0; row < TILE_ROWS; row++)
                for (int v = 0; v < VECTORS; v++) tile[row][v] = broadcast(bias[first_key + key + row]);
            multiply_tile<Products>(tile, &k[int64_t{first_key + key} * words], words, 1, q, words);
            for (int row = 0; row < TILE_ROWS; row++)
                for (int v = 0; v < VECTORS; v++) scores[key + row][v] = tile[row][v];
        }
    }

    // Overwrites the scores with packed weights. `decay` rescales what was summed under the previous maximum.
    template <int VECTORS>
    void softmax(Floats (*scores)[VECTORS], int block_keys, Floats* row_max, Floats* row_sum, Floats* decay) const {
        const float scale = LOG2_E / std::sqrt(float(size));
        Floats new_max[VECTORS], sum[VECTORS] = {};
        std::copy_n(row_max, VECTORS, new_max);
        for (int key = 0; key < block_keys; key++)
            for (int v = 0; v < VECTORS; v++) new_max[v] = maximum(new_max[v], scores[key][v]);

        for (int key = 0; key < block_keys; key += PER_WORD)
            for (int v = 0; v < VECTORS; v++) {
                Floats weights[PER_WORD];
                for (int i = 0; i < PER_WORD; i++) {
                    weights[i] = exp2_lanes<Products::EXP2_DEGREE>((scores[key + i][v] - new_max[v]) * scale);
                    sum[v] += weights[i];
                }
                scores[key / PER_WORD][v] = (Floats)Products::pack_lanes(weights);
            }

        for (int v = 0; v < VECTORS; v++) {
            decay[v] = exp2_lanes<6>((row_max[v] - new_max[v]) * scale);
            row_sum[v] = row_sum[v] * decay[v] + sum[v];
            row_max[v] = new_max[v];
        }
    }

    // out = out * decay + v^T weights
    template <int VECTORS>
    void accumulate(Floats (*out)[VECTORS], const Floats* decay, const Words (*weights)[VECTORS], int first_key,
                    int block_keys) const {
        const uint32_t* values = &v[int64_t{first_key} / PER_WORD * channels];
        for (int channel = 0; channel < channels; channel += TILE_ROWS) {
            Floats tile[TILE_ROWS][VECTORS];
            for (int row = 0; row < TILE_ROWS; row++)
                for (int v = 0; v < VECTORS; v++) tile[row][v] = out[channel + row][v] * decay[v];
            multiply_tile<Products>(tile, values + channel, 1, channels, weights, block_keys / PER_WORD);
            for (int row = 0; row < TILE_ROWS; row++)
                for (int v = 0; v < VECTORS; v++) out[channel + row][v] = tile[row][v];
        }
    }

    const Arguments& args;
    const int size, width, words, channels;  // head size; of all heads; in packed words; padded to whole tiles
    const Element* qkv = nullptr;
    Element* output = nullptr;
    int keys = 0;  // padded to whole tiles
    std::vector<uint32_t> k, v;  // (keys, words) and (keys / PER_WORD, channels)
    std::vector<float> bias;  // (keys,): 0, or minus infinity for the padding
};

#ifdef INTEGER_PRODUCTS
// As Head, with both products on integers. Queries and keys are scaled per row, values per channel, and weights by
// the largest in their block of keys, so that many small ones are not rounded away beside one large one.
template <typename Element>
class QuantizedHead {
  public:
    explicit QuantizedHead(const Arguments& arguments)
        : args(arguments), size(args.head_size), width(args.heads * size), words(ceil_div(size, PER_WORD)),
          channels(round_up(size, TILE_ROWS)) {}

    void load(int sequence, int head) {
        qkv = static_cast<const Element*>(args.qkv) + head * size;
        output = static_cast<Element*>(args.output) + head * size;
        const int64_t first = args.cu_seqlens[sequence];
        const int count = args.cu_seqlens[sequence + 1] - first, size = this->size;

        float k_mean[MAX_CHANNELS] = {}, v_inverse[MAX_CHANNELS];  // the softmax is blind to the keys' mean
        std::fill_n(v_scale, MAX_CHANNELS, 1e-30f);
        for (int key = 0; key < count; key++) {
            const Element* row = qkv + (3 * (first + key) + 1) * width;
            prefetch(row + 3 * KEYS_AHEAD * width, size);
            prefetch(row + (3 * KEYS_AHEAD + 1) * width, size);
            for (int c = 0; c < size; c++) {
                k_mean[c] += to_float(row[c]) * (1.0f / count);
                v_scale[c] = std::max(v_scale[c], std::abs(to_float(row[width + c])) * (1.0f / Products::TOP));
            }
        }
        for (int c = 0; c < size; c++) v_inverse[c] = 1 / v_scale[c];

        keys = round_up(count, 2 * TILE_ROWS);  // whole tiles, and whole words
        k.assign(int64_t{keys} * words, 0);
        v.assign(int64_t{keys} / PER_WORD * channels, 0);
        terms.assign(keys, {0, 0, -INFINITY});
        for (int key = 0; key < count; key++) {
            const Element* row = qkv + (3 * (first + key) + 1) * width;
            Level levels[MAX_CHANNELS] = {};
            terms[key].scale = quantize(row, k_mean, 0, levels);
            terms[key].bias = 0;
            for (int c = 0; c < size; c++) terms[key].start -= Products::QUERY_ZERO * levels[c];
            std::memcpy(&k[int64_t{key} * words], levels, 4 * words);

            uint32_t* packed = &v[int64_t{key} / PER_WORD * channels];
            for (int c = 0; c < size; c++)
                packed[c] |= (nearest(to_float(row[width + c]) * v_inverse[c]) & MASK) << key % PER_WORD * BITS;
        }
    }

    template <int VECTORS = TILE_VECTORS>
    void attend(int64_t first, int count) const {
        if constexpr (VECTORS > 1)
            if (count <= (VECTORS - 1) * LANES) return attend<VECTORS - 1>(first, count);

        static constexpr float NO_MEAN[MAX_CHANNELS] = {};
        Words q[MAX_CHANNELS][VECTORS];
        Floats q_scale[VECTORS] = {};
        uint32_t rows[BLOCK_M][MAX_CHANNELS];
        for (int query = 0; query < count; query++) {
            prefetch(qkv + 3 * (first + query + BLOCK_M) * width, size);
            prefetch(output + (first + query) * width, size);
            Level levels[MAX_CHANNELS] = {};
            float scale = quantize(qkv + 3 * (first + query) * width, NO_MEAN, Products::QUERY_ZERO, levels);
            q_scale[query / LANES][query % LANES] = scale * LOG2_E / std::sqrt(float(size));
            std::memcpy(rows[query], levels, sizeof levels);
        }
        transpose_queries(rows, count, words, q);

        Floats out[MAX_CHANNELS][VECTORS], row_max[VECTORS], row_sum[VECTORS] = {};
        std::memset(out, 0, channels * sizeof out[0]);
        std::fill_n(row_max, VECTORS, broadcast(-3e38f));
        for (int key = 0; key < keys; key += BLOCK_N) {
            Floats scores[BLOCK_N][VECTORS], block_max[VECTORS], decay[VECTORS], gain[VECTORS];
            Words weights[BLOCK_N / PER_WORD][VECTORS];
            int block_keys = std::min(BLOCK_N, keys - key);
            score(scores, block_max, q, q_scale, key, block_keys);
            for (int v = 0; v < VECTORS; v++) {
                Floats new_max = maximum(row_max[v], block_max[v]);
                decay[v] = exp2_lanes<6>(row_max[v] - new_max);
                gain[v] = exp2_lanes<6>(block_max[v] - new_max);
                row_sum[v] = row_sum[v] * decay[v] + weigh(weights, scores, v, block_max[v], block_keys) * gain[v];
                row_max[v] = new_max;
            }
            accumulate(out, decay, gain, weights, key, block_keys);
        }

        for (int channel = 0; channel < size; channel++)
            for (int v = 0; v < VECTORS; v++) out[channel][v] *= v_scale[channel] * (1 / row_sum[v]);
        store_transposed(output + first * width, width, out, count, size);
    }

  private:
    using Products = IntegerProducts;
    using Level = Products::Level;
    static constexpr int PER_WORD = Products::PER_WORD, BITS = 32 / PER_WORD;
    static constexpr uint32_t MASK = (1u << BITS) - 1;

    static INLINE uint32_t nearest(float x) { return bit_cast<uint32_t>(x + 0x1.8p23f); }  // in the lowest bits
    static INLINE Floats to_floats(Ints x) { return convert_lanes<Floats>(x); }

    // Gives the scale.
    INLINE float quantize(const Element* row, const float* mean, int zero, Level* __restrict levels) const {
        const int size = this->size;
        uint32_t peak = bit_cast<uint32_t>(1e-30f);  // compared as integers, which vectorises
        for (int c = 0; c < size; c++) peak = std::max(peak, bit_cast<uint32_t>(to_float(row[c]) - mean[c]) & 0x7fffffff);
        const float scale = bit_cast<float>(peak) / Products::TOP, inverse = 1 / scale;
        for (int c = 0; c < size; c++) levels[c] = Level(nearest((to_float(row[c]) - mean[c]) * inverse) + zero);
        return scale;
    }

    // The scores, as powers of two, and each query's largest.
    template <int VECTORS>
    void score(Floats (*scores)[VECTORS], Floats* block_max, const Words (*q)[VECTORS], const Floats* q_scale,
               int first_key, int block_keys) const {
        std::fill_n(block_max, VECTORS, broadcast(-3e38f));
        for (int key = 0; key < block_keys; key += TILE_ROWS) {
            const KeyTerms* term = &terms[first_key + key];
            Ints tile[TILE_ROWS][VECTORS];
            for (int row = 0; row < TILE_ROWS; row++)
                for (int v = 0; v < VECTORS; v++) tile[row][v] = Ints{} + (Products::QUERY_ZERO ? term[row].start : 0);
            multiply_tile<Products>(tile, &k[int64_t{first_key + key} * words], words, 1, q, words);
#pragma GCC unroll 6
            for (int row = 0; row < TILE_ROWS; row++)
                for (int v = 0; v < VECTORS; v++) {
                    scores[key + row][v] = to_floats(tile[row][v]) * term[row].scale * q_scale[v] + term[row].bias;
                    block_max[v] = maximum(block_max[v], scores[key + row][v]);
                }
        }
    }

    // Packs the weights of one vector of queries, and gives their sum.
    template <int VECTORS>
    static INLINE Floats weigh(Words (*weights)[VECTORS], const Floats (*scores)[VECTORS], int v, Floats top, int keys) {
        Words sum = {};
        for (int key = 0; key < keys; key += PER_WORD) {
            Words packed = {};
            for (int i = 0; i < PER_WORD; i++) {
                Floats weight = exp2_lanes<3>(scores[key + i][v] - top) * float(Products::TOP_WEIGHT);
                Words level = (Words)(weight + 0x1.8p23f) & MASK;
                sum += level;
                packed |= level << i * BITS;
            }
            weights[key / PER_WORD][v] = packed;
        }
        return to_floats((Ints)sum);
    }

    // out = out * decay + v^T weights * gain
    template <int VECTORS>
    void accumulate(Floats (*out)[VECTORS], const Floats* decay, const Floats* gain, const Words (*weights)[VECTORS],
                    int first_key, int block_keys) const {
        const uint32_t* values = &v[int64_t{first_key} / PER_WORD * channels];
        for (int channel = 0; channel < channels; channel += TILE_ROWS) {
            Ints tile[TILE_ROWS][VECTORS] = {};
            multiply_tile<Products>(tile, values + channel, 1, channels, weights, block_keys / PER_WORD);
#pragma GCC unroll 6
            for (int row = 0; row < TILE_ROWS; row++)
                for (int v = 0; v < VECTORS; v++)
                    out[channel + row][v] = out[channel + row][v] * decay[v] + to_floats(tile[row][v]) * gain[v];
        }
    }

    struct KeyTerms {
        int32_t start;  // cancels the queries' offset
        float scale, bias;
    };
    const Arguments& args;
    const int size, width, words, channels;
    const Element* qkv = nullptr;
    Element* output = nullptr;
    int keys = 0;
    std::vector<uint32_t> k, v;  // as in Head
    std::vector<KeyTerms> terms;
    float v_scale[MAX_CHANNELS];
};
#endif

struct Task {
    int sequence, head, first_query, end_query;
};

// A task is one head of one sequence, split by queries only as far as it takes to keep every thread busy.
std::vector<Task> make_tasks(const Arguments& args) {
    int64_t all_queries = args.cu_seqlens[args.sequences] * args.heads;
    int per_task = round_up(std::max<int64_t>(256, all_queries / (8 * args.threads)), BLOCK_M);
    std::vector<Task> tasks;
    for (int sequence = 0; sequence < args.sequences; sequence++)
        for (int head = 0; head < args.heads; head++)
            for (int first = args.cu_seqlens[sequence], end = args.cu_seqlens[sequence + 1]; first < end; first += per_task)
                tasks.push_back({sequence, head, first, std::min(first + per_task, end)});
    return tasks;
}

template <typename AnyHead>
void run(const Arguments& args) {
    const std::vector<Task> tasks = make_tasks(args);
#pragma omp parallel num_threads(args.threads)
    {
        AnyHead head(args);
#pragma omp for schedule(dynamic)
        for (size_t number = 0; number < tasks.size(); number++) {
            const Task& task = tasks[number];
            head.load(task.sequence, task.head);
            for (int first = task.first_query; first < task.end_query; first += BLOCK_M)
                head.attend(first, std::min(BLOCK_M, task.end_query - first));
        }
    }
}

}  // namespace

EXPORT void attention(const void* qkv, void* output, const int32_t* cu_seqlens, int64_t dtype, int64_t sequences,
                      int64_t heads, int64_t head_size, int64_t quantized, int64_t threads) {
    Arguments args{qkv, output, cu_seqlens, dtype, sequences, heads, head_size, threads};
#ifdef INTEGER_PRODUCTS
    if (quantized) return dtype == BFLOAT16 ? run<QuantizedHead<BFloat16>>(args) : run<QuantizedHead<float>>(args);
#endif
    dtype == BFLOAT16 ? run<Head<BFloat16, BFloat16Products>>(args) : run<Head<float, Float32Products>>(args);
}
