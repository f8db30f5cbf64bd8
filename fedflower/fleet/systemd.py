"""A service as a systemd unit."""

import re
import shlex

from fedflower.fleet.services import Service
from fedflower.fleet.spec import SYSTEMD_STATE_ROOT

# The database, the models and a device's state are for the service's user alone.
_PRIVATE = ("UMask=0077", "StateDirectoryMode=0700")
# "+" runs a program as root, and "-" lets it be missing.
_GPU_FILES = """\
# NoNewPrivileges keeps CUDA from making the GPU's device files after a boot, so they are made here.
ExecStartPre=-+/usr/bin/nvidia-smi -L
ExecStartPre=-+/usr/bin/nvidia-modprobe -u -c 0
"""
_UNIT = """\
[Unit]
Description={description}
Wants=network-online.target
# The SuperLink refuses a device whose clock is more than 5 s ahead.
After=network-online.target time-sync.target
# After a crash, a device's logins are refused for up to 60 s. Never stop trying.
StartLimitIntervalSec=0

[Service]
User={user}
{private}
{folders}
{environment}
{gpu}{command}
# Flower exits with code 0 after some failures.
Restart=always
RestartSec=5
# An app that runs out of memory must not take the service with it.
OOMPolicy=continue
NoNewPrivileges=yes
PrivateTmp=yes
ProtectSystem=full

[Install]
WantedBy=multi-user.target
"""


def render_unit(service: Service, user: str) -> str:
    # WorkingDirectory takes the rest of its line, and no quotes.
    folders = [f"WorkingDirectory={_escape_specifiers(str(service.working_dir))}"]
    if service.working_dir.is_relative_to(SYSTEMD_STATE_ROOT):
        folders.append(f"StateDirectory={_quote(str(service.working_dir.relative_to(SYSTEMD_STATE_ROOT)))}")
    return _UNIT.format(
        description=service.description,
        user=user,
        private="\n".join(_PRIVATE),
        folders="\n".join(folders),
        environment="\n".join(render_variable(key, value) for key, value in service.environment.items()),
        gpu=_GPU_FILES if service.may_use_gpu else "",
        command=_exec_start(service.command),
    )


def with_private_state(unit: str) -> str:
    """Adds the settings that the units of earlier releases lack."""
    missing = "".join(f"{line}\n" for line in _PRIVATE if not read_setting(unit, line.partition("=")[0]))
    return unit.replace("[Service]\n", f"[Service]\n{missing}", 1)


def with_command(unit: str, command: list[str], may_use_gpu: bool = False) -> str:
    gpu = _GPU_FILES if may_use_gpu and "nvidia-modprobe" not in unit else ""
    return re.sub(r"^ExecStart=(.*\\\n)*.*", lambda _: gpu + _exec_start(command), unit, count=1, flags=re.MULTILINE)


def read_setting(unit: str, key: str) -> list[str]:
    """The words of a setting, in a unit that `render_unit` wrote."""
    values = re.findall(rf"^{key}=(.*)$", unit.replace("\\\n", " "), re.MULTILINE)
    return [word.replace("%%", "%") for value in values for word in shlex.split(value)]


def render_variable(key: str, value: str) -> str:
    return f"Environment={_quote(f'{key}={value}')}"


def _exec_start(command: list[str]) -> str:
    first_option = next(at for at, word in enumerate(command) if word.startswith("--"))
    words = [_quote(word) for word in command]
    return "ExecStart=" + " \\\n    ".join([" ".join(words[:first_option]), *words[first_option:]])


def _quote(word: str) -> str:
    # Single quotes, backslashes and `$` were refused when the fleet was described.
    return word if re.fullmatch(r"[\w./:=-]+", word, re.ASCII) else f"'{_escape_specifiers(word)}'"


def _escape_specifiers(text: str) -> str:
    return text.replace("%", "%%")
