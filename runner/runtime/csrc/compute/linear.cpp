#include "linear.h"

#include "buffer.h"
#include "dispatch.h"
#include "pool.h"

namespace llama_main {
namespace {

constexpr int kRowStep = 2 * kMaxLanes;

size_t bytes_of(const Matrix& m, int rows) { return size_t(rows) * m.columns * m.bits / 8; }

Activations quantize(const float* x, int tokens, int columns, int bits) {
  static Buffer buffers[2][2];
  const size_t stride = activation_stride(columns);
  uint8_t* data = buffers[bits == 8][0].reserve<uint8_t>(tokens * stride);
  TokenScale* scales = buffers[bits == 8][1].reserve<TokenScale>(tokens);
  parallel_ranges(tokens, columns, [&](size_t begin, size_t end) {
    for (size_t t = begin; t < end; t++)
      scales[t] = kernels().quantize(x + t * columns, columns, bits, data + t * stride);
  });
  return {data, scales, tokens};
}

// A multiple of the threads. Few tokens stream best in long runs; many need short tasks to end together.
int task_count(size_t bytes, int tokens) {
  const size_t task_bytes = tokens <= kFewTokens ? 512 << 10 : 24 << 10;
  return thread_count() * std::clamp<size_t>(bytes / thread_count() / task_bytes, 1, 64);
}

// The row at which a matrix is cut, `offset` bytes into it.
int row_at(const Matrix& m, ptrdiff_t offset) {
  if (offset <= 0) return 0;
  if (size_t(offset) >= bytes_of(m, m.rows)) return m.rows;
  return std::min<size_t>(m.rows, (offset / bytes_of(m, 1) + kRowStep / 2) / kRowStep * kRowStep);
}

void multiply_first_time(const Matrix& m, Range rows, const Activations& x, float* out, void* scratch) {
  for (int begin = rows.begin; begin < rows.end; begin += kRowStep) {
    const Range part{begin, std::min(begin + kRowStep, rows.end)};
    kernels().sum_rows(m, part, scratch);
    kernels().multiply(m, part, x, out, scratch);
  }
}

}  // namespace

void linear(const float* x, int tokens, const Product* products, int count) {
  if (tokens == 0) return;
  const int columns = products[0].weights->matrix.columns;
  const bool first_time = products[0].weights->sums.empty();
  Activations by_bits[2] = {};
  size_t bytes = 0;
  for (int i = 0; i < count; i++) {
    auto& [m, sums] = *products[i].weights;
    if (!by_bits[m.bits == 8].data) by_bits[m.bits == 8] = quantize(x, tokens, columns, m.bits);
    if (first_time) sums.resize(m.rows), m.sums = sums.data();
    bytes += bytes_of(m, m.rows);
  }
  // The matrices are laid end to end, and each task takes an equal share of their bytes.
  const int tasks = task_count(bytes, tokens);
  parallel_for(tasks, [&](int task) {
    void* scratch = thread_scratch(matrix_scratch_bytes(columns));
    ptrdiff_t begin = bytes * task / tasks, end = bytes * (task + 1) / tasks;
    for (int i = 0; i < count; i++) {
      const Matrix& m = products[i].weights->matrix;
      const Range rows{row_at(m, begin), row_at(m, end)};
      if (rows.begin < rows.end)
        (first_time ? multiply_first_time : kernels().multiply)(m, rows, by_bits[m.bits == 8], products[i].out,
                                                                scratch);
      begin -= bytes_of(m, m.rows), end -= bytes_of(m, m.rows);
    }
  });
}

}  // namespace llama_main
