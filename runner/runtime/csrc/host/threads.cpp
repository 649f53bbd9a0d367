#include "threads.h"

#include <executorch/extension/threadpool/threadpool_guard.h>

#include <cstddef>
#include <cstdint>

#include "compute/pool.h"

// The wheel exports these but ships no header for them.
struct pthreadpool;
extern "C" {
size_t pthreadpool_get_threads_count(pthreadpool*);
size_t pthreadpool_set_threads_count(pthreadpool*, size_t);
void pthreadpool_parallelize_1d(pthreadpool*, void (*)(void*, size_t), void*, size_t, uint32_t);
}
namespace executorch::extension::threadpool {
pthreadpool* get_pthreadpool();
}

namespace llama_main {
namespace {

using namespace executorch::extension::threadpool;

void run_on_executorch_pool(int tasks, Job job) {
  pthreadpool_parallelize_1d(
      get_pthreadpool(), [](void* job, size_t task) { (*static_cast<Job*>(job))(task); }, &job, tasks, 0);
}

}  // namespace

PoolChoice::PoolChoice(bool own) {
  NoThreadPoolGuard::set_enabled(own);
  borrow_pool(own ? nullptr : run_on_executorch_pool);
  // Not _unsafe_reset_threadpool: that frees the pool, to which the delegates of every open model still point.
  if (!own && pthreadpool_get_threads_count(get_pthreadpool()) != size_t(thread_count()))
    pthreadpool_set_threads_count(get_pthreadpool(), thread_count());
}

PoolChoice::~PoolChoice() {
  NoThreadPoolGuard::set_enabled(false);
  borrow_pool(nullptr);
}

}  // namespace llama_main
