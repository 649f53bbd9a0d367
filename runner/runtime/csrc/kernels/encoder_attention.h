// Unmasked attention in 8-bit integers, for an encoder whose matrices are 8-bit too. Over a picture's 1,024 patches,
// float32 attention would take as long as all the matrices.
//
// A head's keys and values are rounded with a range for each channel, each query with a scale of its own, and a query's
// weights with a scale for each block of keys, so that one strong key does not round all the weak ones to nothing.
// Queries are the lanes of every vector. So nothing is summed across lanes, and no query affects another.
#pragma once

#include "elementwise.h"
#include "integer_dot.h"

namespace llama_main {
namespace {

constexpr int kQueries = 2 * W;                     // attend together
constexpr int kDotRows = kRegisters == 32 ? 8 : 4;  // keys, or channels of the values, that meet them at once
constexpr int kRun = 16;                            // bytes of a key, or of a channel's values, that lie together
constexpr float kTopWeight = 254;                   // leaves room for the error of weight_bits
static_assert(kMaxRoundedDim * 255 * 127 < 1 << 22, "a score must fit beside the bits of kRounder");

// sums[row][half] += that row's dot products with that half of the queries.
// A row has `runs` runs of bytes, `run_stride` apart, and `words` is [4 * runs, 2].
INLINE void dot_rows(const uint8_t* rows, size_t run_stride, int runs, const I8* words, I32 (*sums)[2]) {
  for (int run = 0; run < runs; run++, rows += run_stride, words += 8)
    UNROLL for (int j = 0; j < 4; j++) UNROLL for (int r = 0; r < kDotRows; r++) UNROLL for (int h = 0; h < 2; h++)
        sums[r][h] = dot_word<8>(sums[r][h], rows + r * kRun, j, words[2 * j + h]);
}

// Adding this leaves a float from 0 to 255 in the lowest byte, rounded, with zeros in the next two.
constexpr float kByteRounder = 0x1p23f;

// Four such floats as the bytes of each lane. With `less_128`, the bytes are signed.
INLINE I32 join_bytes(const F32* v, bool less_128) {
  const U32 bytes = (U32)v[0] ^ (U32)v[1] << 8 ^ (U32)v[2] << 16 ^ (U32)v[3] << 24;
  return (I32)(bytes ^ (U32)splat(kByteRounder) ^ (less_128 ? 0x80808080 : 0));
}

// kTopWeight * 2^(below * scale) within 0.4%, plus kByteRounder. `scale` comes times 2^23, and `below` is at most 0.
INLINE F32 weight_bits(F32 below, F32 scale) {
  // An exponent, read as a float's bits, gives powers of 2 with straight lines between them. A parabola bends those.
  const F32 exponent = max(fma(below, scale, splat(127 * 0x1p23f)), splat(112 * 0x1p23f));
  const I32 bits = __builtin_convertvector(exponent, I32);
  const F32 mantissa = (F32)((bits & 0x7fffff) | (I32)splat(1));
  const F32 slope = fma(mantissa, splat(0.23271828f * kTopWeight), splat(-0.69062133f * kTopWeight));
  return fma((F32)bits, fma(mantissa, slope, splat(1.45402975f * kTopWeight)), splat(kByteRounder));
}

// Hands out aligned parts of the scratch memory.
struct Arena {
  uint8_t* next;

  template <class T> T* take(size_t count) {
    T* part = reinterpret_cast<T*>(next);
    next += (count * sizeof(T) + 63) / 64 * 64;
    return part;
  }
};

// A channel's level, from 1 to 255, stands for middle + (level - 128) * step.
struct ChannelRanges {
  float middle[kMaxRoundedDim], step[kMaxRoundedDim], inverse[kMaxRoundedDim];

  // The level in its lowest byte, as kByteRounder leaves it.
  INLINE F32 round(F32 x, int channel) const {
    return fma(x - load(middle + channel), load(inverse + channel), splat(kByteRounder + 128));
  }
};

class RoundedHead {
 public:
  RoundedHead(const EncoderHead& head, void* scratch)
      : h_(head), width_(padded_dim(head.dim)), blocks_((head.tokens + kRoundedBlock - 1) / kRoundedBlock) {
    Arena arena{static_cast<uint8_t*>(scratch)};
    keys_ = arena.take<uint8_t>(blocks_ * kRoundedBlock * width_);
    values_ = arena.take<uint8_t>(blocks_ * kRoundedBlock * width_);
    value_starts_ = arena.take<int32_t>(blocks_ * width_);
    weights_ = arena.take<I8>(blocks_ * kRoundedBlock / 4 * 2);
    tops_ = arena.take<F32>(blocks_ * 2);
    floats_ = arena.take<F32>(max(width_, kRoundedBlock) * 2);
    measure(h_.key, key_ranges_), round_keys();
    measure(h_.value, value_ranges_), round_values();
  }

  void attend(int first, int count) {
    round_queries(first, count);
    for (int block = 0; block < blocks_; block++) score(block), weigh(block);
    add_values();
    write_out(first, count);
  }

