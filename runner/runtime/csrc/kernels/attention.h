// Grouped-query attention in float32, over caches of any element type. The query heads that share a key head
// use each key and value while it is in the nearest cache.
#pragma once

#include "elementwise.h"

namespace llama_main {
namespace {

constexpr float kLowest = -__FLT_MAX__;  // a top score that masked keys can be subtracted from

INLINE size_t row_of(const Heads& h, int token, int head) { return token * h.token_stride + head * h.head_stride; }
INLINE size_t element_bytes(const Heads& h) {
  return h.element == Element::kFloat ? 4 : h.element == Element::kInt8 ? 1 : 2;
}
INLINE int whole_vectors(int dim) { return (dim + W - 1) / W * W; }

// One row as floats, padded with zeros to whole vectors.
INLINE void read_row(const Heads& h, size_t row, int dim, float* to) {
  const uint8_t* from = static_cast<const uint8_t*>(h.data) + row * dim * element_bytes(h);
  switch (h.element) {
    case Element::kFloat: return for_vectors(dim, VECTOR_BODY { store(to + at, load_part(from + 4 * at, bytes)); });
    case Element::kHalf:
      return for_vectors(
          dim, VECTOR_BODY { store(to + at, from_half(load_part<NarrowU16>(from + 2 * at, bytes / 2))); });
    case Element::kBFloat16:
      return for_vectors(
          dim, VECTOR_BODY { store(to + at, from_bfloat16(load_part<NarrowU16>(from + 2 * at, bytes / 2))); });
    case Element::kInt8:
      return for_vectors(
          dim, VECTOR_BODY {
            const I32 levels =
                __builtin_convertvector(load_part<NarrowI8>(from + at, bytes / 4), I32) - h.zero_points[row];
            store(to + at, lane_numbers() < int(bytes / 4) ? to_float(levels) * h.scales[row] : F32{});
          });
  }
}

void read_rows(const Heads& h, int first, int count, int head, int dim, float* to) {
  for (int i = 0; i < count; i++) read_row(h, row_of(h, first + i, head), dim, to + i * whole_vectors(dim));
}

void write_row(const Heads& h, size_t row, int dim, const float* from, float total_weight) {
  uint8_t* to = static_cast<uint8_t*>(h.data) + row * dim * element_bytes(h);
  const float scale = total_weight == 0 ? 0.f : 1.f / total_weight;  // a token that sees no key gets zeros
  for_vectors(
      dim, VECTOR_BODY {
        const F32 v = load(from + at) * scale;
        if (h.element == Element::kFloat)
          store_part(to + 4 * at, v, bytes);
        else
          store_part(to + 2 * at, h.element == Element::kHalf ? to_half(v) : to_bfloat16(v), bytes / 2);
      });
}

// ---- Many tokens: 2 * W query rows are the lanes of a pair of vectors, so nothing is summed across lanes.

constexpr int kBlock = 48;  // keys between updates of the running softmax
typedef F32 Pair[2];

// out[n] = out[n] * keep + sum over i of pairs[i] * scalars[n * n_step + i * i_step], for n below N.
template <int N>
INLINE void accumulate(Pair* out, const F32* keep, const Pair* pairs, int count, const float* scalars, int n_step,
                       int i_step) {
  Pair sums[N];
  UNROLL for (int n = 0; n < N; n++) UNROLL for (int half = 0; half < 2; half++) sums[n][half] =
      keep ? out[n][half] * keep[half] : F32{};
  for (int i = 0; i < count; i++, scalars += i_step) UNROLL for (int n = 0; n < N; n++) {
      const F32 scalar = splat(scalars[n * n_step]);
      UNROLL for (int half = 0; half < 2; half++) sums[n][half] = fma(pairs[i][half], scalar, sums[n][half]);
    }
  UNROLL for (int n = 0; n < N; n++) UNROLL for (int half = 0; half < 2; half++) out[n][half] = sums[n][half];
}

INLINE void accumulate_all(Pair* out, int outs, const F32* keep, const Pair* pairs, int count, const float* scalars,
                           int n_step, int i_step) {
  int n = 0;
  for (; n + 6 <= outs && outs - n != 8; n += 6)
    accumulate<6>(out + n, keep, pairs, count, scalars + n * n_step, n_step, i_step);
  for (; n + 4 <= outs; n += 4) accumulate<4>(out + n, keep, pairs, count, scalars + n * n_step, n_step, i_step);
  for (; n < outs; n++) accumulate<1>(out + n, keep, pairs, count, scalars + n * n_step, n_step, i_step);
}

// Which token and head each lane has, and which keys it sees. Spare lanes repeat the last row.
struct Tile {
  int rows, token[2 * W], head[2 * W], begin[2 * W], end[2 * W];
  Range any, all;  // the keys that some lane sees, and those that every lane sees

