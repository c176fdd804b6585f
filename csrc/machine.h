// The instruction set and threads that a backend computes with.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "thread_pool.h"

namespace baton {

// Those that this build has and this processor runs, fastest first.
std::vector<std::string> instruction_sets();

struct Machine {
  Machine(const std::string& name, int threads);

  const Kernels& kernels;
  const MatrixKernels& matrix_kernels;
  ThreadPool pool;
};

// Entry points check their arguments with this. It reaches Python as ValueError.
inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

}  // namespace baton
