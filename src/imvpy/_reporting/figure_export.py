"""Serialise figures to image files in memory."""

import io

from matplotlib import rc_context
from matplotlib.figure import Figure

_TRUETYPE_FONT_TYPE = 42


def render_figure(figure: Figure, file_format: str, dpi: float = 300) -> bytes:
    """Return `figure` encoded in `file_format`, such as "png", "pdf" or "svg"."""
    buffer = io.BytesIO()
    # Journals reject the Type 3 fonts that Matplotlib embeds by default.
    with rc_context({"pdf.fonttype": _TRUETYPE_FONT_TYPE}):
        figure.savefig(buffer, format=file_format, dpi=dpi, bbox_inches="tight")
    return buffer.getvalue()
