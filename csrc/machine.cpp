#include "machine.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace baton {

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, neon_kernels;
extern const MatrixKernels portable_matrix_kernels, avx2_matrix_kernels, avx512_matrix_kernels, neon_matrix_kernels;
void amx_multiply(const ProductTask&);

namespace {

struct InstructionSet {
  const char* name;
  const Kernels& kernels;
  MatrixKernels matrix_kernels;
};

// Linux lets a process use the matrix registers only once it has asked.
[[maybe_unused]] bool may_use_amx() {
#if defined(BATON_EMULATE)
  return true;
#elif defined(__x86_64__) && defined(__linux__)
  constexpr int kInt8Bit = 25, kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && d >> kInt8Bit & 1 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<InstructionSet> find_runnable() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // F16C came earlier
#ifdef BATON_EMULATE
  const bool avx512 = avx2;
#else
  [[maybe_unused]] const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                                       __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#endif
#ifdef BATON_HAS_AMX
  if (avx512 && may_use_amx()) {
    found.push_back({"amx", avx512_kernels, avx512_matrix_kernels});
    found.back().matrix_kernels.multiply = amx_multiply;
  }
#endif
#ifdef BATON_HAS_AVX512
  if (avx512) found.push_back({"avx512", avx512_kernels, avx512_matrix_kernels});
#endif
#ifdef BATON_HAS_AVX2
  if (avx2) found.push_back({"avx2", avx2_kernels, avx2_matrix_kernels});
#endif
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back({"neon", neon_kernels, neon_matrix_kernels});
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back({"neon", neon_kernels, neon_matrix_kernels});
#endif
  found.push_back({"portable", portable_kernels, portable_matrix_kernels});
  return found;
}

const std::vector<InstructionSet>& runnable() {
  static const auto& sets = *new std::vector(find_runnable());  // never freed: a step may outlive `main`
  return sets;
}

const InstructionSet& set_named(const std::string& name) {
  for (const InstructionSet& set : runnable()) {
    if (name == set.name) return set;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : runnable()) names.emplace_back(set.name);
  return names;
}

Machine::Machine(const std::string& name, int threads)
    : kernels(set_named(name).kernels), matrix_kernels(set_named(name).matrix_kernels), pool(threads) {}

}  // namespace baton
