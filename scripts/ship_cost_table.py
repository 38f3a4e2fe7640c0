"""Puts profiles into a GPU's built-in cost table: python scripts/ship_cost_table.py PROFILE...

A profile replaces all rows of the ops that it times, and leaves the others.
"""

import json
import sys
from pathlib import Path

from meshplan.models.catalogue.cost_tables import BUILTIN_FOLDER
from meshplan.planner.calibration.screening import screened
from meshplan.planner.calibration.sources.profiles import read_profile


def ship(profile: Path) -> None:
    (measured,) = read_profile(profile)
    if measured.card is None:
        sys.exit("only a GPU's profile can ship")
    checked = [screened(measured.card, measurement) for measurement in measured.measurements]
    for measurement in checked:
        if measurement.set_aside:
            print(f"left out {measurement.subject}: {measurement.set_aside}")
    kept = sorted((it for it in checked if not it.set_aside), key=lambda it: it.subject)
    ops = {it.op for it in kept}
    path = BUILTIN_FOLDER / f"{measured.gpu}.json"
    old = json.loads(path.read_bytes()) if path.exists() else {"about": {"profiles": []}, "rows": []}
    earlier = [it | {"ops": sorted(set(it["ops"]) - ops)} for it in old["about"]["profiles"]]
    latest = {
        "device": kept[0].device,
        "measured_on": kept[0].measured_at and kept[0].measured_at.date().isoformat(),
        "software": kept[0].software,
        "ops": sorted(ops),
    }
    about = {
        "profiles": [it for it in (*earlier, latest) if it["ops"]],
        "columns": ["op", "dtype", "shape", "time_us", "spread_us"],
    }
    rows = [row for row in old["rows"] if row[0] not in ops]
    rows += [[it.op, it.dtype, it.shape, it.time_us, it.spread_us] for it in kept]
    lines = [json.dumps(row, separators=(",", ":")) for row in sorted(rows, key=lambda row: row[0])]
    path.write_text(f'{{"about": {json.dumps(about)},\n"rows": [\n' + ",\n".join(lines) + "\n]}\n")
    print(f"{len(rows)} measurements in {path.name}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        ship(Path(name))
