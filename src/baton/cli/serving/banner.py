"""What `baton serve` says of its models once it is ready."""

from collections.abc import Mapping, Sequence

from baton.cli.serving.lineup import ServedModel
from baton.cli.serving.messages import ModelStanding
from baton.request.commands import EngineInfo

_TASKS = {"generate": "", "embed": ", for embeddings", "rerank": ", for reranking"}


def facts_of_one(info: EngineInfo, engines: int, strategy: str) -> dict[str, str]:
    facts = {
        "model": f"{info.model} ({info.weights}){_TASKS[info.task]}",
        "adapters": ", ".join(info.adapters),
        "engine": info.backend if engines == 1 else f"{engines} x ({info.backend}), {strategy}",
        "KV cache": f"{info.kv_tokens:,} tokens{' each' if engines > 1 else ''}" if info.task == "generate" else "",
        "context": f"{info.context:,} tokens",
    }
    return {name: value for name, value in facts.items() if value}


def facts_of_several(
    models: Sequence[ServedModel], standings: Mapping[str, ModelStanding], infos: Mapping[str, EngineInfo]
) -> dict[str, str]:
    lines = []
    for model in models:
        name = f"{model.name} (also {', '.join(model.aliases)})" if model.aliases else model.name
        if info := infos.get(model.name):
            adapters = f", adapters {', '.join(info.adapters)}" if info.adapters else ""
            lines.append(f"{name}: {info.weights}, {info.context:,} tokens{_TASKS[info.task]}{adapters}")
        else:
            lines.append(f"{name}: {'FAILED to load' if standings[model.name].failure else 'loads on first use'}")
    facts = {"models": "\n".join(lines), "engines": "; ".join(dict.fromkeys(info.backend for info in infos.values()))}
    return {name: value for name, value in facts.items() if value}


def first_request(infos: Sequence[EngineInfo]) -> tuple[str, object]:
    """A path and a body. Of a model that is not loaded too little is known, so then it only lists the models."""
    if not infos:
        return "/v1/models", None
    info = infos[0]
    if info.task == "embed":
        return "/v1/embeddings", {"model": info.model, "input": "Hello!"}
    if info.task == "rerank":
        documents = ["Paris is in France.", "Cats purr."]
        return "/v1/rerank", {"model": info.model, "query": "Where is Paris?", "documents": documents}
    limits = {"model": info.model, "max_tokens": min(64, info.context // 2)}
    if "chat_template.jinja" in info.files:
        return "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], **limits}
    return "/v1/completions", {"prompt": "Once upon a time", **limits}
