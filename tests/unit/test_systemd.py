"""The service that `hecopipe install` writes. systemctl and loginctl are stand-ins."""

import os
import shutil
import subprocess

import pytest

from hecopipe.agent import systemd
from hecopipe.core.errors import HecopipeError, InputError


@pytest.fixture
def calls(tmp_path, monkeypatch):
    for program in ("systemctl", "loginctl"):
        (tmp_path / program).write_text(f'#!/bin/sh\necho {program} "$@" >> "{tmp_path}/calls"\n')
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(systemd, "_is_root", lambda: False)
    return tmp_path / "calls"


def test_a_user_gets_a_service_that_starts_at_boot_and_can_remove_it(calls, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a secret")
    unit = systemd.install(tmp_path / "state")
    assert unit == tmp_path / "systemd/user/hecopipe.service"
    assert f'"join" "--state={tmp_path}/state"' in unit.read_text()
    assert "a secret" not in unit.read_text()
    assert calls.read_text().splitlines()[1:] == [
        "systemctl --user enable hecopipe.service",
        "systemctl --user restart hecopipe.service",
        "loginctl enable-linger",
    ]
    systemd.remove()
    assert not unit.exists() and "disable --now" in calls.read_text()
    with pytest.raises(InputError, match="not installed"):
        systemd.remove()


def test_a_failure_of_systemd_is_passed_on(calls, tmp_path):
    (tmp_path / "loginctl").write_text("#!/bin/sh\necho Access denied >&2; exit 1\n")
    with pytest.raises(HecopipeError, match=r"Access denied.*sudo loginctl"):
        systemd.install(tmp_path)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_reads_an_odd_folder_name_as_text(tmp_path):
    unit = tmp_path / systemd.UNIT
    unit.write_text(systemd.unit_text(tmp_path / 'a "b" 5%z $HOME\\\nUser=nobody'))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and systemd.UNIT not in done.stderr, done.stderr
    assert "\nUser=" not in unit.read_text()
