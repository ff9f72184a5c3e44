"""The systemd unit that runs a paired device from boot on."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.storage.files import replacing

UNIT = "hecopipe.service"
# What finds the models and the GPU's libraries. A token is left out: every user can read a unit.
_KEPT_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_ENDPOINT",
    "LD_LIBRARY_PATH",
    "CUDA_VISIBLE_DEVICES",
)


def unit_text(state: Path) -> str:
    command = sys.executable, "-m", "hecopipe.cli", "join", f"--state={state}"
    variables = (f"{name}={os.environ[name]}" for name in _KEPT_VARIABLES if name in os.environ)
    lines = [
        "[Unit]",
        "Description=HeCoPipe: this device's part of its cluster",
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        "ExecStart=" + " ".join(_quoted(each).replace("$", "$$") for each in command),
        *(f"Environment={_quoted(each)}" for each in variables),
        "Restart=always",
        "RestartSec=5",
        "# The device was revoked, or its settings are wrong.",
        "RestartPreventExitStatus=2",
        "# The main process ends the others in order, after a checkpoint.",
        "KillMode=mixed",
        "TimeoutStopSec=180",
        "# It also restarts a service that the kernel has killed for memory.",
        "OOMPolicy=continue",
        "NoNewPrivileges=true",
        "",
        "[Install]",
        f"WantedBy={'multi-user' if _is_root() else 'default'}.target",
    ]
    return "\n".join(lines) + "\n"


def install(state: Path) -> Path:
    """Install and start the service: as root for the system, and otherwise for this user."""
    _check_systemd()
    (path := _unit_path()).parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_text(unit_text(state))
    _systemctl("daemon-reload")
    _systemctl("enable", UNIT)
    _systemctl("restart", UNIT)
    if not _is_root():  # or it would run only while the user is logged in
        _run("loginctl", "enable-linger", hint=". Run `sudo loginctl enable-linger $USER`")
    return path


def remove() -> Path:
    _check_systemd()
    if not (path := _unit_path()).exists():
        raise InputError(f"the service is not installed: there is no {path}")
    _systemctl("disable", "--now", UNIT)
    path.unlink()
    _systemctl("daemon-reload")
    return path


def log_command() -> str:
    return f"journalctl {'--unit' if _is_root() else '--user-unit'} hecopipe --follow"


def _quoted(text: str) -> str:
    escapes = {"\\": "\\\\", '"': '\\"', "%": "%%", "\n": "\\n", "\r": "\\r"}
    return f'"{text.translate(str.maketrans(escapes))}"'


def _is_root() -> bool:
    return os.geteuid() == 0


def _unit_path() -> Path:
    config = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
    return (Path("/etc/systemd/system") if _is_root() else config / "systemd/user") / UNIT


def _check_systemd() -> None:
    if not shutil.which("systemctl"):
        raise InputError("this device has no systemd: have `hecopipe join` run at boot another way")


def _systemctl(*arguments: str) -> None:
    _run("systemctl", *(() if _is_root() else ("--user",)), *arguments)


def _run(*command: str, hint: str = "") -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0]
        raise HecopipeError(f"`{' '.join(command)}` failed: {cause}{hint}")
