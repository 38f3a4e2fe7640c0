"""The reports' templates, which share one frame."""

from pathlib import Path
from typing import Any

from mako.lookup import TemplateLookup

from .... import __version__


def render(template: str, **values: Any) -> str:
    folder, escaping = Path(__file__).parent, ["str", "h"]  # `h` escapes every value
    lookup = TemplateLookup([str(folder)], default_filters=escaping, strict_undefined=True, input_encoding="utf-8")
    return lookup.get_template(template).render(version=__version__, **values)
