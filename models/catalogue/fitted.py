"""What `scripts/fit_constants.py` learnt from the built-in measured runs."""

import json
from pathlib import Path

from ..workload.constants import Constants, Validated
from ..workload.site_spread import SiteSpread

FITTED_PATH = Path(__file__).parent / "data" / "constants.json"
VALIDATED_PATH = FITTED_PATH.with_name("validated.json")

DEFAULT_CONSTANTS = Constants(**json.loads(FITTED_PATH.read_bytes()))
_REPORT = json.loads(VALIDATED_PATH.read_bytes())  # it also has the scores that the docs quote
VALIDATED = Validated(SiteSpread(**_REPORT["sites"]), _REPORT["seen"], _REPORT["largest"])
