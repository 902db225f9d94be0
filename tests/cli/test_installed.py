"""The command as users get it: from a wheel or a git URL, outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
GPT2 = "hf:distilbert/distilgpt2"


def run(*command, code=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout.strip()


def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", cwd=source)
    (built,) = (source / "dist").glob("*.whl")
    return built


def git_url(source):
    git = (
        "git",
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    )
    for step in (("init",), ("add", "."), ("commit", "-m", "Copy")):
        run(*git, *step, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.hub
@pytest.mark.parametrize("package", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_the_first_comparison_from_an_installed_copy(package, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    source = tmp_path / "source"
    shutil.copytree(ROOT / "src", source / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)

    venv.create("environment", symlinks=os.name != "nt")
    programs = tmp_path / "environment" / ("Scripts" if os.name == "nt" else "bin")
    python = shutil.which("python", path=programs)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package(source))
    # Borrow this environment's torch. A folder named in a .pth file does not bring its editable installs.
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    installed = Path(run(python, "-c", "import stillsame; print(stillsame.__file__)"))
    assert installed.is_relative_to(packages)
    assert installed.with_name("py.typed").exists()
    command = shutil.which("stillsame", path=programs)
    assert "transformer.h.0.mlp.act" in run(
        command, "compare", GPT2, f"{GPT2},activation_function=gelu", code=1
    )
