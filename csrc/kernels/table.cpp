// Compiled once for each instruction set, with that set's flags.
//
// All that this file includes has internal linkage, and the standard library stays out: the linker
// keeps one copy of a shared inline function, which could be one that the processor cannot run.
#include "kernels.h"
#include "kernels/attention.h"
#include "kernels/rows.h"

namespace baton {

extern const Kernels BATON_ISA_TABLE{
    BATON_ISA_NAME, attend, normalize, activate, rotate, to_halves, all_finite, maximum, exponentiate, next_above,
};

}  // namespace baton
