// AMX is AVX-512 but for one kernel. Compiled under the rules that table.cpp states.
#include "kernels/matmul_amx.h"

namespace baton {

extern const MatrixKernels avx512_matrix_kernels;

void amx_multiply(const ProductTask& task) {
  with_format(task.format, [&](auto as) {
    if (!multiply_with_amx<as.value>(task)) avx512_matrix_kernels.multiply(task);
  });
}

}  // namespace baton
