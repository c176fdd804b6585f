// Compiled once for each instruction set, with that set's flags.
//
// All that this file includes has internal linkage, and the standard library stays out: the linker
// keeps one copy of a shared inline function, which could be one that the processor cannot run.
#include "kernels.h"
#include "kernels/attention.h"
#include "kernels/delta_rule.h"
#include "kernels/experts.h"
#include "kernels/low_rank.h"
#include "kernels/rows.h"

namespace baton {

extern const Kernels BATON_ISA_TABLE{
    .attend = attend,
    .merge_attention = merge_attention,
    .finish_attention = finish_attention,
    .delta_rule = delta_rule,
    .add_low_rank = add_low_rank,
    .normalize = normalize,
    .activate = activate,
    .clamped_swiglu = clamped_swiglu,
    .add_scaled = add_scaled,
    .soft_cap = soft_cap,
    .add_products = add_products,
    .rotate = rotate,
    .to_halves = to_halves,
    .all_finite = all_finite,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .next_above = next_above,
};

}  // namespace baton
