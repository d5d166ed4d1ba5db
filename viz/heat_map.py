"""A study of blind transfer as a picture: a heat map for each attack, all on one scale."""

import textwrap
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from skelbbc.core.files import atomic
from skelbbc.viz.documents import TransferDocument
from skelbbc.viz.drawing.colours import heat
from skelbbc.viz.drawing.text import printable
from skelbbc.viz.tables import transfer
from skelbbc.viz.tables.phrases import percent
from skelbbc.viz.tables.words import words

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CELL = 0.62, 0.36  # inches, like the next
_LETTER = 0.085
_DARK = 0.6  # of the scale, from where a cell's text is white


def write_heat_map(path: Path, document: TransferDocument) -> Path:
    """As a PNG. The user's matplotlib settings have no effect."""
    from matplotlib import style  # slow to import
    from matplotlib.figure import Figure

    names = {name: printable(short) for name, short in transfer.short_names(document).items()}
    margin = _LETTER * max(map(len, names.values()))
    width = max(6.0, _CELL[0] * len(document["targets"]) + margin + 1)
    height = _CELL[1] * len(document["surrogates"]) + 0.6 * margin + 1
    title = f"Blind transfer at {printable(transfer.scope(document))}"
    notes = [f"In % of the {words(document).many} that each target had right.", *transfer.mark_notes(document)]
    with style.context(["default", {"text.parse_math": False}]), warnings.catch_warnings(), atomic(path) as partial:
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height * len(document["attacks"]) + 1), layout="constrained")
        for number, attack in enumerate(document["attacks"], 1):
            _draw(figure.add_subplot(len(document["attacks"]), 1, number), document, attack, names)
        figure.suptitle(textwrap.fill(title, int(width / 0.105)), weight="bold", size=11)
        figure.supxlabel("\n".join(notes), size=8)
        figure.savefig(partial, format="png", dpi=150)
    return path


def _draw(axes: "Axes", document: TransferDocument, attack: str, names: dict[str, str]) -> None:
    cells, mean = transfer.matrix(document, attack), document["mean_success"][attack]
    rates = np.array([[cell["success"] for cell in row] for row in cells], dtype=float)
    colours = np.where(np.isnan(rates)[..., None], 255, heat(np.nan_to_num(rates)))
    axes.imshow(colours.astype(np.uint8), aspect="auto")
    for (down, across), value in np.ndenumerate(rates):
        text = transfer.rate(cells[down][across]["success"]) + transfer.MARKS[cells[down][across]["overlap"]]
        axes.text(across, down, text, ha="center", va="center", size=9, color="white" if value > _DARK else "black")
    targets, surrogates = ([names[name] for name in each] for each in (document["targets"], document["surrogates"]))
    axes.set_xticks(range(len(targets)), targets, rotation=35, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(surrogates)), surrogates)
    axes.set(xlabel="Target", ylabel="Surrogate")
    axes.set_title(printable(attack) + f" (mean transfer {percent(mean)})" * (mean is not None), size=10)
