"""`baton models`: see, fetch and remove the models on this disk."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from baton.request.errors import SetupError

app = typer.Typer(no_args_is_help=True, help="List, download and remove models.")

Model = Annotated[str, typer.Argument(help="A name on the hub, such as owner/repo or owner/repo:Q4_K_M.")]


@app.command("list")
def list_models() -> None:
    """Show the downloaded models, and the finished weights that make their next start quick."""
    from baton.backends.cpu.weight_cache import entries
    from baton.checkpoints.downloads import list_downloads
    from baton.checkpoints.progress import size_text

    rows = [(download.name, "download", download.size) for download in list_downloads()]
    for entry in entries():
        quantized = f", {entry.quantize}" if entry.quantize not in ("", "none") else ""
        rows.append((entry.model or "(unreadable)", f"finished weights{quantized}", entry.bytes))
    if not rows:
        print("There are no models on this disk yet. `baton models pull MODEL` downloads one.")
        return
    rows.sort(key=lambda row: row[0].lower())
    total = sum(size for _, _, size in rows)
    table = [("MODEL", "KIND", "SIZE"), *((*row[:2], size_text(row[2])) for row in [*rows, ("total", "", total)])]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, kind, size in table:
        print(f"{name:{widths[0]}}  {kind:{widths[1]}}  {size:>{widths[2]}}")


@app.command()
def pull(model: Model) -> None:
    """Download a model, or what is missing of it, so that it starts without the network."""
    from baton.checkpoints import open_checkpoint
    from baton.checkpoints.progress import size_text
    from baton.models import check_architecture

    checkpoint = open_checkpoint(model, check_architecture)
    check_architecture(checkpoint)
    files = {file for stored in checkpoint.tensors.values() for file in stored.files}
    print(f"{model} is on this disk, with {size_text(sum(file.stat().st_size for file in files))} of weights")


@app.command()
def rm(model: Model) -> None:
    """Remove a model's download and its finished weights. Of a file or folder of your own, only the latter."""
    from baton.backends.cpu.weight_cache import entries
    from baton.checkpoints import open_checkpoint
    from baton.checkpoints.downloads import find_downloads, remove_downloads
    from baton.checkpoints.names import HubName
    from baton.checkpoints.progress import size_text

    cached = entries()
    is_own = not HubName.could_be(model) or Path(model).exists()
    downloads = [] if is_own else find_downloads(model)
    hashes = set()  # the weights may have been finished under another spelling of the name
    for path in [Path(model).expanduser()] if is_own else [download.path for download in downloads]:
        with suppress(SetupError):
            if cached and path.exists():
                hashes.add(open_checkpoint(str(path)).content_hash)
    finished = [entry for entry in cached if entry.model == model or entry.content_hash in hashes]
    if not downloads and not finished:
        raise SetupError(f"nothing of {model} is in the caches; `baton models list` shows what is")
    remove_downloads(downloads)
    for download in downloads:
        print(f"removed {download.name} ({size_text(download.size)})")
    for entry in finished:
        try:
            entry.path.unlink(missing_ok=True)
        except OSError as error:
            raise SetupError(f"cannot remove {entry.path}: {error.strerror}") from None
        print(f"removed the finished weights of {entry.model} ({size_text(entry.bytes)})")
