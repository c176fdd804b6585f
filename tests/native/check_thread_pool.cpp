// Every chunk runs exactly once, and its writes are visible to the caller. Meant for ThreadSanitizer.
#include <chrono>
#include <cstdio>
#include <random>

#include "thread_pool.h"

namespace {

bool hammer(baton::ThreadPool& pool, unsigned seed) {
  std::mt19937 random(seed);
  for (int round = 0; round < 1500; round++) {
    std::vector<int> runs(random() % 40);
    const bool slow = random() % 50 == 0;  // long enough that waiting threads go to sleep
    pool.run(runs.size(), [&](int chunk) {
      if (slow && chunk % 7 == 0) std::this_thread::sleep_for(std::chrono::microseconds(400));
      runs[chunk]++;
    });
    if (runs != std::vector<int>(runs.size(), 1)) return false;
  }
  return true;
}

}  // namespace

int main() {
  for (int threads : {1, 2, 3, 8}) {
    baton::ThreadPool pool(threads);
    bool second_held = false;
    std::thread second_caller([&] { second_held = hammer(pool, 1); });
    const bool first_held = hammer(pool, 2);
    second_caller.join();
    if (!first_held || !second_held) {
      std::printf("%d threads: a chunk was lost or repeated\n", threads);
      return 1;
    }
  }
  std::puts("thread pool: ok");
}
