"""Renders report.html, a self-contained page with no scripts."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
import matplotlib
import matplotlib.colors
from PIL import Image

from keras_advrobust.evaluation import Evaluation
from keras_advrobust.reporting import charts, tables
from keras_advrobust.reporting.tables import Table

_PALETTES = {"scores": "YlGnBu", "differences": "RdBu"}
_MIN_DIFFERENCE_SCALE = 0.05  # so that differences of a point do not look dramatic


def render_report(evaluation: Evaluation, data_name: str) -> str:
    """Returns the report's HTML. For its gallery, this runs the models on a few images."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "data_url": _data_url,
        "jpeg": _encode_jpeg,
        "words": tables.with_spaces,
    }
    return environment.get_template("report.html").render(
        data_name=data_name,
        models=evaluation.models,
        first=tables.first_model(evaluation),
        line_style=charts.line_style,
        shading=_Shading,
        caveats=list(tables.caveats(evaluation)),
        problems=tables.problems(evaluation),
        shifted_sizes=tables.shifted_sizes(evaluation),
        headline=tables.headline(evaluation),
        heat_maps={
            title: tables.heat_maps(evaluation, path)
            for title, path in tables.sweep_paths(evaluation).items()
        },
        curves=charts.against_severity(evaluation) | charts.against_epsilon(evaluation),
        by_epsilon=tables.by_epsilon(evaluation),
        precision_recall=charts.precision_recall(evaluation),
        confusion_matrices=list(tables.confusion_matrices(evaluation)),
        per_class=list(tables.per_class(evaluation)),
        all_metrics=list(tables.all_metrics(evaluation)),
        gallery_note=evaluation.plan.eval_spec.gallery_note,
        gallery=evaluation.draw_gallery(),
    )


def is_report(path: Path) -> bool:
    return b'<footer class="note">Made by keras-advrobust.' in path.read_bytes()


class _Shading:
    """Colours for tables that are read together: those of one palette share a scale."""

    def __init__(self, group: Sequence[Table]) -> None:
        self._scales = {"scores": 1e-6, "differences": _MIN_DIFFERENCE_SCALE}
        for table in group:
            largest = max(abs(entry.heat or 0) for row in table.rows for entry in row.entries)
            self._scales[table.palette] = max(self._scales[table.palette], largest)

    def style(self, table: Table, heat: float) -> str:
        fraction = heat / self._scales[table.palette]
        position = 0.5 + 0.4 * fraction if table.palette == "differences" else 0.85 * fraction
        color = red, green, blue, _ = matplotlib.colormaps[_PALETTES[table.palette]](position)
        ink = "#fff" if 0.3 * red + 0.59 * green + 0.11 * blue < 0.5 else "#111"
        return f"background:{matplotlib.colors.to_hex(color)};color:{ink}"


def _encode_jpeg(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=85, subsampling=0)
    return buffer.getvalue()


def _data_url(content: bytes, image_type: str) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"
