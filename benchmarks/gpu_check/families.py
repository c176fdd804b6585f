"""Each family against transformers, and its self-check. Nearly all the time is Triton's compiler, so they run apart."""

import multiprocessing
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from baton.backends.host import usable_threads
from tests.models.catalog import FAMILIES

MOST_PROCESSES = 14  # each has a CUDA context


def check(device: str) -> Iterator[dict]:
    """One of each type goes before the variants, which a rehearsal leaves out."""
    first = {model_type: name for name, (model_type, _) in reversed(FAMILIES.items())}.values()
    names = [*first, *(name for name in FAMILIES if name not in first and device != "cpu")]
    count = min(max(usable_threads() - 1, 1), MOST_PROCESSES)
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        for done in as_completed([pool.submit(_check_or_explain, name, device) for name in names]):
            yield done.result()


def _check_or_explain(name: str, device: str) -> dict:
    try:
        return {"name": name, **_check(name, device)}
    except Exception as error:
        traceback.print_exc()
        return {"name": name, "ok": False, "error": repr(error)[:500]}


def _check(name: str, device: str) -> dict:
    from transformers import CONFIG_MAPPING

    from baton.backends.torch import TorchBackend
    from baton.backends.torch.graphs import can_record
    from baton.checkpoints import open_checkpoint
    from baton.models import load_network
    from tests.support.logits import baton_logits, divergence, random_tokens, save_random_model, transformers_logits

    model_type, config = FAMILIES[name]
    if model_type not in CONFIG_MAPPING:
        return {"skipped": f"this transformers has no {model_type}"}
    backend, tokens = TorchBackend(device=device, threads=1), random_tokens(75)
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_model(Path(folder), model_type, **config)
        distance = divergence(transformers_logits(model, tokens), baton_logits(model, tokens, backend))
        network = load_network(open_checkpoint(folder), backend)
    differing = backend.self_check(network)
    limit = 1e-2 if backend.on_gpu and "dtype" in config else 1e-3  # a card rounds activations to the model's type
    facts = {"kl": str(distance) if distance != distance else distance, "graphs": can_record(network)}
    return {"ok": distance < limit and not differing, **facts, "differing": differing}
