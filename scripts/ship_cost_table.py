"""Turns a profile into a built-in cost table: python scripts/ship_cost_table.py PROFILE"""

import json
import sys
from pathlib import Path

from meshplan.models.catalogue.cost_tables import BUILTIN_FOLDER
from meshplan.planner.calibration.screening import screened
from meshplan.planner.calibration.sources.profiles import read_profile


def main(profile: Path) -> None:
    (measured,) = read_profile(profile)
    if measured.card is None:
        sys.exit("only a GPU's profile can ship")
    checked = [screened(measured.card, measurement) for measurement in measured.measurements]
    for measurement in checked:
        if measurement.set_aside:
            print(f"left out {measurement.subject}: {measurement.set_aside}")
    kept = sorted((it for it in checked if not it.set_aside), key=lambda it: it.subject)
    about = {
        "device": kept[0].device,
        "measured_on": kept[0].measured_at and kept[0].measured_at.date().isoformat(),
        "software": kept[0].software,
        "columns": ["op", "dtype", "shape", "time_us", "spread_us"],
    }
    rows = [json.dumps([it.op, it.dtype, it.shape, it.time_us, it.spread_us], separators=(",", ":")) for it in kept]
    path = BUILTIN_FOLDER / f"{measured.gpu}.json"
    path.write_text(f'{{"about": {json.dumps(about)},\n"rows": [\n' + ",\n".join(rows) + "\n]}\n")
    print(f"{len(rows)} measurements in {path.name}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
