"""The manual's examples run, and its tables name what the product has."""

import re
import shlex
from pathlib import Path

import pytest

import stillsame
from stillsame.checks import BATTERY
from stillsame.cli.entry import commands

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
EXAMPLES = {
    f"{name}-{number}": code
    for name, text in PAGES.items()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}


@pytest.mark.parametrize("code", EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_runs(code, tmp_path, monkeypatch):
    for extra in re.findall(r"^(?:import|from) (flax|jax|keras|transformers)\b", code, re.MULTILINE):
        pytest.importorskip(extra)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    assert names["stillsame"] is stillsame


def test_every_public_name_and_check_is_documented():
    assert [name for name in stillsame.__all__ if f"`{name}" not in PAGES["library.md"]] == []
    assert [name for name in BATTERY if f"`{name}`" not in PAGES["checks.md"]] == []


def test_every_kind_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    source = source.replace('kind="stable"', "")  # NumPy's sort
    kinds = set(re.findall(r'(?:Cause\(|Harm\(|Variant\(|Slip\(|kind=)\s*"([a-z-]+)"', source))
    assert len(kinds) > 20
    assert [kind for kind in sorted(kinds) if f"`{kind}`" not in PAGES["findings.md"]] == []


def test_the_readme_links_every_page():
    assert [
        name for name in PAGES if name != "README.md" and f"(docs/{name})" not in PAGES["README.md"]
    ] == []


def test_every_option_is_documented():
    manual = "".join(PAGES.values())
    options = [option.opts for command in commands.commands.values() for option in command.params]
    flags = [names for names in options if names[0].startswith("-")]
    assert len(flags) > 20
    assert [
        names for names in flags if not any(re.search(rf"[` ]{name}[` ]", manual) for name in names)
    ] == []


def test_every_command_shown_parses():
    blocks = re.findall(r"```(?:sh|console)\n(.*?)```", "".join(PAGES.values()), re.DOTALL)
    lines = re.findall(r"^(?:\$ )?stillsame (.*)", "".join(blocks), re.MULTILINE)
    assert len(lines) > 20
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        commands.commands[name].make_context(name, arguments)


def test_every_page_that_the_code_names_exists():
    code = [path for folder in ("src", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in code for name in re.findall(r"\bdocs/([\w-]+\.md)", path.read_text())}
    assert named
    assert named <= set(PAGES)


@pytest.mark.hub
@pytest.mark.slow
def test_the_tutorials_models_agree_with_a_fixed_peft():
    pytest.importorskip("peft", minversion="0.16")
    example = ROOT / "examples" / "lora_merge.py"
    stillsame.compare(f"{example}:adapted", f"{example}:merged").assert_same()
