// What the kernels share: the compiler's vector types, bfloat16, exp2 and GELU.
// The vector width follows the compiler's flags, so one source serves AVX-512, AVX2 and Arm.
#pragma once

#include <cstdint>
#include <cstring>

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
INLINE Floats gelu_lanes(Floats x) {
    constexpr float SLOPE = -2 * 0.7978845608028654f * LOG2_E;
    Floats exponent = x * (SLOPE + SLOPE * 0.044715f * x * x);
    return x / (1 + exp2_lanes<6>(exponent < 100.0f ? exponent : broadcast(100)));
}
