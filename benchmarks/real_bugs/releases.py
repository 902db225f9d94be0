"""Runs code on old releases. Each is installed once into a folder that goes in front of this environment."""

import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

CACHE = Path(os.environ.get("STILLSAME_CACHE") or Path.home() / ".cache" / "stillsame").absolute()

_HUB_0 = "huggingface_hub==0.36.2 requests urllib3 certifi charset_normalizer"
_HUB_1 = "huggingface_hub==1.3.5 httpx==0.28.1 httpcore certifi"
PACKAGES = {
    "tf4513": f"transformers==4.51.3 kernels==0.4.4 tokenizers==0.21.4 {_HUB_0}",
    "tf4521": f"transformers==4.52.1 kernels==0.4.4 tokenizers==0.21.4 {_HUB_0}",
    "tf4533": f"transformers==4.53.3 kernels==0.9.0 tokenizers==0.21.4 {_HUB_0}",
    "tf4576": f"transformers==4.57.6 kernels==0.9.0 tokenizers==0.22.2 {_HUB_0}",
    "tf500": f"transformers==5.0.0 kernels==0.10.5 tokenizers==0.22.2 {_HUB_1}",
    "tf530": f"transformers==5.3.0 kernels==0.10.5 tokenizers==0.22.2 {_HUB_1}",
    "peft0151": "peft==0.15.1 accelerate==1.6.0 psutil",
    "peft0160": "peft==0.16.0 accelerate==1.6.0 psutil",
    "onnxscript062": "onnxscript==0.6.2 onnx_ir==0.1.16",
    "ort1201": "onnxruntime==1.20.1",
    "onnxoptimizer042": "onnxoptimizer==0.4.2",
    "onnxslim082": "onnxslim==0.1.82 colorama",
    "onnxslim084": "onnxslim==0.1.84 colorama",
    "gguf0100": "gguf==0.10.0",
    "gguf0162": "gguf==0.16.2",
    "sentencepiece": "sentencepiece==0.2.1",
}
INSTALLED = ""
"""Releases are named by keys of `PACKAGES` with spaces between. No name means those of constraints.txt."""

# No case needs these, and old releases fail on importing them.
_HIDDEN = ("bitsandbytes", "flax", "jax", "keras", "sklearn", "torchao", "triton")
# A step is mostly imports, which go faster with few garbage collections.
_RARELY = 200_000


def inside(releases, function, *arguments, **named):
    """Calls `function` in a new process on these releases, in the current folder."""
    # Forked from a server that has torch loaded, which saves seconds a step.
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.tensor"])
    start = ([*map(_installed, releases.split())], python_with(releases), Path.cwd())
    with ProcessPoolExecutor(1, forks, _enter, start) as process:
        return process.submit(function, *arguments, **named).result()


def python_with(releases):
    """The Python of a virtual environment with these releases in front of this one's packages."""
    folder = Path("environments", "-".join(["with", *releases.split()])).absolute()
    venv.create(folder, symlinks=True)
    start = f"import gc, sys; gc.set_threshold({_RARELY}); sys.modules.update(dict.fromkeys({_HIDDEN}))"
    lines = [start, *map(_installed, releases.split()), *sys.path]
    (next(folder.glob("lib/*/site-packages")) / "releases.pth").write_text("\n".join(lines))
    return str(folder / "bin" / "python")


def _installed(name):
    folder = CACHE / "overlays" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Renamed at the end, so that an install that was cut short is not taken for a whole one.
        with tempfile.TemporaryDirectory(dir=folder.parent) as unfinished:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", Path(unfinished, name), *PACKAGES[name].split()], check=True)
            Path(unfinished, name).rename(folder)
    return str(folder)


def _enter(overlays, python, folder):
    os.chdir(folder)
    gc.set_threshold(_RARELY)
    sys.path[:0], sys.executable = overlays, python
    sys.modules.update({name: None for name in _HIDDEN if name not in sys.modules})
    with Path("log.txt").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
