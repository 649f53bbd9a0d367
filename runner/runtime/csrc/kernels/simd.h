// Vectors of the widest kind that this translation unit is compiled for.
// All of kernels/ stays in an unnamed namespace and uses no library template that emits code:
// the linker would keep one copy for all instruction sets.
#pragma once

#include <cstring>
#include <utility>

#include "kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE
#define UNROLL _Pragma("GCC unroll 16")

namespace llama_main {
namespace {

#if defined(LLAMA_MAIN_LANES)  // lets a test run the widest layout on any CPU
constexpr int W = LLAMA_MAIN_LANES;
#elif defined(__AVX512BW__)
#define SIMD_AVX512
constexpr int W = 16;
#elif defined(__AVX2__)
#define SIMD_AVX2
constexpr int W = 8;
#elif defined(__aarch64__)
#define SIMD_NEON
constexpr int W = 4;
#else
constexpr int W = 4;
#endif

#if defined(__AVX512BW__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

typedef float F32 __attribute__((vector_size(4 * W)));
typedef int32_t I32 __attribute__((vector_size(4 * W)));
typedef uint32_t U32 __attribute__((vector_size(4 * W)));
typedef int16_t I16 __attribute__((vector_size(4 * W)));
typedef uint16_t U16 __attribute__((vector_size(4 * W)));
typedef int8_t I8 __attribute__((vector_size(4 * W)));
typedef uint8_t U8 __attribute__((vector_size(4 * W)));
// As many lanes as F32, in fewer bytes.
typedef uint16_t NarrowU16 __attribute__((vector_size(2 * W)));
typedef int8_t NarrowI8 __attribute__((vector_size(W)));

constexpr float kInfinity = __builtin_inff();

template <class T> INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T max(T a, T b) { return a > b ? a : b; }

template <class V = F32> INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
template <class V> INLINE void store(void* to, V v) { std::memcpy(to, &v, sizeof v); }

// The first `bytes` bytes, then zeros.
template <class V = F32> INLINE V load_part(const void* from, size_t bytes) {
  if (bytes >= sizeof(V)) return load<V>(from);
#ifdef SIMD_AVX512
  const __m512i wide = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
  return load<V>(&wide);
#else
  V v{};
  std::memcpy(&v, from, bytes);
  return v;
#endif
}
template <class V> INLINE void store_part(void* to, V v, size_t bytes) {
  if (bytes >= sizeof(V)) return store(to, v);
  const V copy = v;  // so that v itself can stay in a register
  std::memcpy(to, &copy, bytes);
}

INLINE F32 splat(float x) { return x - F32{}; }
INLINE F32 to_float(I32 v) { return __builtin_convertvector(v, F32); }

// Explicit, because a compiler that chose where to fuse would round two shapes of one loop differently.
INLINE F32 fma(F32 a, F32 b, F32 c) {
#if defined(SIMD_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(SIMD_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(SIMD_NEON)
  return (F32)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// Lane i of the result is lane Pick::at(i) of a followed by b.
template <class Pick, class V, int... Lane> INLINE V shuffle(V a, V b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::at(Lane)...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){Pick::at(Lane)...});
#endif
}
template <class Pick, class V> INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

template <int Distance> struct Partner {
  static constexpr int at(int lane) { return lane ^ Distance; }
};
template <int Distance = W / 2, class V> INLINE auto total(V v) {
  if constexpr (Distance == 0)
    return v[0];
  else
    return total<Distance / 2>(v + shuffle<Partner<Distance>>(v, v));
}
template <int Distance = W / 2> INLINE float largest(F32 v) {
  if constexpr (Distance == 0)
    return v[0];
  else
    return largest<Distance / 2>(max(v, shuffle<Partner<Distance>>(v, v)));
}

// From a where the lane's bit `Distance` is clear, else from b; `Side` picks which of each pair of partners.
template <int Distance, int Side> struct Fold {
  static constexpr int at(int lane) { return (lane & Distance ? W : 0) + (lane & ~Distance) + Side * Distance; }
};
// Lane i of the result is the total of v[i]. Overwrites v.
template <int Distance = W / 2> INLINE F32 totals(F32* v) {
  UNROLL for (int i = 0; i < Distance; i++) v[i] =
      shuffle<Fold<Distance, 0>>(v[i], v[i + Distance]) + shuffle<Fold<Distance, 1>>(v[i], v[i + Distance]);
  if constexpr (Distance == 1)
    return v[0];
  else
    return totals<Distance / 2>(v);
}

struct Identity {
  template <int... Lane> static INLINE I32 of(std::integer_sequence<int, Lane...>) { return I32{Lane...}; }
};
INLINE I32 lane_numbers() { return Identity::of(std::make_integer_sequence<int, W>{}); }

// Adding this leaves a small float's nearest integer (ties to even) in the low bits.
constexpr float kRounder = 0x1.8p23f;
INLINE I32 round_to_int(F32 x) { return (I32)((U32)(x + kRounder) - (U32)splat(kRounder)); }

// Within 2 ulp. Exactly 0 below -87, so that a masked key has no weight at all.
INLINE F32 exp(F32 x) {
  const F32 bounded = min(splat(88.f), max(splat(-87.f), x));  // in this order, NaN stays NaN
  const I32 power = round_to_int(bounded * 1.44269504f);
  const F32 r = fma(to_float(power), splat(2.12194440e-4f), fma(to_float(power), splat(-0.693359375f), bounded));
  F32 series = splat(1.f / 5040);
  constexpr float kTerms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  UNROLL for (float term : kTerms) series = fma(series, r, splat(term));
  return x < -87.f ? F32{} : series * (F32)((U32)(power + 127) << 23);
}

INLINE F32 from_bfloat16(NarrowU16 bits) { return (F32)(__builtin_convertvector(bits, U32) << 16); }
INLINE NarrowU16 to_bfloat16(F32 x) {
  const U32 bits = (U32)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? rounded : U32{} + 0x7fc0, NarrowU16);
}

INLINE F32 from_half(NarrowU16 half) {
  const U32 bits = __builtin_convertvector(half, U32), size = (bits & 0x7fff) << 13;
  const U32 finite = (U32)((F32)size * 0x1p112f);  // rebiases the exponent, subnormals included
  return (F32)((size >= 0x0f800000 ? size | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}
INLINE NarrowU16 to_half(F32 x) {
  const U32 size = (U32)x & 0x7fffffff;
  const U32 subnormal = (U32)((F32)size + 0.5f) - 0x3f000000;
  const U32 normal = min((size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13, U32{} + 0x7c00);
  const U32 bits = size > 0x7f800000 ? U32{} + 0x7e00 : size < 0x38800000 ? subnormal : normal;
  return __builtin_convertvector(bits | ((U32)x >> 16 & 0x8000), NarrowU16);
}

}  // namespace
}  // namespace llama_main
