"""The GPU's kernels. Nothing is autotuned: a sum's order follows from the model's sizes, never from the batch.

No launch lets the compiler fuse multiplies with adds, which it might do differently for each tile.
A mask never has a scalar comparison in it, since Triton's interpreter would give that the wrong type.
"""

from baton.backends.torch.triton_kernels.attention import attend
from baton.backends.torch.triton_kernels.linear import gated_matmul, matmul
from baton.backends.torch.triton_kernels.rowwise import activate, norm
from baton.backends.torch.triton_kernels.sampler import choose

__all__ = ["activate", "attend", "choose", "gated_matmul", "matmul", "norm"]
