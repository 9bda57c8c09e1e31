"""What an installation holds, and what it promises."""

import inspect
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
import typer

import convforge as cf
from convforge.cli import app

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_name("public.txt")


def signature(function):
    found = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return found.replace(parameters=parameters, return_annotation=found.empty)


def names(module):
    own = (name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__)
    for name in getattr(module, "__all__", None) or sorted(name for name in own if not name.startswith("_")):
        value, title = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from names(value)
        elif inspect.isfunction(value):
            yield f"{title}{signature(value)}"
        elif issubclass(value, torch.nn.Module):  # whose arguments are PyTorch's
            assert issubclass(value, base := getattr(torch.nn, name)) and signature(value) == signature(base)
            yield title
        else:
            yield f"{title}: {', '.join(member for member in dir(value) if not member.startswith('_'))}"


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        words = ("|".join(each.opts + each.secondary_opts) for each in command.params)
        yield " ".join(["convforge", name, *words])


def test_public_names_signatures_and_flags_are_pinned():
    """A line of public.txt may be added, or may gain what is optional. Any other change breaks users' programs."""
    assert [*names(cf), *commands()] == PINNED.read_text().splitlines()


def run(*words, folder):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def bare_environment(folder, without):
    """One that borrows the installed packages, but for those that start with `without`. Returns its site folder."""
    venv.create(folder)
    site = next(folder.glob("lib/*/site-packages"))
    for borrowed in (each for path in sys.path if path.endswith("-packages") for each in Path(path).glob("*")):
        if not borrowed.name.startswith(without) and not (site / borrowed.name).exists():
            (site / borrowed.name).symlink_to(borrowed)
    return site


USE = """import torch, convforge as cf
x = torch.ones(1, 2, 4)
print(cf.conv(x, x, epilogue=torch.neg).item(), "convforge" in torch.compiler.list_backends())
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_runs_outside_the_checkout(source, tmp_path):
    """The wheel goes where there is no Triton."""
    copy, folder = tmp_path / "copy", tmp_path / "venv"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    site = bare_environment(folder, ("convforge", "__editable__", "__pycache__") + ("triton",) * (source == "wheel"))
    pip, offline = (folder / "bin/python", "-m", "pip"), ("--no-deps", "--no-index", "--no-build-isolation")
    if source == "wheel":
        run(*pip, "wheel", *offline, copy, folder=tmp_path)
        (target,) = tmp_path.glob("convforge-*-py3-none-any.whl")
    else:
        for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test"]):
            run("git", *words, folder=copy)
        target = f"git+{copy.as_uri()}"
    run(*pip, "install", *offline, target, folder=tmp_path)
    shutil.rmtree(copy)

    device = ("--device", "cpu") * (source == "wheel")
    assert run(folder / "bin/convforge", "run", "-n", "1", *device, folder=tmp_path).count("verified against") == 3
    assert run(folder / "bin/python", "-c", USE, folder=tmp_path) == "-8.0 True\n"
    assert all((site / "convforge" / name).exists() for name in ("py.typed", "conv-benchmark.csv"))
