"""Whether a file lies on a network file system, and whether locks hold there. Only Linux tells."""

import os
import re
from pathlib import Path
from typing import NamedTuple

MOUNTS = Path("/proc/self/mounts")
# Any FUSE file system counts too, since most are remote and their type does not say.
_NETWORK_TYPES = re.compile(
    r"nfs.*|lustre|gpfs|beegfs|ceph|wekafs|panfs|cifs|smb.*|afs|9p|virtiofs|ocfs2|gfs2|fuse(\..+)?"
)
_LOCKS_STAY_LOCAL = {"nolock", "local_lock=all", "local_lock=posix", "nobrl"}


class Mount(NamedTuple):
    is_network: bool = False
    locks_reach_others: bool = True  # other machines see this one's locks


def mount_of(path: Path) -> Mount:
    try:
        lines = os.fsdecode(MOUNTS.read_bytes()).split("\n")
    except OSError:
        return Mount()
    real, found, depth = Path(os.path.realpath(path)), Mount(), 0
    for _, escaped, kind, options, *_ in (line.split(" ") for line in lines if line):
        point = Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped))
        if len(point.parts) >= depth and real.is_relative_to(point):  # of two on one point, the later is on top
            is_network, depth = bool(_NETWORK_TYPES.fullmatch(kind)), len(point.parts)
            flags = set(options.split(","))
            stay_local = bool(flags & _LOCKS_STAY_LOCAL) or (kind == "lustre" and "flock" not in flags)
            found = Mount(is_network, not (is_network and stay_local))
    return found
