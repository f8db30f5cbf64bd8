"""What all figures share. A figure is a set of panels, each its own image, so that a page can wrap them on a phone."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator
from PIL import Image

from fedflower.base.text import printable

INK, MUTED, RULE = "#1d2733", "#5b6775", "#e3e7ec"
BLUE, ORANGE = "#1f5fa8", "#d9641e"
# Told apart under the common colour blindnesses.
_PALETTE = (BLUE, ORANGE, "#169c78", "#b8559b", "#56b4e9", "#c9a100", "#4d4d4d")
_WIDTH, _HEIGHT, _LEGEND_ROW, _DPI = 4.4, 3.0, 0.2, 170
_LINE_CHARACTERS = 54
_SHEET_COLUMNS = 3
MOST_PANELS = 24

# A name in a script that the font lacks is drawn as boxes. A warning per letter would bury the run's own output.
warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from")


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    panels: Sequence[bytes]
    """As PNG. A chart keeps only its files, since its figures and pixels take far more memory."""
    sheet: bytes = b""
    """All panels in one PNG."""
    pdf: bytes = b""

    @classmethod
    def of(cls, title: str, caption: str, all_axes: Sequence[Axes]) -> "Chart":
        images = [render(axes) for axes in all_axes]
        panels = list(map(png, images))
        return cls(title, caption, panels, png(_sheet(images)) if len(images) > 1 else panels[0], _pdf(all_axes))


def _pdf(all_axes: Sequence[Axes]) -> bytes:
    """A page of vector graphics for each panel. Publishers refuse matplotlib's usual Type 3 fonts."""
    stream = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}), PdfPages(stream, metadata={"CreationDate": None}) as pages:
        for figure in (cast(Figure, axes.figure) for axes in all_axes):
            figure.set_layout_engine("none")  # it was laid out for the PNG
            pages.savefig(figure)
    return stream.getvalue()


def _sheet(panels: Sequence[Image.Image]) -> Image.Image:
    columns = 2 if len(panels) == 4 else min(_SHEET_COLUMNS, len(panels))
    width, height = (max(sizes) for sizes in zip(*(panel.size for panel in panels), strict=True))
    sheet = Image.new("RGB", (columns * width, math.ceil(len(panels) / columns) * height), "white")
    for index, panel in enumerate(panels):
        sheet.paste(panel, (index % columns * width, index // columns * height))
    return sheet


def left_off(panels: int) -> str:
    """For the caption of a chart that would have so many."""
    return f" The first {MOST_PANELS} of {panels:,} panels; the tables have every setting." * (panels > MOST_PANELS)


def new_axes(title: str = "", x_label: str = "", y_label: str = "", height: float = _HEIGHT) -> Axes:
    # Styled one by one: rcParams are global, and the report may be drawn in a thread.
    axes = Figure(figsize=(_WIDTH, height), dpi=_DPI, layout=ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.08)).subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#aab2bc")
    axes.tick_params(labelsize=9, labelcolor=MUTED, color="#aab2bc", length=3)
    axes.grid(color=RULE, linewidth=0.7)
    axes.set_axisbelow(True)
    axes.set_xlabel(x_label, size=9.5, color=INK)
    axes.set_ylabel(y_label, size=9.5, color=INK)
    set_title(axes, title)
    return axes


def set_title(axes: Axes, title: str) -> None:
    axes.set_title(wrapped(title), size=9.5, color=INK, parse_math=False)


def as_percent(axes: Axes, axis: str = "y") -> None:
    scale = axes.yaxis if axis == "y" else axes.xaxis
    scale.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    scale.set_major_formatter(lambda share, _: f"{round(100 * share, 6):g}%")


def as_whole_numbers(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def colours(number: int) -> list[str]:
    if number <= len(_PALETTE):
        return list(_PALETTE[:number])
    return [to_hex(colormaps["viridis"](0.9 * index / (number - 1))) for index in range(number)]


def wrapped(text: str, width: int = _LINE_CHARACTERS) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder="…", break_on_hyphens=False)


def render(axes: Axes) -> Image.Image:
    """Draw the figure, with a legend below the axes, where it hides no data, if anything drawn has a label."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    handles, labels = axes.get_legend_handles_labels()
    if labels:
        labels = [wrapped(label) for label in labels]
        columns = max(1, min(len(labels), 4, (_LINE_CHARACTERS + 8) // (max(map(len, labels)) + 6)))
        lines = sum(label.count("\n") + 1 for label in labels)
        figure.set_figheight(figure.get_figheight() + _LEGEND_ROW * math.ceil(lines / columns))
        legend = figure.legend(
            handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=8.5, labelcolor=INK,
            handlelength=2, handletextpad=0.5, columnspacing=1.2,
        )  # fmt: skip
        for text in legend.get_texts():
            text.set_parse_math(False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba()).convert("RGB")


def png(image: Image.Image) -> bytes:
    stream = io.BytesIO()
    image.save(stream, "PNG", compress_level=4, dpi=(_DPI, _DPI))
    return stream.getvalue()
