// The hot loops, as a table of functions. variant.cpp fills it once for each instruction set.
// A kernel runs on one thread, allocates nothing and checks nothing: compute/ does all that.
#pragma once

#include <cstddef>
#include <cstdint>

namespace llama_main {

// A call of up to this many tokens gives each token the very bits that a call of its own would.
constexpr int kFewTokens = 8;
constexpr int kMaxLanes = 16;

// ---- Elementwise

enum class Op : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMinimum,
  kMaximum,
  kSiluTimes,  // silu(a) * b
  kCopy,
  kNegate,
  kAbs,
  kSquare,
  kSqrt,
  kRsqrt,
  kSigmoid,
  kTanh,
  kGelu,
  kExp,
  kLog,
  kSin,
  kCos,
};

// ---- Quantized matrices, in the layout of the .pte

constexpr int kUnit = 32;  // columns and groups come in multiples of this

struct Matrix {
  int bits = 0, rows = 0, columns = 0;
  int group = 0;                  // 4 bits: columns for each scale
  const uint8_t* data = nullptr;  // 4 bits: value + 8, the even column in the low nibble. 8 bits: signed
  const void* scales = nullptr;   // 4 bits: bf16 [rows, columns / group]. 8 bits: float [rows]
  const float* bias = nullptr;
  float* sums = nullptr;  // of each row, to take the activations' zero point out; see Kernels::sum_rows
};

struct TokenScale {
  float scale;
  int32_t zero_point;
};

// Rows of 8-bit activations, padded with zeros. For a 4-bit matrix the even columns fill the first half of a row.
struct Activations {
  const uint8_t* data;
  const TokenScale* scales;
  int tokens;
};

constexpr size_t activation_stride(int columns) {
  return (size_t(columns) + 8 * kMaxLanes - 1) / (8 * kMaxLanes) * (8 * kMaxLanes);
}
constexpr size_t matrix_scratch_bytes(int columns) { return activation_stride(columns) * 3 * kMaxLanes; }

// ---- Attention

enum class Element : uint8_t { kFloat, kHalf, kBFloat16, kInt8 };

// [tokens, heads, dim] in either order of the first two. Strides count rows of `dim` elements.
struct Heads {
  void* data = nullptr;
  Element element = Element::kFloat;
  size_t token_stride = 0, head_stride = 0;
  const float* scales = nullptr;  // kInt8: one for each row
  const int8_t* zero_points = nullptr;
};

struct Range {
  int begin, end;
};

struct Attention {
  Heads query, key, value, out;
  int tokens = 0, heads = 0, kv_heads = 0, dim = 0;
  float scale = 1;
  const Range* visible = nullptr;  // for each token, the keys outside which it sees nothing
  const float* mask = nullptr;     // added to the scores; [tokens, mask_stride]
  size_t mask_stride = 0;
};

constexpr int kMaxSpan = 128;  // keys in one call of attend_span

constexpr size_t padded_dim(int dim) { return (size_t(dim) + kMaxLanes - 1) / kMaxLanes * kMaxLanes; }
// What a span leaves for one token and head: the weighted sum of values, then the top score and the total weight.
constexpr size_t partial_floats(int dim) { return padded_dim(dim) + kMaxLanes; }
constexpr size_t attention_scratch_floats(const Attention& a) {
  return 256 * partial_floats(a.dim) + 256 * kMaxLanes + size_t(kFewTokens) * a.heads * (kMaxSpan + padded_dim(a.dim));
}

struct Kernels {
  const char* name;
  int lanes;  // floats in a vector. Matrix rows and query rows are best given in multiples of twice this

  // out[i] = op(a[i * a_step], b[i * b_step]), where a step is 0 or 1. A unary op ignores b.
  void (*elementwise)(Op op, size_t count, const float* a, size_t a_step, const float* b, size_t b_step, float* out);
  float (*dot)(const float* a, const float* b, size_t count);
  float (*sum)(const float* a, size_t count);
  // out = x * rsqrt(sum(x * x * share) + epsilon) * weight
  void (*rms_norm)(const float* x, const float* share, float epsilon, const float* weight, size_t count, float* out);
  // out = x * cos + (x with its halves exchanged) * sin, for each of `heads` rows of x
  void (*rotate)(const float* x, const float* cos, const float* sin, size_t heads, size_t dim, float* out);

  // One token, as XNNPACK quantizes it, laid out for a matrix of `bits`.
  TokenScale (*quantize)(const float* x, int columns, int bits, uint8_t* out);
  void (*sum_rows)(const Matrix& matrix, Range rows, void* scratch);
  // Fills those columns of out, which is [tokens, matrix.rows].
  void (*multiply)(const Matrix& matrix, Range rows, const Activations& x, float* out, void* scratch);

  // Many tokens: 2 * lanes query rows of one key head, from `first`, counted over (token, head of its group).
  void (*attend_tile)(const Attention& a, int kv_head, int first, float* scratch);
  // Few tokens: all heads against some keys, which start at a multiple of 32. `partials` is [tokens, heads].
  // `keys_after` is how many this thread will take next, and so should start to fetch.
  void (*attend_span)(const Attention& a, Range keys, int keys_after, float* partials, float* scratch);
  // Joins the partials [spans, tokens, heads] of one token and head into a.out.
  void (*join_spans)(const Attention& a, int token, int head, const float* partials, int spans, float* scratch);
};

}  // namespace llama_main
