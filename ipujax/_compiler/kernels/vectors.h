// Vectors as wide as the processor's, in the syntax that GCC and Clang share.
#pragma once

#include <cstdint>
#include <cstring>

using Index = int64_t;

constexpr Index kCacheLine = 64, kLineFloats = kCacheLine / sizeof(float);

#define UNROLLED _Pragma("GCC unroll 8")

// A tile of a product is so many rows by so many vectors. It must fit the registers, beside one more row.
#if defined(__AVX512F__)
constexpr Index kLanes = 16, kTileRows = 8, kTileVectors = 3;
#elif defined(__AVX__)
constexpr Index kLanes = 8, kTileRows = 6, kTileVectors = 2;
#elif defined(__aarch64__)
constexpr Index kLanes = 4, kTileRows = 8, kTileVectors = 3;
#else
constexpr Index kLanes = 4, kTileRows = 6, kTileVectors = 2;
#endif

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
using VectorBits = uint32_t __attribute__((vector_size(sizeof(Vector))));

// `available` floats are left in the array. Lanes past them read as zero, and are not written.
inline Vector load(const float* from, Index available = kLanes) {
  if (available >= kLanes) {
    Vector whole;
    std::memcpy(&whole, from, sizeof(Vector));
    return whole;
  }
  Vector part{};
  if (available > 0) std::memcpy(&part, from, available * sizeof(float));
  return part;
}

inline void store(float* to, Vector value, Index available = kLanes) {
  if (available >= kLanes) {
    std::memcpy(to, &value, sizeof(Vector));
  } else if (available > 0) {
    Vector part = value;  // only this copy need be in memory
    std::memcpy(to, &part, available * sizeof(float));
  }
}

inline void copy(float* to, const float* from, Index count) { std::memcpy(to, from, count * sizeof(float)); }

inline void clear(float* to, Index count) { std::memset(to, 0, count * sizeof(float)); }

// Four rows of four floats become four columns.
inline void transpose_square(const float* from, Index from_stride, float* to, Index to_stride) {
  using Four = float __attribute__((vector_size(4 * sizeof(float))));
  Four rows[4];
  UNROLLED for (int i = 0; i < 4; i++) std::memcpy(&rows[i], from + i * from_stride, sizeof(Four));
  auto low = [](Four x, Four y) { return Four{x[0], y[0], x[1], y[1]}; };
  auto high = [](Four x, Four y) { return Four{x[2], y[2], x[3], y[3]}; };
  Four a = low(rows[0], rows[2]), b = low(rows[1], rows[3]), c = high(rows[0], rows[2]), d = high(rows[1], rows[3]);
  Four columns[4] = {low(a, b), high(a, b), low(c, d), high(c, d)};
  UNROLLED for (int i = 0; i < 4; i++) std::memcpy(to + i * to_stride, &columns[i], sizeof(Four));
}

inline Vector magnitude(Vector x) { return x < 0 ? -x : x; }

inline bool all_finite(Vector values) {
  float sum = 0;
  for (Index lane = 0; lane < kLanes; lane++) sum += values[lane] * 0;
  return sum == 0;
}

// Of whole vectors.
inline bool all_zero(const float* values, Index count) {
  VectorBits bits{};
  for (Index i = 0; i < count; i += kLanes) bits |= (VectorBits)load(values + i);
  uint32_t any = 0;
  for (Index lane = 0; lane < kLanes; lane++) any |= bits[lane];
  return any << 1 == 0;  // whatever their signs
}

// tanh(x) = m / (m + 2), where m = exp(2x) - 1. It is good to a few units in the last place, and NaN stays NaN.
// Each operation waits for the one before, so four vectors go side by side.
inline void take_tanh(Vector (&x)[4]) {
  constexpr float kFlat = 10, kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kRounder = 12582912;  // adding 1.5 * 2^23 leaves a whole number, in the lowest bits
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f};
  Vector shifted[4], r[4], series[4];
  UNROLLED for (int i = 0; i < 4; i++) {
    x[i] = x[i] > kFlat ? Vector{} + kFlat : x[i];
    x[i] = x[i] < -kFlat ? Vector{} - kFlat : x[i];
    shifted[i] = x[i] * (2 * kLog2E) + kRounder;
  }
  UNROLLED for (int i = 0; i < 4; i++) {  // 2x = n ln 2 + r, with r small enough for a short Taylor series
    Vector n = shifted[i] - kRounder;
    r[i] = 2 * x[i] - n * kLn2High - n * kLn2Low;
    series[i] = Vector{} + 1 / 5040.f;
  }
  UNROLLED for (int term = 0; term < 5; term++) {
    UNROLLED for (int i = 0; i < 4; i++) series[i] = series[i] * r[i] + kTaylor[term];
  }
  UNROLLED for (int i = 0; i < 4; i++) {
    Vector power = (Vector)(((VectorBits)shifted[i] + 127) << 23);  // 2^n
    Vector m = power * (r[i] + r[i] * r[i] * series[i]) + (power - 1);
    x[i] = m / (m + 2);
  }
}

inline void take_tanh(float* values, Index count) {
  for (; count > 0; values += 4 * kLanes, count -= 4 * kLanes) {
    Vector x[4];
    UNROLLED for (int i = 0; i < 4; i++) x[i] = load(values + i * kLanes, count - i * kLanes);
    take_tanh(x);
    UNROLLED for (int i = 0; i < 4; i++) store(values + i * kLanes, x[i], count - i * kLanes);
  }
}
