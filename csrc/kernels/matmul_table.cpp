// Compiled once for each instruction set, under the rules that table.cpp states.
#include "kernels/matmul.h"
#include "kernels/quantize.h"

namespace baton {

extern const MatrixKernels BATON_ISA_MATRIX_TABLE{prepare, multiply, expand, quantize};

}  // namespace baton