  Tile(const Attention& a, int kv_head, int first) : any{__INT_MAX__, 0}, all{0, __INT_MAX__} {
    const int group = a.heads / a.kv_heads;
    rows = min(2 * W, a.tokens * group - first);
    for (int lane = 0; lane < 2 * W; lane++) {
      const int row = first + min(lane, rows - 1);
      token[lane] = row / group, head[lane] = kv_head * group + row % group;
      begin[lane] = a.visible[token[lane]].begin, end[lane] = a.visible[token[lane]].end;
      any = {min(any.begin, begin[lane]), max(any.end, end[lane])};
      all = {max(all.begin, begin[lane]), min(all.end, end[lane])};
    }
  }
};

void mask_block(const Attention& a, const Tile& tile, int base, int count, Pair* scores) {
  if (a.mask)
    for (int lane = 0; lane < 2 * W; lane++) {
      const float* mask = a.mask + tile.token[lane] * a.mask_stride + base;
      for (int j = 0; j < count; j++) reinterpret_cast<float*>(scores + j)[lane] += mask[j];
    }
  if (base >= tile.all.begin && base + count <= tile.all.end) return;
  for (int j = 0; j < count; j++) UNROLL for (int half = 0; half < 2; half++) {
      const I32 seen = (load<I32>(tile.begin + half * W) <= base + j) & (load<I32>(tile.end + half * W) > base + j);
      scores[j][half] = seen ? scores[j][half] : splat(-kInfinity);
    }
}

// Turns scores into weights, and gives the factor by which the earlier blocks' weights fade.
INLINE void weigh_block(Pair* scores, int count, F32* top, F32* weight, F32* fade) {
  Pair peak = {top[0], top[1]};
  for (int j = 0; j < count; j++)
    UNROLL for (int half = 0; half < 2; half++) peak[half] = max(peak[half], scores[j][half]);
  UNROLL for (int half = 0; half < 2; half++) {
    fade[half] = exp(top[half] - peak[half]), top[half] = peak[half];
    F32 sum = weight[half] * fade[half];
    for (int j = 0; j < count; j++) sum += scores[j][half] = exp(scores[j][half] - peak[half]);
    weight[half] = sum;
  }
}

void attend_tile(const Attention& a, int kv_head, int first, float* scratch) {
  const Tile tile(a, kv_head, first);
  const int dim = a.dim, width = whole_vectors(dim);
  Pair *query = reinterpret_cast<Pair*>(scratch), *out = query + dim, *scores = out + dim;
  float* block = reinterpret_cast<float*>(scores + kBlock);
  for (int lane = 0; lane < 2 * W; lane++) {
    read_rows(a.query, tile.token[lane], 1, tile.head[lane], dim, block);
    for (int d = 0; d < dim; d++) reinterpret_cast<float*>(query + d)[lane] = block[d] * a.scale;
  }
  std::memset(out, 0, dim * sizeof(Pair));
  Pair top = {splat(kLowest), splat(kLowest)}, weight = {}, fade;
  for (int base = tile.any.begin; base < tile.any.end; base += kBlock) {
    const int count = min(kBlock, tile.any.end - base);
    // Copied even when they are float: rows a power of two apart would evict each other.
    read_rows(a.key, base, count, kv_head, dim, block);
    accumulate_all(scores, count, nullptr, query, dim, block, width, 1);
    mask_block(a, tile, base, count, scores);
    weigh_block(scores, count, top, weight, fade);
    read_rows(a.value, base, count, kv_head, dim, block);
    accumulate_all(out, dim, fade, scores, count, block, 1, width);
  }
  for (int lane = 0; lane < tile.rows; lane++) {
    for (int d = 0; d < dim; d++) block[d] = reinterpret_cast<float*>(out + d)[lane];
    write_row(a.out, row_of(a.out, tile.token[lane], tile.head[lane]), dim, block, weight[lane / W][lane % W]);
  }
}

// ---- Few tokens: bound by memory, so the keys and then the values are read in the order in which they lie.

// W rows of one head, as floats.
struct Strip {
  const float* data;
  size_t stride;
};

INLINE Strip read_strip(const Heads& h, int first, int count, int head, int dim, float* spare) {
  if (h.element == Element::kFloat && count == W && dim % W == 0)
    return {static_cast<const float*>(h.data) + row_of(h, first, head) * dim, h.token_stride * dim};
  const size_t width = whole_vectors(dim);
  read_rows(h, first, count, head, dim, spare);
  std::memset(spare + count * width, 0, (W - count) * width * sizeof(float));
  return {spare, width};
}

// Fetches a stretch of a cache, a few lines at each call, while the arithmetic works on the stretch before.
// It takes the four quarters together, because a core reads faster from several places.
class Prefetcher {
 public:
  Prefetcher(const Attention& a, const Heads& cache, int first, int count) {
    const size_t bytes = cache.token_stride * a.dim * element_bytes(cache), calls = a.tokens * a.heads;
    at_ = static_cast<const char*>(cache.data) + first * bytes;
    quarter_ = count * bytes / 4, end_ = at_ + quarter_;
    lines_ = (W * bytes + calls * 4 * 64 - 1) / (calls * 4 * 64);
  }

