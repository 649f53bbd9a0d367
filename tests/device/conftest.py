"""The compiled code of the older ExecuTorch releases, from their own wheels. pytest's cache keeps it."""

import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import filelock
import pytest

from runner.device.releases import NEWEST

VERSIONS = {
    "executorch": ("1.0.1", "1.1.0", "1.2.0", "1.3.1", "1.4.1"),
    "pytorch_tokenizers": ("1.0.1", "1.1.0", "1.2.0", "1.3.0", "1.4.1"),
}
# The older kernel libraries also declare their operators to torch, through a function that it has since renamed.
# Nothing here calls them through torch, so it may do nothing.
RENAMED = (
    "_ZNR5torch7Library4_defEON3c1014FunctionSchemaEPNS1_12OperatorNameERKSt6vectorIN2at3TagESaIS8_EENS_17_"
    "RegisterOrVerifyE"
)


def fetch(package, version, folder):
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "-d", scratch]
        if subprocess.run([*pip, f"{package}=={version}"], capture_output=True).returncode:
            pytest.skip(f"pip cannot download {package} {version} for this Python")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(Path(scratch, "files"), [n for n in wheel.namelist() if n.endswith((".so", ".fbs"))])
        Path(scratch, "files", package, "__init__.py").touch()
        Path(scratch, "files").rename(folder)


@pytest.fixture(scope="session")
def wheels(request):
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("cc"):
        pytest.skip("the older wheels are run on x86-64 Linux, with a C compiler")
    folder = request.config.cache.mkdir("older-wheels")
    with filelock.FileLock(folder / "lock"):
        for package, versions in VERSIONS.items():
            for version in versions:
                if not (folder / f"{package}-{version}").exists():
                    fetch(package, version, folder / f"{package}-{version}")
        if not (folder / "renamed.so").exists():
            source = f"void* {RENAMED}(void* library) {{ return library; }}".encode()
            subprocess.run(
                ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "renamed.so"], input=source, check=True
            )
    return folder


@pytest.fixture
def use_release(wheels, monkeypatch):
    """From then on, child processes get that release's runtime and tokenizer. Returns its executorch package."""

    def use(release):
        if release == NEWEST:
            monkeypatch.delenv("PYTHONPATH", raising=False)
            monkeypatch.delenv("LD_PRELOAD", raising=False)
            return None
        folders = [wheels / f"{package}-{versions[release.minor]}" for package, versions in VERSIONS.items()]
        monkeypatch.setenv("PYTHONPATH", ":".join(map(str, folders)))
        monkeypatch.setenv("LD_PRELOAD", str(wheels / "renamed.so"))
        return folders[0] / "executorch"

    return use
