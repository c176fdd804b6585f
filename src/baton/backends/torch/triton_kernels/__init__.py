"""The GPU's kernels. Nothing is autotuned: a sum's order follows from the model's sizes, never from the batch.

No launch lets the compiler fuse multiplies with adds, which it might do differently for each tile.
"""

from baton.backends.torch.triton_kernels.attention import attend
from baton.backends.torch.triton_kernels.linear import matmul
from baton.backends.torch.triton_kernels.rowwise import activate, norm

__all__ = ["activate", "attend", "matmul", "norm"]
