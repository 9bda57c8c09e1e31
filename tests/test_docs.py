"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from problems import assert_exact, hooks
from torch._dynamo.backends import registry

import convforge as cf
from convforge.planning import survey
from convforge.planning.program import program_for
from convforge.sampling.samples import TYPES, Sample, integers

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S))


def run_python(page, folder):
    """From a file, since Triton reads a kernel's source."""
    (script := folder / "example.py").write_text(blocks(page, "python"), "utf-8")
    return runpy.run_path(str(script))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples(page, tmp_path, fastest, monkeypatch):
    monkeypatch.setitem(registry._COMPILER_FNS, "convforge", cf.nn.backend)  # as an installation's entry point does
    monkeypatch.setitem(registry._BACKENDS, "convforge", None)
    found = run_python(page, tmp_path)
    assert all(value.isfinite().all() for value in found.values() if isinstance(value, torch.Tensor))


@pytest.mark.parametrize(
    "line", [line for page in PAGES for line in re.findall("(?m)^convforge .*", blocks(page, "sh"))]
)
def test_commands(line, invoke, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.log").write_text("MIOpenDriver conv -n 2 -c 4 -H 8 -W 8 -k 4 -F 1\n")
    result = invoke(*shlex.split(line, comments=True)[1:])
    assert result.exit_code == 0, result.output


def test_the_sample_list_is_read(command):
    assert '"input": [56, 56]' in command("list", "-", input=blocks("command-line", "csv")).stdout


def test_the_new_family_is_exact_with_any_fusion(device, tmp_path, monkeypatch):
    offers = run_python("adding-a-family", tmp_path)["offers"]
    monkeypatch.setattr(survey, "families", lambda kind, device: (offers,))
    for seed, dtype in enumerate(TYPES):
        args = (integers((2, 2, 150), dtype, device), integers((6, 1, 4), dtype, device))
        sample = Sample("conv", args, {"padding": [(3, 1)], "groups": 2})
        more = hooks(sample, seed)
        assert_exact(sample.plan(kernel="fir", **more)(), sample.reference(**more))
    program_for.cache_clear()


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            headings = re.findall("(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings]