  // Called once for each strip and query row.
  INLINE void advance() {
    for (int i = 0; i < lines_ && at_ < end_; i++, at_ += 64)
      UNROLL for (int part = 0; part < 4; part++) __builtin_prefetch(at_ + part * quarter_, 0, 2);
  }

 private:
  const char *at_, *end_;
  size_t quarter_;
  int lines_;
};

// Calls visit(strip, first key, query row) for every strip of `cache` and every query row that uses it.
template <class Visit>
INLINE void for_strips(const Attention& a, const Heads& cache, Range keys, Prefetcher ahead, float* spare,
                       Visit visit) {
  const int group = a.heads / a.kv_heads;
  for (int first = keys.begin; first < keys.end; first += W)
    for (int kv_head = 0; kv_head < a.kv_heads; kv_head++) {
      const Strip strip = read_strip(cache, first, min(W, keys.end - first), kv_head, a.dim, spare);
      for (int token = 0; token < a.tokens; token++)
        for (int head = kv_head * group; head < (kv_head + 1) * group; head++) {
          ahead.advance();
          visit(strip, first - keys.begin, token * a.heads + head);
        }
    }
}

// Turns one query row's scores into weights, and leaves the top score and the total weight in `summary`.
void weigh_span(const Attention& a, int token, Range keys, float* scores, float* summary) {
  const Range seen = {a.visible[token].begin, min(a.visible[token].end, keys.end)};
  F32 peak = splat(kLowest), weight{};
  for (int first = keys.begin; first < keys.end; first += W) {
    F32 v = load(scores + first - keys.begin) * a.scale;
    if (a.mask) v += load_part(a.mask + token * a.mask_stride + first, (keys.end - first) * sizeof(float));
    const I32 key = lane_numbers() + first;
    v = ((key >= seen.begin) & (key < seen.end)) ? v : splat(-kInfinity);
    store(scores + first - keys.begin, v), peak = max(peak, v);
  }
  const float top = largest(peak);
  for (int at = 0; at < keys.end - keys.begin; at += W) {
    const F32 v = exp(load(scores + at) - top);
    store(scores + at, v), weight += v;
  }
  summary[0] = top, summary[1] = total(weight);
}

void attend_span(const Attention& a, Range keys, int keys_after, float* partials, float* scratch) {
  const int rows = a.tokens * a.heads, width = whole_vectors(a.dim);
  const size_t partial = partial_floats(a.dim);
  float *queries = scratch, *scores = queries + size_t(rows) * width, *spare = scores + size_t(rows) * kMaxSpan;
  const Prefetcher values(a, a.value, keys.begin, keys.end - keys.begin), next_keys(a, a.key, keys.end, keys_after);
  for (int row = 0; row < rows; row++)
    read_rows(a.query, row / a.heads, 1, row % a.heads, a.dim, queries + row * width);
  for_strips(a, a.key, keys, values, spare, [&](Strip strip, int first, int row) ALWAYS_INLINE {
    F32 sums[W] = {};
    for (int d = 0; d < width; d += W) {
      const F32 query = load(queries + row * width + d);
      UNROLL for (int j = 0; j < W; j++) sums[j] = fma(query, load(strip.data + j * strip.stride + d), sums[j]);
    }
    store(scores + row * kMaxSpan + first, totals(sums));
  });
  for (int row = 0; row < rows; row++) {
    std::memset(partials + row * partial, 0, width * sizeof(float));
    weigh_span(a, row / a.heads, keys, scores + row * kMaxSpan, partials + row * partial + padded_dim(a.dim));
  }
  for_strips(a, a.value, keys, next_keys, spare, [&](Strip strip, int first, int row) ALWAYS_INLINE {
    F32 weights[W];
    UNROLL for (int j = 0; j < W; j++) weights[j] = splat(scores[row * kMaxSpan + first + j]);
    for (int d = 0; d < width; d += W) {
      F32 sum = load(partials + row * partial + d);
      UNROLL for (int j = 0; j < W; j++) sum = fma(weights[j], load(strip.data + j * strip.stride + d), sum);
      store(partials + row * partial + d, sum);
    }
  });
}

void join_spans(const Attention& a, int token, int head, const float* partials, int spans, float* scratch) {
  const size_t step = size_t(a.tokens) * a.heads * partial_floats(a.dim), summary = padded_dim(a.dim);
  partials += (size_t(token) * a.heads + head) * partial_floats(a.dim);
  float top = kLowest, weight = 0;
  for (int span = 0; span < spans; span++) top = max(top, partials[span * step + summary]);
  std::memset(scratch, 0, summary * sizeof(float));
  for (int span = 0; span < spans; span++, partials += step) {
    const F32 fade = exp(splat(partials[summary] - top));
    weight += fade[0] * partials[summary + 1];
    for (int d = 0; d < a.dim; d += W) store(scratch + d, fma(load(partials + d), fade, load(scratch + d)));
  }
  write_row(a.out, row_of(a.out, token, head), a.dim, scratch, weight);
}

}  // namespace
}  // namespace llama_main
