// Runs numbered chunks on a few threads that share their cores with other processes.
//
// Each thread starts on its own run of chunks, which keeps its reads sequential, and then takes from the
// ends of the others'. The caller waits for chunks, never for threads, so a late thread delays nothing.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace baton {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls work(chunk) once for each chunk in [0, chunks). `work` must not throw.
  template <class Work>
  void run(int chunks, const Work& work) {
    if (chunks <= 1 || size() == 1) {
      for (int chunk = 0; chunk < chunks; chunk++) work(chunk);
      return;
    }
    dispatch(chunks, &work, [](const void* erased, int chunk) { (*static_cast<const Work*>(erased))(chunk); });
  }

  // Calls work(item) once for each item in [0, items), `per_chunk` of them in a chunk.
  template <class Work>
  void run(int items, int per_chunk, const Work& work) {
    run((items + per_chunk - 1) / per_chunk, [&](int chunk) {
      for (int item = chunk * per_chunk; item < items && item < (chunk + 1) * per_chunk; item++) work(item);
    });
  }

 private:
  using Call = void (*)(const void*, int);

  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};  // first unclaimed chunk << 32 | end
  };

  // A condition that is waited for by spinning briefly, then sleeping.
  class Signal {
   public:
    template <class Ready>
    void wait(Ready ready);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable wake_;
  };

  void dispatch(int chunks, const void* work, Call call);
  void drain(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex one_caller_;
  // Read only after claiming a chunk, and rewritten only when every chunk is done.
  alignas(64) const void* work_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint64_t> round_{0};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) Signal started_;
  Signal finished_;
};

}  // namespace baton
