// The fast Walsh-Hadamard transform of each kHadamardSize floats. The exporter's hadamard.py says what it is for.
#pragma once

#include "simd.h"

namespace llama_main {
namespace {

// Each pair of lanes that lie `Distance` apart becomes its sum and its difference, and then the pairs twice as far.
template <int Distance = 1> INLINE F32 butterflies(F32 v) {
  if constexpr (Distance == W) {
    return v;
  } else {
    F32 signs{};
    UNROLL for (int lane = 0; lane < W; lane++) signs[lane] = lane & Distance ? -1.f : 1.f;
    return butterflies<2 * Distance>(fma(v, signs, shuffle<Partner<Distance>>(v, v)));
  }
}

void hadamard(const float* x, size_t count, float* out) {
  constexpr int kVectors = kHadamardSize / W;
  for (size_t at = 0; at < count; at += kHadamardSize) {
    F32 v[kVectors];
    UNROLL for (int i = 0; i < kVectors; i++) v[i] = butterflies(load(x + at + i * W));
    UNROLL for (int distance = 1; distance < kVectors; distance *= 2) {
      UNROLL for (int i = 0; i < kVectors; i++) if (!(i & distance)) {
        const F32 a = v[i], b = v[i + distance];
        v[i] = a + b, v[i + distance] = a - b;
      }
    }
    UNROLL for (int i = 0; i < kVectors; i++) store(out + at + i * W, v[i]);
  }
}

}  // namespace
}  // namespace llama_main
