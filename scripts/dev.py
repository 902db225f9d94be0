"""Set up an environment, then run the demo, the tests, the linters or the benchmarks. Needs only Python.

usage: python scripts/dev.py demo
       python scripts/dev.py test [PYTEST ARGUMENTS]
       python scripts/dev.py lint
       python scripts/dev.py bench [NAME [ARGUMENTS]]
       python scripts/dev.py timm [PYTEST ARGUMENTS]
       python scripts/dev.py edge [PYTEST ARGUMENTS]
       python scripts/dev.py llama [PYTEST ARGUMENTS]
       python scripts/dev.py core TORCH_VERSION [PYTEST ARGUMENTS]

`demo` installs only stillsame and transformers, and runs the README's comparison. `test` and `lint` install
everything into .venv. `bench` runs one benchmark, or all. `core` runs the tests that need no extra, on that
version of torch; if this Python has that torch, it is used. `timm` runs the tests that need timm and
torchvision, in a layer on .venv. `edge` runs the tests of LiteRT and ExecuTorch, and `llama` those that need
llama-cpp-python. All environments but .venv are kept under $STILLSAME_CACHE, or else ~/.cache/stillsame.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
import venv
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLDEST_PYTHON = (3, 10)

COMPARISON = ("compare", "hf:distilbert/distilgpt2", "hf:distilbert/distilgpt2,activation_function=gelu")


@dataclass(frozen=True)
class Environment:
    folder: Path
    packages: tuple[str, ...]
    """Arguments for `pip install`."""
    inherits: bool = False
    """It also sees the packages of the Python that runs this script."""

    @property
    def python(self) -> Path:
        return self.folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    def install(self) -> None:
        # The folder counts too: an editable install points at it, and it may have been moved.
        wanted, stamp = hashlib.sha256(os.fsencode(ROOT)), self.folder / "installed.sha256"
        for name in ("pyproject.toml", "constraints.txt"):
            wanted.update((ROOT / name).read_bytes())
        if self.python.exists() and stamp.exists() and stamp.read_text() == wanted.hexdigest():
            return
        if sys.version_info < OLDEST_PYTHON:
            sys.exit(f"error: stillsame needs Python 3.10 or newer, and this is {sys.version.split()[0]}.")
        # With no stamp, an earlier set-up was cut short and may have left no pip.
        if not (self.python.exists() and stamp.exists()):
            self._create()
        print(f"Installing into {self.folder}. The first time takes a few minutes.", file=sys.stderr)
        if self.run("pip", "install", "--quiet", "--no-compile", *self.packages):
            sys.exit("error: pip could not install the dependencies. Its messages above say why.")
        stamp.write_text(wanted.hexdigest())

    def _create(self) -> None:
        try:
            venv.create(self.folder, self.inherits, with_pip=True, symlinks=os.name != "nt")
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(
                f"error: could not create {self.folder} ({error}). On Debian or Ubuntu, install python3-venv."
            )

    def run(self, module: str, *arguments: str) -> int:
        print("$", module, *arguments, file=sys.stderr, flush=True)
        code = subprocess.run([str(self.python), "-m", module, *arguments], cwd=ROOT, check=False).returncode
        return code if code >= 0 else 128 - code  # as a shell reports a signal


FULL = Environment(ROOT / ".venv", ("--constraint", "constraints.txt", "--editable", ".[dev]"))
OTHERS = Path(os.environ.get("STILLSAME_CACHE") or Path.home() / ".cache" / "stillsame").absolute()
# Not the `hf` extra, which adds libraries that this comparison never imports.
DEMO = Environment(OTHERS / "demo", ("--constraint", "constraints.txt", "transformers", "--editable", "."))
# Apart from .venv: one of the tools that it is compared with is a pytest plugin.
BENCH = Environment(OTHERS / "bench", ("--constraint", "constraints.txt", "--editable", ".[bench]"))
# Not constraints.txt: LiteRT's converter needs older releases of some packages in it.
EDGE = Environment(
    OTHERS / "edge",
    (
        *("torch==2.13.0", "ai-edge-litert==2.3.0", "litert-torch==0.10.0", "executorch==1.4.1"),
        *("transformers==5.27.1", "pytest", "pytest-xdist", "--editable", ".[hf,litert,executorch]"),
    ),
)
EDGE_TESTS = ("tests/backends/test_runtimes_contract.py", "tests/exported")
BENCHMARKS = (
    "false_alarms",
    "planted",
    "speed",
    "scaling",
    "black_box",
    "data_files",
    "checkpoints",
    "deployed",
    "real_bugs",
)


def main(arguments: list[str]) -> int:
    # Most installed modules are never imported, so pip compiles none and the rest are cached on first use.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    command, *rest = arguments or [""]
    if command == "core" and rest and re.fullmatch(r"\d+\.\d+\.\d+", rest[0]):
        return core(*rest)
    if command == "edge":
        EDGE.install()
        return test(EDGE, "--numprocesses=0", "-m", "edge and not slow", *EDGE_TESTS, *rest)
    if command == "llama":
        FULL.install()
        os.environ.update(llama_cpp_python(OTHERS / "llama-cpp-python"))
        return test(FULL, "-m", "llama and not slow", "tests/deployed", *rest)
    if command == "timm":
        FULL.install()
        return test(timm_layer(FULL, OTHERS / "timm"), "-m", "timm", *rest)
    if command == "bench" and (not rest or rest[0] in BENCHMARKS):
        return bench(rest)
    if command not in ("demo", "test", "lint") or (rest and command != "test"):
        print(__doc__, file=sys.stderr)
        if command == "core":
            print("error: give torch's version in full, as in: core 2.6.0", file=sys.stderr)
        return 0 if command in ("-h", "--help") else 2
    if command == "demo":
        return demo()
    FULL.install()
    if command == "test":
        return test(FULL, *rest)
    # All three run, so that one pass shows everything there is to mend.
    linters = (("ruff", "check", "."), ("ruff", "format", "--check", "."), ("mypy", "--strict"))
    return max(FULL.run(*linter) for linter in linters)


def demo() -> int:
    DEMO.install()
    code = DEMO.run("stillsame", *COMPARISON)
    if code != 1:
        print(f"error: the two models should differ (exit code 1), but the code was {code}.", file=sys.stderr)
        return code or 1
    print("\nstillsame exited with 1, for `differs`: the right answer for these two.", file=sys.stderr)
    print(f"To try other models: {DEMO.python} -m stillsame --help", file=sys.stderr)
    return 0


def test(environment: Environment, *arguments: str) -> int:
    # One thread a worker, and huge pages: copying weights is mostly page faults otherwise.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    return environment.run(
        "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", *arguments
    )


def bench(arguments: list[str]) -> int:
    BENCH.install()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["PYTHONPATH"] = str(ROOT / "benchmarks")

    def run(name: str, *options: str) -> int:
        environment = timm_layer(BENCH, OTHERS / "bench-timm") if name == "false_alarms" else BENCH
        return environment.run(name, *options)

    return max(run(*chosen) for chosen in ([arguments] if arguments else zip(BENCHMARKS)))


def core(version: str, *arguments: str) -> int:
    folder = OTHERS / f"torch-{version}-python-{sys.version_info[0]}.{sys.version_info[1]}"
    own = own_torch(version)
    # Not constraints.txt, which pins another torch and what goes with that.
    packages = (f"torch=={own or version}", "pytest", "pytest-xdist", "hypothesis", "h5py", "--editable", ".")
    environment = Environment(folder, packages, bool(own))
    environment.install()
    return test(environment, "-m", "not slow and not hub", *arguments)


def timm_layer(base: Environment, folder: Path) -> Environment:
    """Apart from `base`: where transformers finds torchvision, it resizes images with other code."""
    layer = Environment(folder, ("--constraint", "constraints.txt", "--no-deps", "timm", "torchvision"))
    layer.install()
    (site,), (inherited,) = ([*e.folder.glob("[Ll]ib/**/site-packages")][:1] for e in (layer, base))
    lines = [f"import site; site.addsitedir({str(inherited)!r})"]
    (site / "base.pth").write_text(lines[0])
    if subprocess.run(
        [layer.python, "-c", "import torchvision"], capture_output=True, check=False
    ).returncode:
        # Its compiled operators need a torch built for CUDA. timm uses none, so they can stay unregistered.
        lines.append("import sys; sys.modules['torchvision._meta_registrations'] = type(sys)('unused')")
        (site / "base.pth").write_text("\n".join(lines))
    return layer


def llama_cpp_python(folder: Path) -> dict[str, str]:
    """The variables that let .venv import conda-forge's build. PyPI has no wheel."""
    linked = folder / "linked"
    if not linked.exists():
        if shutil.which("micromamba") is None:
            sys.exit(
                "error: this needs micromamba on the PATH, to install llama-cpp-python from conda-forge."
            )
        packages = ("llama-cpp-python=0.3.16", "llama.cpp=*=cpu*", "python=3.11")
        if subprocess.call(
            ["micromamba", "create", "-y", "-q", "-p", folder, "-c", "conda-forge", *packages]
        ):
            sys.exit("error: micromamba could not install llama-cpp-python. Its messages above say why.")
        linked.mkdir()
        for name in ("llama_cpp", "diskcache"):
            (linked / name).symlink_to(folder / "lib" / "python3.11" / "site-packages" / name)
    path = os.pathsep.join([os.environ["PATH"], str(folder / "bin")])
    return {"PYTHONPATH": str(linked), "LLAMA_CPP_LIB_PATH": str(folder / "lib"), "PATH": path}


def own_torch(version: str) -> str | None:
    """This Python's build of that release, such as conda's 2.6.0.post101. A venv cannot pass on its own."""
    try:
        found = metadata.version("torch")
    except metadata.PackageNotFoundError:
        return None
    matches = re.match(rf"{re.escape(version)}(?!\d)", found)
    return found if matches and sys.prefix == sys.base_prefix else None


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
