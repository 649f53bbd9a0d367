// Quantized matrix products, straight from the bytes of the .pte: nothing is repacked at load.
//
// Few tokens are bound by memory, so each row is streamed once, in order. Many tokens are bound by arithmetic, so
// 2 * W rows at a time are transposed into a panel whose lanes are rows, which needs no horizontal sums.
#pragma once

#include "integer_dot.h"

namespace llama_main {
namespace {

constexpr int kBytes = 4 * W;
constexpr int kPrefetchBytes = 512;
constexpr int kPanelTokens = kRegisters == 32 ? 6 : 4;

INLINE size_t row_bytes(const Matrix& m) { return size_t(m.columns) * m.bits / 8; }
INLINE I8 low_nibbles(U8 both) { return (I8)((both & 15) - 8); }
INLINE I8 high_nibbles(U8 both) { return low_nibbles((U8)((U16)both >> 4)); }

// ---- Activations

TokenScale choose_scale(const float* x, int columns, float& multiplier) {
  F32 low[2] = {}, high[2] = {}, poison[2] = {};
  for (int at = 0; at < columns; at += 2 * W) UNROLL for (int i = 0; i < 2; i++) {
      const F32 v = load(x + at + i * W);
      low[i] = min(v, low[i]), high[i] = max(v, high[i]);
      poison[i] += v - v;  // rounding would hide a NaN; the scale carries it on
    }
  const float from = -largest(-min(low[0], low[1])), to = largest(max(high[0], high[1]));
  multiplier = from == to ? 1.f : 255.f / (to - from);
  const float below = from * multiplier, above = to * multiplier;
  const float zero = (below - 128.f) + (above + 127.f) > 0 ? -128.f - below : 127.f - above;
  const int32_t zero_point = round_to_int(splat(min(max(zero, -128.f), 127.f)))[0];
  return {1.f / multiplier + total(poison[0] + poison[1]), zero_point};
}

template <int Side> struct Alternate {
  static constexpr int at(int lane) { return 2 * lane + Side; }
};

TokenScale quantize(const float* x, int columns, int bits, uint8_t* out) {
  float multiplier;
  const TokenScale token = choose_scale(x, columns, multiplier);
  const F32 lowest = splat(-128.f - token.zero_point), highest = splat(127.f - token.zero_point);
  const int32_t shift = token.zero_point + kActivationOffset;
  const int stride = activation_stride(columns);
  for (int at = 0; at < stride; at += 2 * kBytes) {
    I32 levels[8] = {};
    UNROLL for (int i = 0; i < 8; i++) if (at + i * W < columns) levels[i] =
        (round_to_int(min(max(load(x + at + i * W) * multiplier, lowest), highest)) + shift) & 255;
    const U8 first = pack_bytes(levels), second = pack_bytes(levels + 4);
    if (bits == 8) {
      store(out + at, first), store(out + at + kBytes, second);
    } else {
      store(out + at / 2, shuffle<Alternate<0>>(first, second));
      store(out + (stride + at) / 2, shuffle<Alternate<1>>(first, second));
    }
  }
  return {token.scale, shift};
}

// ---- Few tokens

// A row's scales, one for each unit: in place, or repeated into `spare` when a group has several units.
INLINE const uint16_t* unit_scales(const Matrix& m, int row, int groups, uint16_t* spare) {
  const uint16_t* scales = static_cast<const uint16_t*>(m.scales) + size_t(row) * groups;
  if (m.group == kUnit) return scales;
  uint16_t* to = spare;
  for (int group = 0; group < groups; group++)
    for (int column = 0; column < m.group; column += kUnit) *to++ = load<uint16_t>(scales + group);
  return spare;
}

// One core reads memory 1.7 times as fast from four places at once as from one, so the rows are cut into that many
// runs and a row of each is taken together. More tokens leave registers for fewer.
template <int Tokens> constexpr int kRuns = Tokens <= 2 ? 4 : Tokens <= kRegisters / 4 ? 2 : 1;

// Calls body(one row of each run). The last run may be short, and then repeats the last row.
template <int Runs, class Body> INLINE void for_runs(Range rows, Body body) {
  const int length = (rows.end - rows.begin + Runs - 1) / Runs;
  for (int i = 0; i < length; i++) {
    int row[Runs];
    UNROLL for (int r = 0; r < Runs; r++) row[r] = min(rows.begin + r * length + i, rows.end - 1);
    body(row);
  }
}

// Calls body(at, bytes) for each vector of a row. `bytes` is a constant except at the end.
template <class Body> INLINE void for_row(size_t size, Body body) {
  size_t at = 0;
  for (; at + kBytes <= size; at += kBytes) body(at, kBytes);
  if (at < size) body(at, size - at);
}

// Calls finish(row, token, the row's dot product with the stored activations).
template <int Tokens, class Finish>
INLINE void stream_4bit(const Matrix& m, Range rows, const uint8_t* x, void* scratch, Finish finish) {
  constexpr int Runs = kRuns<Tokens>;
  const size_t size = row_bytes(m), stride = activation_stride(m.columns);
  const int groups = m.columns / m.group;
  for_runs<Runs>(rows, [&](const int* row) ALWAYS_INLINE {
    const uint8_t* w[Runs];
    const uint16_t* scales[Runs];
    UNROLL for (int r = 0; r < Runs; r++) {
      w[r] = m.data + row[r] * size;
      scales[r] = unit_scales(m, row[r], groups, static_cast<uint16_t*>(scratch) + r * m.columns / kUnit);
    }
    F32 sums[Runs][Tokens] = {};
    for_row(size, [&](size_t at, size_t bytes) ALWAYS_INLINE {
      UNROLL for (int r = 0; r < Runs; r++) {
        __builtin_prefetch(w[r] + at + kPrefetchBytes);
        __builtin_prefetch(scales[r] + at / 16 + 64);
        const U8 both = load_part<U8>(w[r] + at, bytes);
        const I8 even = low_nibbles(both), odd = high_nibbles(both);
        const F32 scale = spread_scales(load_part<UnitScales>(scales[r] + at / 16, bytes / 8));
        UNROLL for (int t = 0; t < Tokens; t++) {
          const uint8_t* token = x + t * stride + at;
          const I32 sum = dot4(dot4(I32{}, load<U8>(token), even), load<U8>(token + stride / 2), odd);
          sums[r][t] = fma(to_float(finish4(sum)), scale, sums[r][t]);
        }
      }
    });
    UNROLL for (int r = 0; r < Runs; r++) UNROLL for (int t = 0; t < Tokens; t++) finish(row[r], t, total(sums[r][t]));
  });
}

template <int Tokens, class Finish>
INLINE void stream_8bit(const Matrix& m, Range rows, const uint8_t* x, Finish finish) {
  constexpr int Runs = kRuns<Tokens>;
  const size_t size = row_bytes(m), stride = activation_stride(m.columns);
  for_runs<Runs>(rows, [&](const int* row) ALWAYS_INLINE {
    I32 sums[Runs][Tokens] = {};
    for_row(size, [&](size_t at, size_t bytes) ALWAYS_INLINE {
      UNROLL for (int r = 0; r < Runs; r++) {
        const uint8_t* w = m.data + row[r] * size + at;
        __builtin_prefetch(w + kPrefetchBytes);
        const I8 weights = load_part<I8>(w, bytes);
        UNROLL for (int t = 0; t < Tokens; t++) sums[r][t] = dot8(sums[r][t], load<U8>(x + t * stride + at), weights);
      }
    });
    UNROLL for (int r = 0; r < Runs; r++) UNROLL for (int t = 0; t < Tokens; t++) finish(row[r], t, total(sums[r][t]));
  });
}

// A row's sum is its product with a token of ones.
void sum_rows(const Matrix& m, Range rows, void* scratch) {
  const size_t stride = activation_stride(m.columns);
  uint8_t* ones = static_cast<uint8_t*>(scratch);
  std::memset(ones, 0, stride);
  std::memset(ones, 1, row_bytes(m));
  if (m.bits == 8) return stream_8bit<1>(m, rows, ones, [&](int row, int, int32_t sum) { m.sums[row] = sum; });
  std::memset(ones + stride / 2, 1, row_bytes(m));
  stream_4bit<1>(m, rows, ones, ones + stride, [&](int row, int, float sum) { m.sums[row] = sum; });
}

template <int Tokens = 1>
void multiply_few(const Matrix m, Range rows, const Activations x, float* out, void* scratch) {
  if constexpr (Tokens < kFewTokens)
    if (x.tokens > Tokens) return multiply_few<Tokens + 1>(m, rows, x, out, scratch);
  auto write = [&](int row, int t, float value) {
    out[size_t(t) * m.rows + row] = value * x.scales[t].scale + (m.bias ? load<float>(m.bias + row) : 0.f);
  };
  if (m.bits == 4)
    return stream_4bit<Tokens>(m, rows, x.data, scratch, [&](int row, int t, float sum) {
      write(row, t, sum - x.scales[t].zero_point * m.sums[row]);
    });
  stream_8bit<Tokens>(m, rows, x.data, [&](int row, int t, int32_t sum) {
    const float scale = load<float>(static_cast<const float*>(m.scales) + row);
    write(row, t, float(sum - x.scales[t].zero_point * int32_t(m.sums[row])) * scale);
  });
}

// ---- Many tokens

// Within each four lanes, interleaves runs of `Run` lanes from the low (Side 0) or high halves of a and b.
template <int Run, int Side> struct Zip {
  static constexpr int at(int lane) {
    const int i = lane % 4;
    return lane - i + 2 * Side + (Run == 1 ? i / 2 + i % 2 * W : i % 2 + i / 2 * W);
  }
};

// Sixteen bytes of each of W rows. words[j] gets the j-th four bytes of every row.
INLINE void transpose(const uint8_t* const* rows, size_t offset, I32* words) {
  I32 v[4];
  UNROLL for (int i = 0; i < 4; i++) v[i] = load_quarters(rows + i, 4, offset);
  const I32 a = shuffle<Zip<1, 0>>(v[0], v[1]), b = shuffle<Zip<1, 0>>(v[2], v[3]);
  const I32 c = shuffle<Zip<1, 1>>(v[0], v[1]), d = shuffle<Zip<1, 1>>(v[2], v[3]);
  words[0] = shuffle<Zip<2, 0>>(a, b), words[1] = shuffle<Zip<2, 1>>(a, b);
  words[2] = shuffle<Zip<2, 0>>(c, d), words[3] = shuffle<Zip<2, 1>>(c, d);
}

// Four columns of 2 * W rows are a pair of vectors.
struct Panel {
  I8 (*weights)[2];  // in the order of the activations' words within each unit
  F32 (*scales)[2];  // 4 bits: for each unit. 8 bits: one
  F32 sums[2], bias[2];
};

void fill_panel(const Matrix& m, int first, int count, Panel& panel) {
  const size_t bytes = row_bytes(m);
  const uint8_t* rows[2 * W];
  for (int i = 0; i < 2 * W; i++) rows[i] = m.data + (first + min(i, count - 1)) * bytes;
  for (size_t at = 0; at < bytes; at += 16) UNROLL for (int half = 0; half < 2; half++) {
      I32 words[4];
      transpose(rows + half * W, at, words);
      UNROLL for (int j = 0; j < 4; j++) {
        if (m.bits == 8) {
          panel.weights[at / 4 + j][half] = (I8)words[j];
        } else {
          panel.weights[at / 2 + j][half] = low_nibbles((U8)words[j]);
          panel.weights[at / 2 + 4 + j][half] = high_nibbles((U8)words[j]);
        }
      }
    }
  auto copy_rows = [&](F32* to, const void* from) {
    to[0] = to[1] = F32{};
    if (from) std::memcpy(to, static_cast<const float*>(from) + first, count * sizeof(float));
  };
  copy_rows(panel.sums, m.sums), copy_rows(panel.bias, m.bias);
  if (m.bits == 8) return copy_rows(panel.scales[0], m.scales);
  const int groups = m.columns / m.group, units = m.columns / kUnit;
  uint16_t* spare = reinterpret_cast<uint16_t*>(panel.scales + units);
  for (int i = 0; i < 2 * W; i++) {
    const uint16_t* scales = unit_scales(m, first + min(i, count - 1), groups, spare);
    for (int unit = 0; unit < units; unit++)
      store(reinterpret_cast<uint32_t*>(panel.scales + unit) + i, uint32_t(load<uint16_t>(scales + unit)) << 16);
  }
}

INLINE U8 repeat_word(const uint8_t* from) { return (U8)(I32{} + load<int32_t>(from)); }

// Each result still has to be multiplied by its token's scale.
INLINE void panel_4bit(const Panel& panel, int columns, const uint8_t* const* x, const TokenScale* const* tokens,
                       F32 (*results)[2]) {
  const size_t odd = activation_stride(columns) / 2;
  UNROLL for (int t = 0; t < kPanelTokens; t++) UNROLL for (int half = 0; half < 2; half++) results[t][half] =
      panel.sums[half] * float(-tokens[t]->zero_point);
  const I8(*w)[2] = panel.weights;
  const F32(*scales)[2] = panel.scales;
  for (size_t at = 0; at < size_t(columns) / 2; at += 16, scales++) {
    I32 sums[kPanelTokens][2] = {};
    UNROLL for (int j = 0; j < 8; j++, w++) UNROLL for (int t = 0; t < kPanelTokens; t++) {
      const U8 word = repeat_word(x[t] + at + j / 4 * odd + j % 4 * 4);
      UNROLL for (int half = 0; half < 2; half++) sums[t][half] = dot4(sums[t][half], word, (*w)[half]);
    }
    UNROLL for (int t = 0; t < kPanelTokens; t++) UNROLL for (int half = 0; half < 2; half++) results[t][half] =
        fma(to_float(finish4(sums[t][half])), (*scales)[half], results[t][half]);
  }
}

INLINE void panel_8bit(const Panel& panel, int columns, const uint8_t* const* x, const TokenScale* const* tokens,
                       F32 (*results)[2]) {
  I32 sums[kPanelTokens][2];
  UNROLL for (int t = 0; t < kPanelTokens; t++) UNROLL for (int half = 0; half < 2; half++) sums[t][half] =
      __builtin_convertvector(panel.sums[half], I32) * -tokens[t]->zero_point;
  const I8(*w)[2] = panel.weights;
  for (size_t at = 0; at < size_t(columns); at += 4, w++) UNROLL for (int t = 0; t < kPanelTokens; t++) {
      const U8 word = repeat_word(x[t] + at);
      UNROLL for (int half = 0; half < 2; half++) sums[t][half] = dot8(sums[t][half], word, (*w)[half]);
    }
  UNROLL for (int t = 0; t < kPanelTokens; t++) UNROLL for (int half = 0; half < 2; half++) results[t][half] =
      to_float(sums[t][half]) * panel.scales[0][half];
}

// Asks for one part in `parts` of the next panel's bytes, so that they arrive during this panel's arithmetic.
INLINE void prefetch_part(const uint8_t* from, size_t bytes, int part, int parts) {
  const size_t lines = bytes / 64 / parts + 1;
  for (size_t line = part * lines; line < (part + 1) * lines; line++) __builtin_prefetch(from + 64 * line, 0, 2);
}

template <int Bits> void multiply_many(const Matrix& m, Range rows, const Activations& x, float* out, void* scratch) {
  const size_t stride = activation_stride(m.columns);
  const int tiles = (x.tokens + kPanelTokens - 1) / kPanelTokens;
  Panel panel;
  panel.weights = static_cast<I8(*)[2]>(scratch);
  panel.scales = reinterpret_cast<F32(*)[2]>(panel.weights + m.columns / 4);
  for (int first = rows.begin; first < rows.end; first += 2 * W) {
    const int count = min(2 * W, rows.end - first);
    fill_panel(m, first, count, panel);
    for (int tile = 0; tile < tiles; tile++) {
      prefetch_part(m.data + (first + count) * row_bytes(m), 2 * W * row_bytes(m), tile, tiles);
      const uint8_t* data[kPanelTokens];
      const TokenScale* tokens[kPanelTokens];
      UNROLL for (int t = 0; t < kPanelTokens; t++) {
        const int token = min(tile * kPanelTokens + t, x.tokens - 1);  // the last tile repeats its last token
        data[t] = x.data + token * stride, tokens[t] = x.scales + token;
      }
      F32 results[kPanelTokens][2];
      (Bits == 4 ? panel_4bit : panel_8bit)(panel, m.columns, data, tokens, results);
      UNROLL for (int t = 0; t < kPanelTokens; t++) UNROLL for (int half = 0; half < 2; half++) {
        float* to = out + (tokens[t] - x.scales) * m.rows + first + half * W;
        const F32 value = results[t][half] * tokens[t]->scale + panel.bias[half];
        if (count > half * W) store_part(to, value, (count - half * W) * sizeof(float));
      }
    }
  }
}

void multiply(const Matrix& m, Range rows, const Activations& x, float* out, void* scratch) {
  if (x.tokens <= kFewTokens) return multiply_few(m, rows, x, out, scratch);
  (m.bits == 4 ? multiply_many<4> : multiply_many<8>)(m, rows, x, out, scratch);
}

}  // namespace
}  // namespace llama_main
