// Everything between two matrix products, as one sweep over memory.
//
// A row is loaded into a float32 buffer that stays in the L1 cache, changed there, and stored in the dtype that the
// next product takes. Loading finishes an int8 product, and storing quantizes for the next one.

#include <algorithm>
#include <cmath>
#include <vector>

#include "vectors.h"

namespace {

constexpr int ROTATION = 64;  // as in reference.py

// Loops copy their bound, because a store through `x` could alias the member, and would stop vectorising.
class Row {
  public:
    explicit Row(int64_t width) : width(width), padded(round_up(width, ROTATION)), lanes(padded / LANES) {}

    float* data() { return reinterpret_cast<float*>(lanes.data()); }

    void load(const Rows& rows, int64_t row) {
        if (rows.dtype == BFLOAT16) load_from(static_cast<const BFloat16*>(rows.values) + row * width, rows, row);
        else load_from(static_cast<const float*>(rows.values) + row * width, rows, row);
    }

    void store(const Rows& rows, int64_t row) {
        if (rows.dtype == UINT8) quantize(static_cast<uint8_t*>(rows.values) + row * padded, rows.scales + row);
        else if (rows.dtype == BFLOAT16) store_to(static_cast<BFloat16*>(rows.values) + row * width);
        else store_to(static_cast<float*>(rows.values) + row * width);
    }

    void add(const float* other) {
        float* x = data();
        for (int64_t c = 0, end = width; c < end; c++) x[c] += other[c];
    }

    void norm(const float* weight, const float* bias, float eps, bool rms) {
        float* x = data();
        const float mean = rms ? 0 : sum([](Floats values) { return values; }) / width;
        for (int64_t c = 0, end = width; c < end; c++) x[c] -= mean;
        const float inverse_std = 1 / std::sqrt(sum([](Floats values) { return values * values; }) / width + eps);
        for (int64_t c = 0, end = width; c < end; c++) x[c] *= inverse_std * weight[c];
        if (bias) add(bias);
    }

    void gelu() {
        for (Lanes& each : lanes) each.values = gelu_lanes(each.values);
    }

    // Rotates each pair of channels of q and k, the first two thirds of the row.
    void rope(const float* __restrict rotary, int64_t head_size) {
        for (float* __restrict x = data(); x < data() + width / 3 * 2; x += head_size)
            for (int64_t c = 0; c < head_size; c += 2) {
                float even = x[c], odd = x[c + 1], cos = rotary[c], sin = rotary[c + 1];
                x[c] = even * cos - odd * sin;
                x[c + 1] = even * sin + odd * cos;
            }
    }

    template <typename Element>
    void store_to(Element* target) {
        const float* x = data();
        for (int64_t c = 0, end = width; c < end; c++) ::store(target + c, x[c]);
    }

  private:
    // Over the whole buffer, whose padding is zero.
    template <typename Term>
    float sum(Term term) const {
        Floats sums = {};
        for (const Lanes& each : lanes) sums += term(each.values);
        float total = 0;
        for (int lane = 0; lane < LANES; lane++) total += sums[lane];
        return total;
    }

    template <typename Element>
    void load_from(const Element* source, const Rows& rows, int64_t row) {
        float* x = data();
        const float scale = rows.scales ? rows.scales[row] : 1;
        for (int64_t c = 0, end = width; c < end; c++) x[c] = to_float(source[c]) * scale;
        std::fill(x + width, x + padded, 0);
        if (rows.bias) add(rows.bias);
    }

    // The fast Walsh-Hadamard transform of ROTATION values, not yet divided by sqrt(ROTATION).
    static INLINE void hadamard(Floats* x) {
        constexpr int VECTORS = ROTATION / LANES;
        Words lane;
        for (int i = 0; i < LANES; i++) lane[i] = i;
#pragma GCC unroll 4
        for (int step = 1; step < LANES; step *= 2)
            for (int v = 0; v < VECTORS; v++) {
                Floats partner;
                for (int i = 0; i < LANES; i++) partner[i] = x[v][i ^ step];
                x[v] = partner + x[v] * ((lane & step) ? broadcast(-1) : broadcast(1));
            }
#pragma GCC unroll 4
        for (int step = 1; step < VECTORS; step *= 2)
            for (int v = 0; v < VECTORS; v++)
                if (!(v & step)) {
                    Floats low = x[v], high = x[v + step];
                    x[v] = low + high;
                    x[v + step] = low - high;
                }
    }

    void quantize(uint8_t* __restrict levels, float* scale) {
        float* x = data();
        for (int64_t c = 0; c < padded; c += ROTATION) hadamard(reinterpret_cast<Floats*>(x + c));

        uint32_t peak_bits = bit_cast<uint32_t>(1e-30f);  // compared as integers, so that a NaN is kept
        for (int64_t c = 0, end = padded; c < end; c++) peak_bits = std::max(peak_bits, bit_cast<uint32_t>(x[c]) & 0x7fffffff);
        const float step = bit_cast<float>(peak_bits) / 127, inverse = 1 / step;
        for (int64_t c = 0, end = padded; c < end; c++) levels[c] = int32_t(x[c] * inverse + 128.5f);
        *scale = step / std::sqrt(float(ROTATION));
    }

    struct Lanes {
        Floats values;
    };
    const int64_t width, padded;
    std::vector<Lanes> lanes;
};

// Loads each row of `input`, and calls `step` with it and its index.
template <typename Step>
void sweep(const Rows& input, int64_t rows, int64_t width, int64_t threads, Step step) {
#pragma omp parallel num_threads(threads)
    {
        Row row(width);
#pragma omp for schedule(static)
        for (int64_t index = 0; index < rows; index++) {
            row.load(input, index);
            step(row, index);
        }
    }
}

}  // namespace

EXPORT void add(const Rows* update, const float* x, float* total, int64_t rows, int64_t width, int64_t threads) {
    sweep(*update, rows, width, threads, [&](Row& row, int64_t index) {
        row.add(x + index * width);
        row.store_to(total + index * width);
    });
}

// Without `x`, it is the norm of `update` alone.
EXPORT void add_norm(const Rows* update, const float* x, float* total, const float* weight, const float* bias,
                     double eps, int64_t rms, const Rows* normed, int64_t rows, int64_t width, int64_t threads) {
    sweep(*update, rows, width, threads, [&](Row& row, int64_t index) {
        if (x) {
            row.add(x + index * width);
            row.store_to(total + index * width);
        }
        row.norm(weight, bias, eps, rms);
        row.store(*normed, index);
    });
}

EXPORT void rope(const Rows* qkv, const float* rotary, int64_t head_size, const Rows* output, int64_t rows,
                 int64_t width, int64_t threads) {
    sweep(*qkv, rows, width, threads, [&](Row& row, int64_t index) {
        if (rotary) row.rope(rotary + index * head_size, head_size);
        row.store(*output, index);
    });
}

EXPORT void gelu(const Rows* input, const Rows* output, int64_t rows, int64_t width, int64_t threads) {
    sweep(*input, rows, width, threads, [&](Row& row, int64_t index) {
        row.gelu();
        row.store(*output, index);
    });
}

EXPORT void convert(const Rows* input, const Rows* output, int64_t rows, int64_t width, int64_t threads) {
    sweep(*input, rows, width, threads, [&](Row& row, int64_t index) { row.store(*output, index); });
}
