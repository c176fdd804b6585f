"""Sentence embeddings from a model on the hub, batched across clients. It needs torch and transformers.

baton run examples/embed.py:Embed
curl localhost:8000/predict -d '{"text": "A baton is passed from hand to hand."}'
"""

import torch
from transformers import AutoModel, AutoTokenizer

import baton
from baton.service import InvalidRequest

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Embed(baton.Service):
    max_batch_size = 32
    batch_timeout = 0.005

    def setup(self, device):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModel.from_pretrained(MODEL).to(device)

    def decode_request(self, request):
        if not isinstance(request, dict) or not isinstance(request.get("text"), str):
            raise InvalidRequest("`text` must be a string.", "text")
        return request["text"]

    @torch.inference_mode()
    def predict(self, texts):
        batch = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(self.model.device)
        states = self.model(**batch).last_hidden_state * batch.attention_mask[..., None]
        return torch.nn.functional.normalize(states.sum(dim=1))

    def encode_response(self, vector):
        return {"embedding": vector}
