// Runs a kernel's tasks on XLA's thread pool.
//
// Threads take tasks from one counter. The caller takes them too, so it never waits for a thread
// to wake, and cannot deadlock if the pool is busy.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <thread>

#include "calls.h"
#include "xla/ffi/api/ffi.h"

struct Job {
  void (*task)(const void*, Size) = nullptr;
  const void* data = nullptr;
  Size count = 0;
  std::atomic<Size> next{0}, done{0};
  std::atomic<bool> lacks_memory{false};

  void work() {
    for (Size i = next++; i < count; i = next++) {
      try {
        task(data, i);
      } catch (const std::bad_alloc&) {
        lacks_memory = true;
      }
      ++done;
    }
  }
};

inline void run_on_pool(const Threads& threads, Size count, void (*task)(const void*, Size),
                        const void* data) {
  // A helper may start after the last task has ended, so it shares the ownership of the job.
  const auto job = std::make_shared<Job>();
  job->task = task;
  job->data = data;
  job->count = count;
  for (Size i = 1; i < std::min(threads.available, count); ++i) {
    static_cast<xla::ffi::ThreadPool*>(threads.pool)->Schedule([job] { job->work(); });
  }
  job->work();
  while (job->done < count) std::this_thread::yield();
  if (job->lacks_memory) throw std::bad_alloc();
}

// A running kernel's share of the cores. Kernels run at once on the devices of a merged program,
// and in the threads of a server.
class Share {
 public:
  static inline std::atomic<Size> cores{1};

  explicit Share(xla::ffi::ThreadPool& pool)
      : threads{std::max<Size>(1, std::min<Size>(pool.num_threads(), cores / ++running_)),
                run_on_pool, &pool} {}
  ~Share() { --running_; }
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;

  const Threads threads;

 private:
  static inline std::atomic<Size> running_{0};
};
