// What the kernels share: the compiler's vector types, bfloat16, transposing, multiplying, exp2 and GELU.
// The vector width follows the compiler's flags, so one source serves AVX-512, AVX2 and Arm.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), may_alias));
typedef uint16_t BFloat16;

enum DType : int64_t { FLOAT32, BFLOAT16, UINT8 };  // as in ops.py

struct Rows {  // as in ops.py. Value (r, c) stands for values[r, c] * scales[r] + bias[c]
    void* values;
    float* scales;  // or null
    const float* bias;  // or null
    int64_t dtype;
};

constexpr float LOG2_E = 1.4426950408889634f;

#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE inline __attribute__((always_inline))

template <typename To, typename From>
INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

template <typename To, typename From>
INLINE To convert_lanes(From from) {
#if defined(__clang__) || __GNUC__ >= 9
    return __builtin_convertvector(from, To);
#else
    To to;
    for (int lane = 0; lane < LANES; lane++) to[lane] = from[lane];
    return to;
#endif
}

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

INLINE Floats broadcast(float value) { return value - Floats{}; }  // unlike adding 0, this compiles to nothing
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

INLINE float to_float(float value) { return value; }
INLINE float to_float(BFloat16 value) { return bit_cast<float>(uint32_t{value} << 16); }

INLINE void store(float* target, float value) { *target = value; }
INLINE void store(BFloat16* target, float value) {  // rounds to nearest even, as torch does
    uint32_t bits = bit_cast<uint32_t>(value);
    *target = (value != value ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE Floats load(const float* source) {
    Floats values;
    std::memcpy(&values, source, sizeof values);
    return values;
}

// Any address is safe to ask for.
template <typename Element>
INLINE void prefetch(const Element* row, int size) {
    for (int c = 0; c < size; c += 64 / sizeof(Element)) __builtin_prefetch(row + c);
}

// The first `count` lanes, or all of them if there are fewer.
template <typename Element>
INLINE void store(Element* target, Floats values, int64_t count) {
    if (count < LANES)
        for (int lane = 0; lane < count; lane++) store(target + lane, values[lane]);
    else if constexpr (sizeof(Element) == 4) std::memcpy(target, &values, sizeof values);
    else {
#ifdef __AVX512BF16__
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(target), (__m256i)_mm512_cvtneps_pbh(values));
#else
        for (int lane = 0; lane < LANES; lane++) store(target + lane, values[lane]);
#endif
    }
}

// Makes a vector of each of the first `columns` columns of a matrix, and writes them `step` vectors apart. If there
// are fewer than LANES rows, the last is repeated. The words are moved as they are, so they need not be floats.
inline void transpose(const float* matrix, int64_t stride, int64_t count, int columns, Floats* vectors, int step) {
    const float* rows[LANES];
    for (int i = 0; i < LANES; i++) rows[i] = matrix + std::min<int64_t>(i, count - 1) * stride;
    int whole = 0;
#ifdef __AVX2__
    whole = columns / 4 * 4;
    for (int k = 0; k < whole; k += 4) {
        Floats x[4];  // each 128 bits of these are a 4 x 4 block
        for (int i = 0; i < 4; i++) {
            auto two = [&](int row) { return _mm256_set_m128(_mm_loadu_ps(rows[row + 4] + k), _mm_loadu_ps(rows[row] + k)); };
#ifdef __AVX512F__
#define INTRINSIC(name) _mm512_##name
            x[i] = _mm512_insertf32x8(_mm512_castps256_ps512(two(i)), two(i + 8), 1);
#else
#define INTRINSIC(name) _mm256_##name
            x[i] = two(i);
#endif
        }
        const Floats low01 = INTRINSIC(unpacklo_ps)(x[0], x[1]), high01 = INTRINSIC(unpackhi_ps)(x[0], x[1]);
        const Floats low23 = INTRINSIC(unpacklo_ps)(x[2], x[3]), high23 = INTRINSIC(unpackhi_ps)(x[2], x[3]);
        vectors[k * step] = INTRINSIC(shuffle_ps)(low01, low23, 0x44);
        vectors[(k + 1) * step] = INTRINSIC(shuffle_ps)(low01, low23, 0xee);
        vectors[(k + 2) * step] = INTRINSIC(shuffle_ps)(high01, high23, 0x44);
        vectors[(k + 3) * step] = INTRINSIC(shuffle_ps)(high01, high23, 0xee);
    }
#endif
    for (int k = whole; k < columns; k++)
        for (int i = 0; i < LANES; i++) vectors[k * step][i] = rows[i][k];
}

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

// 2^x for x up to 127. It is exactly 0 below -100, which keeps subnormals out of later products.
// The relative error is 2e-7 at degree 6, and at degree 3 it is 8e-4, less than bfloat16's rounding.
template <int DEGREE>
INLINE Floats exp2_lanes(Floats x) {
    constexpr float TAYLOR[] = {1, 0.69314718f, 0.24022651f, 0.05550411f, 0.00961813f, 0.00133336f, 0.00015404f};
    constexpr float ROUNDER = 0x1.8p23f + 127;  // adding it leaves round(x) + 127 in the lowest bits

    Floats shifted = x + ROUNDER;
    Floats fraction = x - (shifted - ROUNDER);
    Floats polynomial = broadcast(TAYLOR[DEGREE]);
    for (int power = DEGREE - 1; power >= 0; power--) polynomial = polynomial * fraction + TAYLOR[power];

    Floats result = polynomial * (Floats)((Words)shifted << 23);
    return x < -100.0f ? Floats{} : result;
}

// The tanh approximation, as x * sigmoid(2u), which equals x * (1 + tanh(u)) / 2.
template <int DEGREE = 6>
INLINE Floats gelu_lanes(Floats x) {
    constexpr float SLOPE = -2 * 0.7978845608028654f * LOG2_E;
    Floats exponent = x * (SLOPE + SLOPE * 0.044715f * x * x);
    return x / (1 + exp2_lanes<DEGREE>(exponent < 100.0f ? exponent : broadcast(100)));
}
