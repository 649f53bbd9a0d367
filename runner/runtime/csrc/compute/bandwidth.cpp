#include "bandwidth.h"

#include <chrono>
#include <vector>

#include "buffer.h"
#include "dispatch.h"
#include "pool.h"

namespace llama_main {

double read_bandwidth() {
  constexpr size_t kTaskFloats = 1 << 20, kTasks = 128;  // 512 MB
  Buffer buffer;
  float* data = buffer.reserve<float>(kTasks * kTaskFloats);
  buffer.prefer_huge_pages();  // the memory's best, so that a share of it is not flattering
  parallel_for(kTasks, [&](int task) { std::fill_n(data + task * kTaskFloats, kTaskFloats, 1.f); });
  std::vector<float> sums(kTasks);
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int round = 0; round < 5; round++) {
    const auto start = std::chrono::steady_clock::now();
    parallel_for(kTasks, [&](int task) { sums[task] = kernels().sum(data + task * kTaskFloats, kTaskFloats); });
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return buffer.size() / best.count() / 1e9;
}

}  // namespace llama_main
