// Attention over packed sequences, by online softmax.
//
// The queries lie along the vector lanes, so scores and outputs are held transposed: (keys, queries) and
// (channels, queries). A query's maximum and sum then need no operation across lanes, and both products are the same
// register tile, with k or v broadcast from memory.

#include <algorithm>
#include <cmath>
#include <vector>

#include "vectors.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace {

constexpr int TILE_ROWS = 6;  // head size 72 is 12 tiles, with no padding
constexpr int TILE_VECTORS = REGISTERS == 32 ? 4 : 2;
constexpr int BLOCK_M = TILE_VECTORS * LANES;  // queries
constexpr int BLOCK_N = 96;  // keys; a block of scores stays in the L1 cache
constexpr int MAX_CHANNELS = round_up(128, TILE_ROWS);

// Operands are packed into 32-bit words. A word holds PER_WORD values that are neighbours along the summed axis.
struct Float32Products {
    static constexpr int PER_WORD = 1, EXP2_DEGREE = 6;

    template <typename Element>
    static INLINE uint32_t pack(Element value, Element) { return bit_cast<uint32_t>(to_float(value)); }
    static INLINE Words pack_lanes(const Floats* values) { return (Words)values[0]; }
    static INLINE Floats multiply_add(Floats sum, uint32_t a, Words b) { return sum + bit_cast<float>(a) * (Floats)b; }
};

#ifdef __AVX512BF16__
struct BFloat16Products {
    static constexpr int PER_WORD = 2, EXP2_DEGREE = 3;

    static INLINE uint32_t pack(BFloat16 first, BFloat16 second) { return first | uint32_t{second} << 16; }
    static INLINE Words pack_lanes(const Floats* values) {
        return ((Words)values[0] + 0x8000) >> 16 | (((Words)values[1] + 0x8000) & 0xffff0000);
    }
    static INLINE Floats multiply_add(Floats sum, uint32_t a, Words b) {
        return _mm512_dpbf16_ps(sum, (__m512bh)b, (__m512bh)_mm512_set1_epi32(a));
    }
};
#else
using BFloat16Products = Float32Products;
#endif

// tile[row] += sum over step of a[row, step] * b[step]
template <typename Products, int VECTORS>
INLINE void multiply_tile(Floats (&tile)[TILE_ROWS][VECTORS], const uint32_t* a, int row_stride, int step_stride,
                          const Words (*b)[VECTORS], int steps) {
    for (int step = 0; step < steps; step++, a += step_stride)
#pragma GCC unroll 6
        for (int row = 0; row < TILE_ROWS; row++)
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++)
                tile[row][v] = Products::multiply_add(tile[row][v], a[row * row_stride], b[step][v]);
}

struct Arguments {
    const void* qkv;  // (patches, 3, heads, head_size)
    void* output;  // (patches, heads, head_size)
    const int32_t* cu_seqlens;  // (sequences + 1,)
    const float* key_weights;  // (patches,), or null
    const int32_t* key_rows;  // the rows of qkv that are each sequence's keys; null for its own rows
    const int32_t* cu_keys;  // (sequences + 1,), into key_rows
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
        int first = args.cu_keys[sequence], count = args.cu_keys[sequence + 1] - first;
        auto row_of = [&](int key) -> int64_t { return args.key_rows ? args.key_rows[first + key] : first + key; };

        keys = round_up(count, TILE_ROWS);
        k.assign(int64_t{keys} * words, 0);
        v.assign(int64_t{keys} / PER_WORD * channels, 0);
        bias.assign(keys, -INFINITY);  // gives the padding no weight
        for (int key = 0; key < count; key++) {
            pack_row(qkv + (3 * row_of(key) + 1) * width, &k[int64_t{key} * words], 1);
            bias[key] = args.key_weights ? std::log(args.key_weights[row_of(key)]) * std::sqrt(float(size)) : 0;
        }
        for (int key = 0; key < count; key += PER_WORD) {
            const Element* even = qkv + (3 * row_of(key) + 2) * width;
            const Element* odd = qkv + (3 * row_of(std::min(key + 1, count - 1)) + 2) * width;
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
        std::memset(q, 0, words * sizeof q[0]);
        for (int query = 0; query < count; query++)
            pack_row(qkv + 3 * (first + query) * width, reinterpret_cast<uint32_t*>(q) + query, VECTORS * LANES);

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
        for (int query = 0; query < count; query++) {
            const float* column = reinterpret_cast<const float*>(out) + query;
            Element* row = output + (first + query) * width;
            for (int channel = 0; channel < size; channel++) store(row + channel, column[channel * VECTORS * LANES]);
        }
    }

  private:
    static constexpr int PER_WORD = Products::PER_WORD;

    INLINE void pack_row(const Element* row, uint32_t* packed, int stride) const {
        int whole = size / PER_WORD;
        for (int word = 0; word < whole; word++)
            packed[word * stride] = Products::pack(row[word * PER_WORD], row[word * PER_WORD + PER_WORD - 1]);
        if (whole < words) packed[whole * stride] = Products::pack(row[size - 1], Element{});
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
    std::vector<float> bias;  // (keys,): the log of each key's weight, in units of unscaled scores
};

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

template <typename Element, typename Products>
void run(const Arguments& args) {
    const std::vector<Task> tasks = make_tasks(args);
#pragma omp parallel num_threads(args.threads)
    {
        Head<Element, Products> head(args);
#pragma omp for schedule(dynamic)
        for (const Task& task : tasks) {
            head.load(task.sequence, task.head);
            for (int first = task.first_query; first < task.end_query; first += BLOCK_M)
                head.attend(first, std::min(BLOCK_M, task.end_query - first));
        }
    }
}

}  // namespace

EXPORT void attention(const void* qkv, void* output, const int32_t* cu_seqlens, const float* key_weights,
                      const int32_t* key_rows, const int32_t* cu_keys, int64_t dtype, int64_t sequences, int64_t heads,
                      int64_t head_size, int64_t threads) {
    Arguments args{qkv, output, cu_seqlens, key_weights, key_rows, cu_keys, dtype, sequences, heads, head_size, threads};
    dtype == BFLOAT16 ? run<BFloat16, BFloat16Products>(args) : run<float, Float32Products>(args);
}
