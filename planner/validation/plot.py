"""Predicted against measured, as an image."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter

from ...models.base.errors import InputError
from .score import Prediction, Quantity, by_source

FORMATS = ("svg", "png", "pdf")
BAND = 1.1
_PANELS: dict[str, tuple[Quantity, ...]] = {
    "Step time, s": ("step_time_s", "compute_time_s"),
    "Peak allocated memory, GiB": ("peak_allocated_gib",),
}
_MARKERS = "os^D"


def image_format(path: Path) -> str:
    if (suffix := path.suffix.lower().removeprefix(".")) not in FORMATS:
        raise InputError("not an image's name", field="--plot", fix=f"End it in .{', .'.join(FORMATS)}.")
    return suffix


def draw(predictions: Sequence[Prediction], path: Path) -> None:
    # Names are users' text, not formulas.
    with matplotlib.rc_context({"text.parse_math": False}):
        image = BytesIO()
        _figure(predictions).savefig(image, format=image_format(path), dpi=110)
    try:
        path.write_bytes(image.getvalue())
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}", file=str(path), fix="Give another --plot.") from None


def _figure(predictions: Sequence[Prediction]) -> Figure:
    figure, handles = Figure(figsize=(11, 4.8), layout="constrained"), {}
    for axes, (title, quantities) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        values = []
        for index, (source, own) in enumerate(by_source(predictions).items()):
            points = [(getattr(each.run.measured, name), getattr(each, name)) for each in own for name in quantities]
            if points := [point for point in points if all(point)]:
                style = {"color": f"C{index % 10}", "marker": _MARKERS[index // 10 % len(_MARKERS)]}
                (handles[source],) = axes.plot(*zip(*points, strict=True), ls="", ms=4, alpha=0.75, **style)
                values += [value for point in points for value in point]
        low, high = min(values, default=1) / 1.3, max(values, default=10) * 1.3
        axes.fill_between([low, high], [low / BAND, high / BAND], [low * BAND, high * BAND], color="0.88", zorder=0)
        axes.set(xscale="log", yscale="log", xlim=(low, high), ylim=(low, high), xlabel="measured", ylabel="predicted")
        axes.set_title(f"{title} (band: {BAND - 1:.0%})")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FormatStrFormatter("%g"))
            axis.set_minor_formatter(FormatStrFormatter("%g") if high / low < 20 else NullFormatter())
    if handles:
        sources = sorted(handles)
        figure.legend([handles[source] for source in sources], sources, loc="outside right center", frameon=False)
    return figure
