"""`convforge exec`: run a Python program under `enable`, as `python` would run it."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from ..nn import enable


def execute(target: str, arguments: Sequence[str], module: bool, wait: bool, report: bool, save: Path | None) -> None:
    """The report and the list also come if the program fails or exits."""
    save = save and save.absolute()  # the program may change its folder
    sys.argv[:] = [target, *arguments]
    sys.path.insert(0, os.getcwd() if module else str(Path(target).resolve().parent))
    usage, owner = enable(wait=wait), os.getpid()
    try:
        if module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    finally:
        if os.getpid() == owner:  # and not a child that it forked
            if report:
                typer.echo(usage, err=True)
            if save and (usage.taken or usage.declined or not save.exists()):  # a failed start loses no earlier list
                usage.save(save)
