"""How far each quantization drifts from the float32 `transformers` model, over every position of a text.

python -m benchmarks.drift TEXT_FILE [MODEL]
"""

import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

from baton.backends import create_backend
from tests.support.logits import baton_logits, transformers_logits
from tests.support.models import SMOLLM

text, model = Path(sys.argv[1]).read_text(), sys.argv[2] if sys.argv[2:] else SMOLLM
tokens = AutoTokenizer.from_pretrained(model).encode(" ".join(text.split()))[:512]
reference = torch.from_numpy(transformers_logits(model, tokens)).double().log_softmax(-1)
for quantize in ("none", "int8", "int4"):
    served = torch.from_numpy(baton_logits(model, tokens, create_backend("cpu", quantize))).double().log_softmax(-1)
    divergence = (reference.exp() * (reference - served)).sum(-1).mean()
    agreement = (reference.argmax(-1) == served.argmax(-1)).double().mean()
    print(f"{quantize}: KL {divergence:.2g}, same likeliest token {agreement:.1%}")