 private:
  // Past the last token it repeats that one, and past the last channel it gives zeros.
  INLINE F32 read(const float* rows, int token, int channel) const {
    const float* row = rows + min(token, h_.tokens - 1) * h_.stride;
    return channel < h_.dim ? load_part(row + channel, (h_.dim - channel) * sizeof(float)) : F32{};
  }
  int keys_in(int block) const { return min(kRoundedBlock, h_.tokens - block * kRoundedBlock); }
  int runs_in(int block) const { return (keys_in(block) + kRun - 1) / kRun; }

  void measure(const float* rows, ChannelRanges& ranges) const {
    for (int c = 0; c < width_; c += W) {
      F32 low = read(rows, 0, c), high = low, poison{};
      for (int token = 0; token < h_.tokens; token++) {
        const F32 v = read(rows, token, c);
        low = min(v, low), high = max(v, high), poison = fma(v, F32{}, poison);  // the step carries a NaN on
      }
      // The floor keeps the rounding of `middle` from pushing a nearly constant channel out of its byte.
      const F32 step = max((high - low) * (1.f / 254), abs(high) * 0x1p-22f + 1e-30f) + poison;
      store(ranges.middle + c, (low + high) * 0.5f), store(ranges.step + c, step), store(ranges.inverse + c, 1 / step);
    }
  }

  // keys_ is [blocks, runs of channels, keys, kRun].
  void round_keys() {
    for (int token = 0; token < (h_.tokens + kDotRows - 1) / kDotRows * kDotRows; token++) {
      uint8_t* key = keys_ + token / kRoundedBlock * kRoundedBlock * width_ + token % kRoundedBlock * kRun;
      for (int c = 0; c < width_; c += W) {
        const I32 levels = (I32)key_ranges_.round(read(h_.key, token, c), c) ^ (128 - kActivationOffset);
        store(key + c / kRun * kRoundedBlock * kRun + c % kRun, __builtin_convertvector(levels, NarrowI8));
      }
    }
  }

  // values_ is [runs of keys, channels, kRun]. Weights are stored less 128, which value_starts_ makes up for.
  void round_values() {
    for (int block = 0; block < blocks_; block++)
      for (int c = 0; c < width_; c += W) {
        I32 start{};
        for (int run = 0, token = block * kRoundedBlock; run < runs_in(block); run++, token += kRun) {
          I32 words[4], runs[4];
          UNROLL for (int j = 0; j < 4; j++) {
            F32 levels[4];
            UNROLL for (int i = 0; i < 4; i++) levels[i] = value_ranges_.round(read(h_.value, token + 4 * j + i, c), c);
            words[j] = join_bytes(levels, kActivationOffset == 0);
            start = dot8(start, (U8)words[j], I8{} + 1);
          }
          transpose_quarters(words, runs);
          UNROLL for (int i = 0; i < W; i++) std::memcpy(values_ + token * width_ + (c + i) * kRun,
                                                         reinterpret_cast<uint8_t*>(runs + i % 4) + i / 4 * kRun, kRun);
        }
        store(value_starts_ + block * width_ + c, start * 128);
      }
  }

  // The keys' steps go into the queries. Their middles add the same to all of a query's scores, and so change nothing.
  void round_queries(int first, int count) {
    float* staged = reinterpret_cast<float*>(floats_);
    for (int query = 0; query < kQueries; query++)
      for (int c = 0; c < width_; c += W)
        store(staged + query * width_ + c,
              read(h_.query, first + min(query, count - 1), c) * load(key_ranges_.step + c));
    for (int h = 0; h < 2; h++) {
      const size_t bytes = width_ * sizeof(float);
      const Rows rows{reinterpret_cast<uint8_t*>(staged + h * W * width_), bytes, kRunRows * bytes};
      I32 channels[kMaxRoundedDim];
      F32 peak = splat(1e-30f), poison{};
      for (int c = 0; c < width_; c += 4) {
        transpose(rows, c * sizeof(float), channels + c);
        UNROLL for (int i = c; i < c + 4; i++) peak = max(abs((F32)channels[i]), peak),
                                               poison = fma((F32)channels[i], F32{}, poison);
      }
      const F32 inverse = 127 / peak;
      scales_[h] = peak * (h_.scale * kLog2E / 127) + poison;
      for (int c = 0; c < width_; c += 4) {
        F32 levels[4];
        UNROLL for (int i = 0; i < 4; i++) levels[i] = fma((F32)channels[c + i], inverse, splat(kByteRounder + 128));
        queries_[c / 4 * 2 + h] = (I8)join_bytes(levels, true);
      }
    }
  }

