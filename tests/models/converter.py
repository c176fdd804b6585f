"""Runs llama.cpp's own converter on folders, in one child process, since it brings a `gguf` package of its own.

Only the vocabulary is not the converter's work: it accepts the tokenizers of published models alone.
"""

import json
import subprocess
import sys
from pathlib import Path


def convert(source: Path, files: dict[Path, Path], kind: str = "ALL_F32", vocabulary: bool = True, **options) -> None:
    """`files` has the file to write for each folder. `options` are the converter's, such as fuse_qkv."""
    job = [str(source), {str(folder): str(file) for folder, file in files.items()}, kind, vocabulary, options]
    done = subprocess.run(
        [sys.executable, "-P", __file__, json.dumps(job)], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]


def _add_vocabulary(writer, size: int) -> None:
    from tokenizers.pre_tokenizers import ByteLevel

    tokens = ["<pad>", "<s>", "</s>", *sorted(ByteLevel.alphabet()), "ab"]
    tokens = (tokens + [f"Ġw{index}" for index in range(size)])[:size]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3] * 3 + [1] * (size - 3))
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def _main(source, files, kind, vocabulary, options) -> None:
    sys.path[:0] = [source, f"{source}/gguf-py"]
    sys.dont_write_bytecode = True
    import conversion
    import gguf
    import torch

    for folder, file in files.items():
        config = conversion.ModelBase.load_hparams(Path(folder), False)
        family = conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))
        if family.supports_mtp_export:
            family.no_mtp = not config.get("mtp_num_hidden_layers")
        with torch.inference_mode():
            model = family(Path(folder), gguf.LlamaFileType[kind], Path(file), model_name="random", **options)
            model = getattr(model, "impl", model)
            size = model.hparams["vocab_size"]
            model.set_vocab = lambda model=model, size=size: vocabulary and _add_vocabulary(model.gguf_writer, size)
            model.write()


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
