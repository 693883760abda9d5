"""The generated data sets in ../shared/cases, each of which has its right reading."""

import runpy
import subprocess
from types import SimpleNamespace

from click.testing import CliRunner

from detvis.cli import main
from tests.support import ROOT


def in_this_process(command, **_):
    done = CliRunner().invoke(main, command[1:], catch_exceptions=False)
    return subprocess.CompletedProcess(command, done.exit_code, done.stdout, done.stderr)


def test_every_case_is_read_right_or_refused(shared, tmp_path, monkeypatch):
    fault = runpy.run_path(shared / "tools" / "check_cases.py")["fault"]
    monkeypatch.setitem(fault.__globals__, "subprocess", SimpleNamespace(run=in_this_process))
    monkeypatch.chdir(ROOT)
    cases = sorted(file.parent for file in shared.glob("cases/*/expected.json"))

    faults = {case.name: fault(case, tmp_path / case.name) for case in cases}

    assert len(faults) >= 29
    assert {name: found for name, found in faults.items() if found} == {}
