"""What a release of Triton that we have not seen must pass. A short script stands in for the self-test."""

import pytest
import torch

from convforge.runtime import vetting


@pytest.fixture
def selftest(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return lambda script: monkeypatch.setattr(vetting, "_SELFTEST", ("-c", script))


def test_a_pass_is_kept(selftest):
    selftest("import os, sys; assert os.environ['CONVFORGE_TRUST_TRITON'] == '1' and sys.argv[-1] == 'cuda:3'")
    assert vetting.fault(3) is None
    selftest("exit(1)")
    assert vetting.fault(3) is None


@pytest.mark.parametrize(("script", "cause"), [("exit('a wrong value')", "wrong"), ("while 1: pass", "did not end")])
def test_a_failure_or_a_hang_is_kept_until_its_report_is_deleted(script, cause, selftest, monkeypatch):
    monkeypatch.setattr(vetting, "_PATIENCE_SECONDS", 3)
    selftest(script)
    assert str(vetting._report()) in vetting.fault(0) and cause in vetting._report().read_text()
    selftest("pass")
    assert vetting.fault(0)
    vetting._report().unlink()
    assert vetting.fault(0) is None


def test_a_cache_that_cannot_be_written_is_no_pass(selftest, tmp_path):
    (tmp_path / "triton").touch()
    selftest("pass")
    assert "cannot be tested" in vetting.fault(0)


def test_the_self_test_can_keep_to_some_kernels(invoke):
    assert "4 cases passed" in invoke("selftest", "--cases", 4, "--kernel", "cpu", "--kernel", "none").stdout
    assert invoke("selftest", "--cases", 4, "--kernel", "none").exit_code == 2
