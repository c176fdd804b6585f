"""Packs what a GPU machine with no network lacks, and installs it there. It needs only the standard library and pip.

    python benchmarks/gpu_kit.py pack [--python 3.12] [--arch x86_64]
    python benchmarks/gpu_kit.py install

The machine must have PyTorch, Triton, transformers, CMake and a C++20 compiler. Its own packages are not changed.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / ".gpu-kit"
SITE = ROOT / "build/gpu-site"  # outside the kit, which therefore stays small
LIMIT_BYTES = 60_000_000
VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct"
THEIRS = {"numpy", "huggingface-hub", "safetensors", "tokenizers"}  # transformers brings these, and pins them
FOR_TESTS = ["pytest", "pytest-asyncio", "pytest-timeout"]


def pip(*arguments: object, **options) -> subprocess.CompletedProcess:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *map(str, arguments), "--quiet"]
    return subprocess.run(command, check=True, **options)


def name_of(requirement: str) -> str:
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def pack(python: str, arch: str) -> None:
    from huggingface_hub import snapshot_download

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"], *FOR_TESTS]
    platforms = [f"manylinux_2_{glibc}_{arch}" for glibc in range(17, 35)] + [f"manylinux2014_{arch}"]
    target = ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={each}" for each in platforms)]
    shutil.rmtree(KIT, ignore_errors=True)
    pip("download", *target, "--dest", KIT / "wheels", *(each for each in wanted if name_of(each) not in THEIRS))
    for wheel in (KIT / "wheels").iterdir():
        if name_of(wheel.name.partition("-")[0]) in THEIRS:
            wheel.unlink()
    files = ["tokenizer.json", "tokenizer_config.json"]
    source = Path(snapshot_download(VOCABULARY, allow_patterns=files))
    (KIT / "vocabulary").mkdir()
    for name in files:
        shutil.copyfile(source / name, KIT / "vocabulary" / name)
    (KIT / "kit.json").write_text(json.dumps({"python": python, "arch": arch}))
    size = sum(path.stat().st_size for path in KIT.rglob("*") if path.is_file())
    if size > LIMIT_BYTES:
        sys.exit(f"{KIT} has {size / 1e6:.0f} MB, more than its limit of {LIMIT_BYTES / 1e6:.0f}")
    print(f"{KIT} has {size / 1e6:.1f} MB, for Python {python} on {arch}")


def install() -> None:
    """Baton is built again each time, which is quick when the core has not changed. SITE must be on PYTHONPATH."""
    if not (KIT / "kit.json").exists():
        sys.exit(f"{KIT} is missing or incomplete; run `make gpu-kit` on a machine with a network")
    packed, here = json.loads((KIT / "kit.json").read_text())["python"], "{}.{}".format(*sys.version_info)
    if packed != here:
        sys.exit(f"the kit is for Python {packed}, and this is {here}; run `make gpu-kit KIT_PYTHON={here}`")
    shutil.rmtree(SITE, ignore_errors=True)
    offline = ["install", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--target", SITE]
    pip(*offline, *sorted((KIT / "wheels").iterdir()))
    pip(*offline, "--no-build-isolation", "--config-settings=build-dir=build/gpu-core", ROOT)
    for name in ("benchmarks", "tests"):  # some libraries install packages of these names, which would hide our folders
        (SITE / name).mkdir(exist_ok=True)
        (SITE / name / "__init__.py").write_text(f"__path__ = [{str(ROOT / name)!r}]\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["pack", "install"])
    parser.add_argument("--python", default="3.12", help="the GPU machine's")
    parser.add_argument("--arch", default="x86_64", help="the GPU machine's")
    given = parser.parse_args()
    try:
        pack(given.python, given.arch) if given.action == "pack" else install()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
