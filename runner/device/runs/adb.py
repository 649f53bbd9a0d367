"""One Android device, through the adb client.

This relies on `devices`, `-s`, `push`, `shell` and `get-state` as adb's manual describes them. `shell` joins its
arguments and hands them to the device's sh unescaped, so it is given one command, already quoted.
"""

import os
import shutil
import subprocess
from pathlib import Path

from runner.errors import RunnerError

_QUICK_SECONDS = 60
_SLOWEST_BYTES_PER_SECOND = 1 << 20
_STATUS_MARK = b"\nllama-main-status:"
_NOT_READY = {
    "unauthorized": "has not authorised this computer. Unlock it and accept the USB debugging prompt",
    "offline": "is offline. Plug it in again, or run `adb reconnect`",
    "no permissions": "cannot be opened by this user. Add a udev rule for it, and join the plugdev group",
}


class DeviceError(RunnerError):
    """The phone cannot be used, so no later run can work either."""


class Adb:
    def __init__(self, program: str = "adb", serial: str | None = None) -> None:
        found = shutil.which(program)
        if found is None:
            raise DeviceError(
                f"{program} was not found. Install Android's platform-tools, or give its path with --adb."
            )
        self._program = found
        self.serial = self._pick(serial or os.environ.get("ANDROID_SERIAL"))

    def shell(self, command: str, timeout: float = _QUICK_SECONDS) -> tuple[int, bytes, bytes]:
        """The command's status, stdout and stderr.

        The status is printed after the output, because adb's own cannot tell a failed command from a lost device.
        """
        marked = f"({command}); printf '\\n%s%s' {_STATUS_MARK.decode().strip()} $?"
        done = self._run(["-s", self.serial, "shell", marked], timeout)
        stdout, found, status = done.stdout.rpartition(_STATUS_MARK)
        if not (found and status.strip().isdigit()):
            raise self._lost(done)
        return int(status), stdout, done.stderr

    def output(self, command: str, timeout: float = _QUICK_SECONDS) -> str:
        """The stdout of a command that has to succeed."""
        status, stdout, stderr = self.shell(command, timeout)
        if status:
            raise DeviceError(f"`{command}` failed on {self.serial}: {_last_line(stderr or stdout)}. See --device-dir.")
        return stdout.decode(errors="replace")

    def push(self, file: Path, remote: str) -> None:
        done = self._run(["-s", self.serial, "push", str(file.resolve()), remote], seconds_for(file.stat().st_size))
        if done.returncode:
            raise self._lost(done)

    def _pick(self, serial: str | None) -> str:
        done = self._run(["devices"], _QUICK_SECONDS)
        if done.returncode:
            raise DeviceError(f"`adb devices` failed: {_last_line(done.stderr)}. Try `adb kill-server`.")
        rows = (line.split("\t", 1) for line in done.stdout.decode(errors="replace").splitlines() if "\t" in line)
        states = dict(rows)
        if not states:
            raise DeviceError("No device is connected. Plug one in, with USB debugging turned on.")
        if serial and serial not in states:
            raise DeviceError(f"The device {serial} is not connected. Choose one of {', '.join(states)} with --serial.")
        candidates = [serial] if serial else [name for name in states if states[name] == "device"] or list(states)[:1]
        if len(candidates) > 1:
            raise DeviceError(f"Several devices are connected: {', '.join(candidates)}. Choose one with --serial.")
        if (state := states[candidates[0]]) != "device":
            known = (advice for start, advice in _NOT_READY.items() if state.startswith(start))
            raise DeviceError(
                f"The device {candidates[0]} {next(known, f'is in the state {state}. Boot it to Android')}."
            )
        return candidates[0]

    def _lost(self, done: subprocess.CompletedProcess[bytes]) -> DeviceError:
        if self._run(["-s", self.serial, "get-state"], _QUICK_SECONDS).stdout.strip() != b"device":
            return DeviceError(f"The device {self.serial} was disconnected midway. Plug it in and run this again.")
        return DeviceError(f"adb failed on {self.serial}: {_last_line(done.stderr or done.stdout)}. Run this again.")

    def _run(self, arguments: list[str], timeout: float) -> subprocess.CompletedProcess[bytes]:
        try:
            command = [self._program, *arguments]
            return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            raise DeviceError(f"adb gave no answer in {timeout:.0f} s. Plug the device in again.") from None


def seconds_for(size: int) -> float:
    """A time limit for sending or hashing this many bytes."""
    return _QUICK_SECONDS + size / _SLOWEST_BYTES_PER_SECOND


def _last_line(log: bytes) -> str:
    return log.decode(errors="replace").strip().rpartition("\n")[2][:200].rstrip(".") or "it gave no reason"
