// The thread pool. A step has hundreds of short parallel loops, so threads spin between them.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "vec.h"

// Waits briefly for `ready`, giving way to whoever else needs the core. False if it never came.
template <class Ready>
bool spin_until(Ready ready) {
  for (int i = 0; i < 200; i++, relax())
    if (ready()) return true;
  auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(3);
  while (!ready()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

// Each thread gets a run of neighbouring tasks, which keeps its reads sequential, and helps the
// others when it is done. So a thread that the system has paused delays one task at most.
class Pool {
 public:
  explicit Pool(int size) : size(size), runs(new Run[size]) {
    for (int id = 1; id < size; id++) std::thread([this, id] { serve(id); }).detach();
  }

  template <class Task>
  void run(int64_t count, const Task& task) {
    if (count <= 1 || size == 1) {
      for (int64_t i = 0; i < count; i++) task(i);
      return;
    }
    context = &task;
    call = [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); };
    unfinished = count;
    for (int id = 0; id < size; id++)
      runs[id].span.store(count * (id + 1) / size << 32 | count * id / size,
                          std::memory_order_release);
    epoch++;
    if (sleepers > 0) {
      std::lock_guard lock(mutex);
      wake.notify_all();
    }
    work(0);
    while (!spin_until([&] { return unfinished == 0; })) {
    }
  }

  const int size;

 private:
  struct alignas(64) Run {
    std::atomic<uint64_t> span{0};  // end << 32 | next
  };

  void work(int id) {
    int64_t finished = 0;
    for (int turn = 0; turn < size; turn++) {
      auto& span = runs[(id + turn) % size].span;
      // `call` is read only after a claim, and cannot change until that claim is reported.
      for (uint64_t seen = span; uint32_t(seen) < seen >> 32;)
        if (span.compare_exchange_weak(seen, seen + 1)) {
          call(context, uint32_t(seen++));
          finished++;
        }
    }
    if (finished) unfinished -= finished;
  }

  [[noreturn]] void serve(int id) {
    for (uint64_t seen = 0;; work(id)) {
      auto has_work = [&] { return epoch != seen; };
      if (!spin_until(has_work)) {
        std::unique_lock lock(mutex);
        sleepers++;
        wake.wait(lock, has_work);
        sleepers--;
      }
      seen = epoch;
    }
  }

  std::unique_ptr<Run[]> runs;
  const void* context = nullptr;
  void (*call)(const void*, int64_t) = nullptr;
  alignas(64) std::atomic<uint64_t> epoch{0};
  alignas(64) std::atomic<int64_t> unfinished{0};
  std::atomic<int> sleepers{0};
  std::mutex mutex;
  std::condition_variable wake;
};

// That of the model whose calls this thread is running. A task may not use it.
inline thread_local Pool* pool = nullptr;

// For light work on each row: a few rows are not worth another thread's while.
template <class Task>
void for_each_row(int64_t rows, const Task& task) {
  constexpr int64_t GRAIN = 8;
  pool->run(ceil_div(rows, GRAIN), [&](int64_t part) {
    for (int64_t row = part * GRAIN; row < std::min(rows, (part + 1) * GRAIN); row++) task(row);
  });
}

// One parallel loop over the tasks of several jobs: `task(job, i)` for each i below `count(job)`.
template <class Job, class Count, class Task>
void for_each_task(const std::vector<Job>& jobs, const Count& count, const Task& task) {
  static std::vector<int64_t> starts;
  starts.assign(1, 0);
  for (const Job& job : jobs) starts.push_back(starts.back() + count(job));
  pool->run(starts.back(), [&](int64_t i) {
    int64_t job = std::upper_bound(starts.begin(), starts.end(), i) - starts.begin() - 1;
    task(jobs[job], i - starts[job]);
  });
}

// Working memory that only grows, so that a step allocates nothing.
template <class T>
T* reserve(std::vector<T>& buffer, int64_t count) {
  if (int64_t(buffer.size()) < count) buffer.resize(count);
  return buffer.data();
}
