// Threads that share a kernel's tasks. They spin for a moment after each kernel: a token takes hundreds of kernels, and
// waking one of XLA's sleeping threads takes about as long as a small one runs.
#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <new>
#include <thread>

namespace specjax {

class Threads {
 public:
  // It is never destroyed, as its threads last as long as the process.
  static Threads& shared() {
    static Threads* threads = new Threads;
    return *threads;
  }

  // Call it before any kernel runs. The caller of `each` counts as one.
  void set_count(int count) {
    count_ = count;
    shares_ = new Share[count];
  }

  // Calls `task(index)` for every index below `tasks`. `work` counts the multiplications of all of them.
  template <class Task>
  void each(int64_t tasks, int64_t work, const Task& task) {
    if (count_ == 1 || tasks < 2 || work < LEAST_SHARED_WORK || !owner_.try_lock()) {
      for (int64_t index = 0; index < tasks; index++) task(index);
      return;
    }
    std::lock_guard<std::mutex> owned(owner_, std::adopt_lock);
    task_ = &task;
    call_ = [](const void* task, int64_t index) { (*static_cast<const Task*>(task))(index); };
    run(tasks);
  }

 private:
  static constexpr int64_t LEAST_SHARED_WORK = 1 << 16;
  static constexpr auto SPIN = std::chrono::microseconds(500);

  // A thread's neighbouring tasks. It takes them from the front, so that what it has prefetched is what it needs next.
  // Others that have run out take them from the back.
  struct alignas(128) Share {
    std::atomic<uint64_t> bounds{0};  // the first, and in the high half one past the last

    // Negative if there is none.
    int64_t take(bool from_front) {
      uint64_t old = bounds;
      while (uint32_t(old) < old >> 32) {
        if (bounds.compare_exchange_weak(old, from_front ? old + 1 : old - (1ull << 32))) {
          return from_front ? uint32_t(old) : (old >> 32) - 1;
        }
      }
      return -1;
    }
  };

  void run(int64_t tasks) {
    for (; started_ < count_; started_++) std::thread(&Threads::serve, this, started_).detach();
    std::fegetenv(&environment_);  // XLA flushes denormals, and a result must not depend on its thread
    out_of_memory_ = false;
    unfinished_ = tasks;
    for (int thread = 0; thread < count_; thread++) {
      shares_[thread].bounds.store(tasks * (thread + 1) / count_ << 32 | tasks * thread / count_,
                                   std::memory_order_release);
    }
    kernels_++;
    if (asleep_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    work(0);
    for (int turn = 0; unfinished_ > 0; turn++) pause(turn);
    if (out_of_memory_) throw std::bad_alloc();
  }

  // No thread is waited for unless it holds a task.
  void work(int thread) {
    int64_t done = 0;
    for (int step = 0; step < count_; step++) {
      Share& share = shares_[(thread + step) % count_];
      for (int64_t index; (index = share.take(step == 0)) >= 0; done++) {
        if (thread > 0 && done == 0) std::fesetenv(&environment_);
        try {
          call_(task_, index);
        } catch (const std::bad_alloc&) {
          out_of_memory_ = true;
        }
      }
    }
    unfinished_ -= done;
  }

  [[noreturn]] void serve(int thread) {
    for (uint64_t seen = 0;;) {
      auto began = std::chrono::steady_clock::now();
      for (int turn = 0; kernels_ == seen && std::chrono::steady_clock::now() - began < SPIN; turn++) pause(turn);
      if (kernels_ == seen) {
        std::unique_lock<std::mutex> lock(sleep_);
        asleep_++;
        wake_.wait(lock, [&] { return kernels_ != seen; });
        asleep_--;
      }
      seen = kernels_;
      work(thread);
    }
  }

  // After a short while, any other thread that wants this core gets it.
  static void pause(int turn) {
    if (turn > 64) return std::this_thread::yield();
#ifdef __aarch64__
    asm volatile("yield");
#else
    __builtin_ia32_pause();
#endif
  }

  int count_ = 1;
  int started_ = 1;
  std::mutex owner_;  // a kernel that finds the threads taken runs alone
  std::mutex sleep_;
  std::condition_variable wake_;
  std::atomic<int> asleep_{0};
  std::atomic<bool> out_of_memory_{false};

  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  Share* shares_ = nullptr;
  std::fenv_t environment_;
  alignas(128) std::atomic<uint64_t> kernels_{0};
  alignas(128) std::atomic<int64_t> unfinished_{0};
};

}  // namespace specjax