  // Leaves a block's scores in floats_, each plus kRounder: a sum that starts as its bits needs no converting.
  void score(int block) {
    const int keys = keys_in(block), runs = width_ / kRun;
    const uint8_t* rows = keys_ + block * kRoundedBlock * width_;
    F32 *scores = floats_, top[2] = {};
    for (int key = 0; key < keys; key += kDotRows) {
      I32 sums[kDotRows][2];
      UNROLL for (auto& row : sums) row[0] = row[1] = (I32)splat(kRounder);
      dot_rows(rows + key * kRun, kRoundedBlock * kRun, runs, queries_, sums);
      UNROLL for (int r = 0; r < kDotRows; r++) UNROLL for (int h = 0; h < 2; h++)
          scores[2 * (key + r) + h] = (F32)sums[r][h],
                                 top[h] = max((F32)sums[r][h], top[h]);
    }
    for (int at = 2 * keys; at < 2 * kRun * runs_in(block); at++) scores[at] = splat(-kInfinity);
    tops_[2 * block] = top[0], tops_[2 * block + 1] = top[1];
  }

  void weigh(int block) {
    const int words = 4 * runs_in(block);
    for (int h = 0; h < 2; h++) {
      const F32 top = tops_[2 * block + h], scale = scales_[h] * 0x1p23f, *scores = floats_ + h;
      I8* weights = weights_ + block * kRoundedBlock / 4 * 2 + h;
      for (int word = 0; word < words; word++, scores += 8) {
        F32 levels[4];
        UNROLL for (int i = 0; i < 4; i++) levels[i] = weight_bits(scores[2 * i] - top, scale);
        weights[2 * word] = (I8)join_bytes(levels, true);
      }
    }
  }

  // Leaves the weighted sums of the values' levels in floats_, as [channels, 2], and the total weights in totals_.
  void add_values() {
    F32 top[2] = {}, *results = floats_;
    for (int at = 0; at < 2 * blocks_; at++) top[at % 2] = max(tops_[at], top[at % 2]);
    std::memset(results, 0, 2 * width_ * sizeof(F32));
    totals_[0] = totals_[1] = F32{};
    for (int block = 0; block < blocks_; block++) {
      const int runs = runs_in(block), width = width_;
      const I8* weights = weights_ + block * kRoundedBlock / 4 * 2;
      const uint8_t* rows = values_ + block * kRoundedBlock * width;
      const int32_t* starts = value_starts_ + block * width;
      F32 fades[2];
      UNROLL for (int h = 0; h < 2; h++) {
        I32 total = I32{} + 128 * kRun * runs;
        for (int word = 0; word < 4 * runs; word++) total = dot8(total, U8{} + 1, weights[2 * word + h]);
        fades[h] = exp2_below_one((tops_[2 * block + h] - top[h]) * scales_[h]);
        totals_[h] = fma(to_float(total), fades[h], totals_[h]);
      }
      for (int c = 0; c < width; c += kDotRows) {
        I32 sums[kDotRows][2];
        UNROLL for (int r = 0; r < kDotRows; r++) sums[r][0] = sums[r][1] = I32{} + starts[c + r];
        dot_rows(rows + c * kRun, width * kRun, runs, weights, sums);
        UNROLL for (int r = 0; r < kDotRows; r++) UNROLL for (int h = 0; h < 2; h++) results[2 * (c + r) + h] =
            fma(to_float(sums[r][h]), fades[h], results[2 * (c + r) + h]);
      }
    }
  }

  void write_out(int first, int count) {
    const F32 inverses[2] = {1 / totals_[0], 1 / totals_[1]};
    for (int at = 0; at < 2 * width_; at++) floats_[at] = fma(floats_[at], inverses[at % 2], splat(-kActivationOffset));
    for (int c = 0; c < h_.dim; c += W) {
      const Rows rows{reinterpret_cast<uint8_t*>(floats_ + 2 * c), 2 * sizeof(F32), kRunRows * 2 * sizeof(F32)};
      const F32 step = load(value_ranges_.step + c), middle = load(value_ranges_.middle + c);
      for (int query = 0; query < count; query += 4) {
        I32 levels[4];
        transpose(rows, query * sizeof(float), levels);
        UNROLL for (int i = 0; i < 4; i++) if (query + i < count)
            store_part(h_.out + (first + query + i) * h_.stride + c, fma((F32)levels[i], step, middle),
                       (h_.dim - c) * sizeof(float));
      }
    }
  }

  const EncoderHead h_;
  const int width_, blocks_;
  ChannelRanges key_ranges_, value_ranges_;
  uint8_t *keys_, *values_;
  int32_t* value_starts_;  // [blocks, channels]

  // Of the queries at hand. Each array's last axis is their two halves.
  I8 queries_[kMaxRoundedDim / 4 * 2];
  F32 scales_[2];  // from a score to a power of 2
  F32 totals_[2];
  I8* weights_;  // [keys / 4, 2]
  F32* tops_;    // [blocks, 2]: the top scores
  F32* floats_;  // in turn the queries, a block's scores and the results
};

void attend_rounded(const EncoderHead& head, Range queries, void* scratch) {
  RoundedHead rounded(head, scratch);
  for (int first = queries.begin; first < queries.end; first += kQueries)
    rounded.attend(first, min(kQueries, queries.end - first));
}

}  // namespace
}  // namespace llama_main
