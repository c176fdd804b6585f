#include "machine.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace baton {

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, neon_kernels;
extern const MatrixKernels portable_matrix_kernels, avx2_matrix_kernels, avx512_matrix_kernels, neon_matrix_kernels;

namespace {

struct InstructionSet {
  const Kernels* kernels;
  const MatrixKernels* matrix_kernels;
};

std::vector<InstructionSet> runnable() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // F16C came earlier
#ifdef BATON_EMULATE
  const bool avx512 = avx2;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
#endif
  if (avx512) found.push_back({&avx512_kernels, &avx512_matrix_kernels});
  if (avx2) found.push_back({&avx2_kernels, &avx2_matrix_kernels});
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back({&neon_kernels, &neon_matrix_kernels});
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back({&neon_kernels, &neon_matrix_kernels});
#endif
  found.push_back({&portable_kernels, &portable_matrix_kernels});
  return found;
}

InstructionSet set_named(const std::string& name) {
  for (InstructionSet set : runnable()) {
    if (name == set.kernels->name) return set;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (InstructionSet set : runnable()) names.emplace_back(set.kernels->name);
  return names;
}

Machine::Machine(const std::string& instruction_set, int threads)
    : kernels(*set_named(instruction_set).kernels),
      matrix_kernels(*set_named(instruction_set).matrix_kernels),
      pool(threads) {}

}  // namespace baton
