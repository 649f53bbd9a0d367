#include "attend.h"

#include <cmath>
#include <vector>

#include "buffer.h"
#include "dispatch.h"
#include "pool.h"

namespace llama_main {
namespace {

float* scratch_for(const Attention& a) {
  return static_cast<float*>(thread_scratch(attention_scratch_floats(a) * sizeof(float)));
}

Range unmasked(const float* mask, int keys) {
  Range range{0, keys};
  while (range.end > 0 && mask[range.end - 1] == -INFINITY) range.end--;
  while (range.begin < range.end && mask[range.begin] == -INFINITY) range.begin++;
  return range;
}

// Spans start at fixed keys, whatever the number of threads or tokens, so that neither changes a result.
// They are short at first, to share a short context among threads, and then long, to leave few to join.
void split_into_spans(Range keys, std::vector<Range>& spans) {
  spans.clear();
  for (int begin = 0, size = 32; begin < keys.end; begin += size) {
    if (begin >= 8 * size && size < kMaxSpan) size *= 2;
    if (begin + size > keys.begin) spans.push_back({begin, std::min(begin + size, keys.end)});
  }
}

void attend_few(const Attention& a) {
  static std::vector<Range> spans;
  static Buffer buffer;
  Range any = a.visible[0];
  for (int t = 1; t < a.tokens; t++)
    any = {std::min(any.begin, a.visible[t].begin), std::max(any.end, a.visible[t].end)};
  split_into_spans(any, spans);
  const int count = spans.size(), rows = a.tokens * a.heads;
  const size_t span_floats = rows * partial_floats(a.dim);
  float* partials = buffer.reserve<float>(count * span_floats);
  // Each task takes the spans whose middles lie in its share of the keys, so that it reads on without a break.
  const int tasks = std::min(count, thread_count());
  auto task_of = [&](int span) {
    const int64_t middle = (spans[span].begin + spans[span].end - 1) / 2 - spans[0].begin;
    return middle * tasks / (any.end - spans[0].begin);
  };
  parallel_for(tasks, [&](int task) {
    for (int span = 0; span < count; span++) {
      if (task_of(span) != task) continue;
      const bool more = span + 1 < count && task_of(span + 1) == task;
      const int keys_after = more ? spans[span + 1].end - spans[span + 1].begin : 0;
      kernels().attend_span(a, spans[span], keys_after, partials + span * span_floats, scratch_for(a));
    }
  });
  parallel_ranges(rows, count * a.dim, [&](size_t begin, size_t end) {
    float* scratch = scratch_for(a);
    for (size_t row = begin; row < end; row++)
      kernels().join_spans(a, row / a.heads, row % a.heads, partials, count, scratch);
  });
}

void attend_many(const Attention& a) {
  const int tile_rows = 2 * kernels().lanes, tiles = (a.tokens * (a.heads / a.kv_heads) + tile_rows - 1) / tile_rows;
  parallel_for(tiles * a.kv_heads, [&](int task) {
    kernels().attend_tile(a, task / tiles, (tiles - 1 - task % tiles) * tile_rows, scratch_for(a));
  });
}

}  // namespace

void attend(Attention a, int keys, bool causal) {
  if (a.tokens == 0) return;
  static std::vector<Range> visible;
  visible.resize(a.tokens);
  for (int t = 0; t < a.tokens; t++)
    visible[t] =
        a.mask ? unmasked(a.mask + t * a.mask_stride, keys) : Range{0, causal ? keys - a.tokens + t + 1 : keys};
  a.visible = visible.data();
  a.tokens <= kFewTokens ? attend_few(a) : attend_many(a);
}

}  // namespace llama_main
