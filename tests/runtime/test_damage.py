import subprocess
import sys

from tests.support import ROOT


def python(*args):
    return subprocess.run([sys.executable, *args], cwd=ROOT, capture_output=True, text=True, timeout=600)


def test_a_damaged_file_runs_or_fails_in_one_line_that_names_it():
    result = python("-m", "tests.runtime.damage", "120")
    assert result.returncode == 0 and "FAULT" not in result.stdout, result.stdout + result.stderr
    assert "ran:" in result.stdout and "refused:" in result.stdout


def test_a_native_crash_is_one_line():
    result = python("-c", "import ctypes, runner.runtime as r; r.report_crashes('m.pte crashed'); ctypes.string_at(8)")
    assert (result.returncode, result.stderr) == (1, "m.pte crashed\n")
