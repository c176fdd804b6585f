// Prints the limits that benchmarks/kernels.py compares with, with AVX-512 VNNI if it is compiled for that and
// else with AVX2:  roofline THREADS
#include <immintrin.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

#ifdef __AVX512VNNI__
using V = __m512i;
V add_floats(V sum, V x) { return V(_mm512_fmadd_ps(__m512(x), __m512(x), __m512(sum))); }
V add_bytes(V sum, V x) { return _mm512_dpbusd_epi32(sum, x, x); }
#else
using V = __m256i;
V add_floats(V sum, V x) { return V(_mm256_fmadd_ps(__m256(x), __m256(x), __m256(sum))); }
V add_bytes(V sum, V x) { return _mm256_add_epi16(sum, _mm256_maddubs_epi16(x, x)); }
#endif

int threads;

// The highest rate of ten runs in which every thread does `amount` of work.
template <class Work>
double best_rate(double amount, Work work) {
  double best = 0;
  for (int run = 0; run < 10; run++) {
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> running;
      for (int thread = 0; thread < threads; thread++) running.emplace_back(work, thread);
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, amount * threads / elapsed.count());
  }
  return best;
}

double memory_rate() {
  const size_t share = (size_t{1} << 30) / threads / 64 * 64;
  char* data = static_cast<char*>(std::aligned_alloc(2 << 20, 1 << 30));
  madvise(data, 1 << 30, MADV_HUGEPAGE);  // as the weights are
  std::fill_n(data, 1 << 30, 1);
  return best_rate(share, [&](int thread) {
    long seen = 0;
    const size_t half = share / 2 - 4544;  // two streams, out of step, are the fastest way to read
    for (const char *line = &data[thread * share], *end = line + half; line < end; line += 64)
      seen += *line + line[half];
    asm volatile("" : : "r"(seen));
  });
}

// `step` adds `products` multiply-adds to a sum. Twelve sums are enough to hide its latency.
template <V (*step)(V, V)>
double arithmetic_rate(int products) {
  constexpr int kRounds = 4'000'000, kSums = 12;
  return best_rate(double(products) * kRounds * kSums, [](int) {
    V sums[kSums] = {}, operand = {};
    for (int round = 0; round < kRounds; round++) {
#pragma GCC unroll 12
      for (V& sum : sums) {
        asm volatile("" : "+x"(operand), "+x"(sum));
        sum = step(sum, operand);
      }
    }
  });
}

}  // namespace

int main(int count, char** arguments) {
  threads = count > 1 ? std::max(1, std::atoi(arguments[1])) : 1;
  std::printf("{\"memory\": %g, \"float\": %g, \"8-bit\": %g}\n", memory_rate(),
              arithmetic_rate<add_floats>(sizeof(V) / 4), arithmetic_rate<add_bytes>(sizeof(V)));
}
