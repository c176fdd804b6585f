#include "thread_pool.h"

#include <chrono>
#include <stdexcept>

namespace baton {
namespace {

// Longer than the gaps inside a step, and short enough to leave the core to the front end between steps.
constexpr auto kSpin = std::chrono::microseconds(50);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// The first or last chunk of a range, or -1.
int claim(std::atomic<uint64_t>& range, bool first) {
  uint64_t seen = range.load(std::memory_order_relaxed);
  for (;;) {
    const uint32_t begin = seen >> 32, end = static_cast<uint32_t>(seen);
    if (begin >= end) return -1;
    if (range.compare_exchange_weak(seen, first ? seen + (uint64_t{1} << 32) : seen - 1))
      return first ? begin : end - 1;
  }
}

}  // namespace

template <class Ready>
void ThreadPool::Signal::wait(Ready ready) {
  if (ready()) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 32; i++) {
      if (ready()) return;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex_);
  sleepers_++;
  wake_.wait(lock, ready);
  sleepers_--;
}

void ThreadPool::Signal::notify() {
  if (sleepers_ == 0) return;
  mutex_.lock();  // a counted sleeper is now either inside wait() or past it
  mutex_.unlock();
  wake_.notify_all();
}

ThreadPool::ThreadPool(int threads) {
  if (threads < 1 || threads > 1024) throw std::invalid_argument("threads must be from 1 to 1024");
  shares_ = std::vector<Share>(threads);
  try {
    for (int thread = 1; thread < threads; thread++) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  round_++;
  started_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(int chunks, const void* work, Call call) {
  std::lock_guard lock(one_caller_);
  work_ = work;
  call_ = call;
  unfinished_.store(chunks, std::memory_order_relaxed);
  const auto start = [&](uint64_t thread) { return (thread * chunks + size() - 1) / size(); };
  for (int thread = 0; thread < size(); thread++) {
    shares_[thread].range.store(start(thread) << 32 | start(thread + 1), std::memory_order_release);
  }
  round_++;
  started_.notify();
  drain(0);
  finished_.wait([&] { return unfinished_ == 0; });
}

void ThreadPool::drain(int thread) {
  int done = 0;  // until these are reported, no other round can begin
  for (int offset = 0; offset < size(); offset++) {
    std::atomic<uint64_t>& range = shares_[(thread + offset) % size()].range;
    for (int chunk; (chunk = claim(range, offset == 0)) >= 0; done++) call_(work_, chunk);
  }
  if (done && unfinished_.fetch_sub(done) == done) finished_.notify();
}

void ThreadPool::serve(int thread) {
  for (uint64_t seen = 0;;) {
    started_.wait([&] { return round_ != seen; });
    seen = round_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace baton
