"""The scripts that every launch folder has, and writing a folder to disk."""

import io
import shlex
import zipfile
from collections.abc import Mapping
from pathlib import Path

from ...models.base.arithmetic import ceil_div
from ...models.base.errors import InputError
from .common import Launch
from .seats import SEATS_FILE, HostOrder

SETTINGS_FILE = "your_settings.sh"
DEFAULT_PORT = 29500
_SHEBANG = b"#!"

_ONE_HOST = """\
export NODE_RANK=0 MASTER_ADDR="${MASTER_ADDR:-127.0.0.1}"
"""
_SEVERAL_HOSTS = """\
export NODE_RANK="${{NODE_RANK:-${{SLURM_NODEID:?set NODE_RANK to the number of this host, from 0 to {last}}}}}"
export MASTER_ADDR="${{MASTER_ADDR:?set MASTER_ADDR to the address of host 0}}"
"""
_LAUNCH = """\
#!/usr/bin/env bash
# Starts this host's ranks. Run it once on each host ({hosts} in all), or submit launch.sbatch.
set -euo pipefail
cd "$(dirname "$0")"
source ./environment.sh
source ./{settings_file}

{rendezvous}export MASTER_PORT="${{MASTER_PORT:-{port}}}"

{command}
"""
_SBATCH = """\
#!/usr/bin/env bash
#SBATCH --job-name=meshplan
#SBATCH --nodes={hosts}
{segment}\
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node={gpus_per_host}
#SBATCH --exclusive
# Submit it from this folder, with your site's options: sbatch --partition NAME --time 15 launch.sbatch
set -euo pipefail
{start}\
"""
_IN_ANY_ORDER = """\
MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export MASTER_ADDR
unset NODE_RANK  # each host takes its own from Slurm
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" bash "$SLURM_SUBMIT_DIR/launch.sh"
"""
_IN_NETWORK_ORDER = """\
# Ranks follow the network, as in {seats_file}. Where Slurm knows no topology, they follow the hosts' names.
export HOSTS_FILE="$SLURM_SUBMIT_DIR/hosts-$SLURM_JOB_ID"
# shellcheck disable=SC2016
srun bash -c 'echo "${{SLURM_TOPOLOGY_ADDR:-$SLURMD_NODENAME}} $SLURMD_NODENAME"' | sort -V >"$HOSTS_FILE.topology"
awk 'NR <= {hosts} {{print $2}}' "$HOSTS_FILE.topology" >"$HOSTS_FILE"
MASTER_ADDR="$(sed -n 1p "$HOSTS_FILE")"
export MASTER_ADDR
# shellcheck disable=SC2016
srun --nodes={hosts} --ntasks={hosts} --nodelist="$HOSTS_FILE" \\
    --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" bash -ec '
    line="$(grep -nxF -- "$SLURMD_NODENAME" "$HOSTS_FILE")"
    NODE_RANK="$((${{line%%:*}} - 1))" exec bash "$SLURM_SUBMIT_DIR/launch.sh"'
"""


def launch_scripts(
    launch: Launch, environment: Mapping[str, str], hosts: int, gpus_per_host: int, order: HostOrder | None = None
) -> dict[str, str]:
    variables = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in environment.items())
    settings = "".join(
        f"\n# {setting.meaning}\nexport {setting.name}=${{{setting.name}:-{shlex.quote(setting.default)}}}\n"
        for setting in launch.settings
    )
    return {
        "environment.sh": f"# shellcheck shell=bash\n# What the plan assumes of every rank.\n{variables}",
        SETTINGS_FILE: (
            "# shellcheck shell=bash\n"
            "# YOURS TO SET. The plan depends on none of these. A variable that is set already wins.\n" + settings
        ),
        "launch.sh": _LAUNCH.format(
            hosts=hosts,
            settings_file=SETTINGS_FILE,
            rendezvous=_SEVERAL_HOSTS.format(last=hosts - 1) if hosts > 1 else _ONE_HOST,
            port=DEFAULT_PORT,
            command=launch.command.rstrip(),
        ),
        "launch.sbatch": _sbatch(hosts, gpus_per_host, order),
    } | ({SEATS_FILE: order.table} if order else {})


def _sbatch(hosts: int, gpus_per_host: int, order: HostOrder | None) -> str:
    start = _IN_NETWORK_ORDER.format(hosts=hosts, seats_file=SEATS_FILE) if order else _IN_ANY_ORDER
    segment = ""
    if order and order.rack_hosts:  # Slurm hands out whole segments only
        segment, hosts = f"#SBATCH --segment={order.rack_hosts}\n", ceil_div(hosts, order.rack_hosts) * order.rack_hosts
    return _SBATCH.format(hosts=hosts, segment=segment, gpus_per_host=gpus_per_host, start=start)


def save_folder(files: Mapping[str, str], folder: Path) -> list[Path]:
    """Writes nothing if that would replace other content: users edit these files."""
    contents = {folder / name: text.encode() for name, text in files.items()}
    try:
        for path, content in contents.items():
            if path.exists() and path.read_bytes() != content:
                fix = "Name another folder, or remove that file first."
                raise InputError(f"{path} exists, with other content", field="--dir", fix=fix)
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            path.write_bytes(content)
            if content.startswith(_SHEBANG):
                path.chmod(path.stat().st_mode | 0o111)
    except OSError as error:
        problem = f"cannot write {error.filename or folder}: {error.strerror}"
        raise InputError(problem, field="--dir", fix="Name a folder that you can write to.") from error
    return list(contents)


def zipped(files: Mapping[str, str]) -> bytes:
    with io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, text in files.items():
                entry, content = zipfile.ZipInfo(name), text.encode()
                entry.external_attr = (0o100755 if content.startswith(_SHEBANG) else 0o100644) << 16
                archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()
