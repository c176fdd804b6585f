"""MXFP4 in safetensors: presents each NAME_blocks and NAME_scales as one tensor NAME."""

from collections.abc import Mapping

from baton.checkpoints.stored import Stored
from baton.request.errors import SetupError


def present_mxfp4(model: str, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    presented = dict(tensors)
    for name in (name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")):
        if f"{name}_scales" not in tensors:
            raise SetupError(f"{model}: {name}_scales is missing")
        presented[name] = _joined(f"{model}: {name}", presented.pop(f"{name}_blocks"), presented.pop(f"{name}_scales"))
    return presented


def _joined(name: str, values: Stored, scales: Stored) -> Stored:
    from baton.checkpoints.gguf.blocks import mxfp4_blocks

    if (values.format, scales.format) != ("uint8", "uint8") or len(scales.shape) < 2 or 0 in scales.shape:
        raise SetupError(f"{name} is not MXFP4: its scales are {scales.format} of shape {list(scales.shape)}")
    return Stored(
        shape=(*scales.shape[:-1], scales.shape[-1] * 32),
        format="mxfp4",
        raw=lambda: [*values.raw(), *scales.raw()],
        decode=mxfp4_blocks,
        outputs_first=True,
        files=values.files + scales.files,
        block_type="MXFP4",
    )
