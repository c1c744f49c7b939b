"""The HTML report, from Python and as a headless browser renders it."""

import html
import os
import pickle
import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest
import reference
from sample_data import FEATURE_FRAME, NEW, OLD, ROWS, Y
from sklearn.model_selection import KFold
from support import PENGUINS, require_tool

from imvpy import __version__, attribute, compare

MARKUP_NAME = "<img src=x onerror=document.title='ran'>"
# The report's content security policy forbids scripts, so an enclosing page inspects it.
VIEWER_HTML = """<iframe src="out.html" width="400" onload="
  const page = this.contentDocument, images = [...page.images];
  document.body.textContent = [page.title, images.length, images.filter(i => i.naturalWidth).length,
    page.documentElement.scrollWidth <= 400, page.body.innerText].join('@@')"></iframe>"""
BROWSER_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--allow-file-access-from-files",
]


class RenderedPage(NamedTuple):
    title: str
    n_images: int
    n_loaded_images: int
    fits_mobile_width: bool
    text: str


def run_browser(directory, *arguments):
    """Run Chromium with its profile in `directory`, and return its standard output."""
    command = [require_tool("chromium", program=True), *BROWSER_FLAGS]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command += [f"--user-data-dir={directory / 'profile'}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


def render_report(directory):
    """Render `directory`/out.html in Chromium, in a frame 400 pixels wide."""
    viewer_path = directory / "viewer.html"
    viewer_path.write_text(VIEWER_HTML)
    dom = run_browser(directory, "--dump-dom", viewer_path.as_uri())
    title, n_images, n_loaded, fits, text = html.unescape(dom.partition("<body>")[2]).split("@@")
    return RenderedPage(title, int(n_images), int(n_loaded), fits == "true", text)


def test_report_escapes_markup_and_is_self_contained_and_reproducible(cli, tmp_path):
    y, old, new = reference.make_binary_data(500)
    pd.DataFrame({"<b>y": y, "old": old, MARKUP_NAME: new}).to_csv("p.csv")
    options = ["--outcome", "<b>y", "--baseline", "old", "--report", "out.html"]
    result = cli("compare", tmp_path / "p.csv", *options)
    page = render_report(tmp_path)
    assert page.title == "IMV report: <b>y"
    assert page.n_images == page.n_loaded_images == 2
    assert page.fits_mobile_width
    imv_text = f"{reference.compute_imv(y, old, new):.4f}"
    for expected in (MARKUP_NAME, imv_text, "blackjack", f"imvpy {__version__}"):
        assert expected in page.text
    source = Path("out.html").read_text(encoding="utf-8")
    assert not re.search(r'(src|href)="(?!data:)', source)
    assert str(tmp_path) not in source
    recorded_command = re.search(r"^imvpy compare .*", page.text, re.MULTILINE)[0]
    assert cli(*shlex.split(recorded_command)[1:]).out == result.out


@pytest.mark.parametrize(
    ("arguments", "n_images"),
    [
        ("evaluate --outcome species --contrast pairwise --feature body_mass_g", 2),
        ("attribute --outcome sex --drop-missing", 1),
    ],
)
def test_report_of_fitted_models_shows_figures_and_table(cli, tmp_path, arguments, n_images):
    command, *options = arguments.split()
    result = cli(command, PENGUINS, *options, "--report", "out.html")
    page = render_report(tmp_path)
    assert page.n_images == page.n_loaded_images == n_images
    assert page.fits_mobile_width
    assert set(result.out.splitlines()[1].split()) <= set(page.text.split())


def test_to_html_computes_calibration_lazily_from_a_copy(tmp_path, monkeypatch):
    p = NEW.copy()
    with monkeypatch.context() as patch:
        patch.setattr(
            "imvpy._api.batch_scoring.sum_calibration",
            lambda _: pytest.fail("compare() computed calibration eagerly"),
        )
        result = compare(Y, {"a": OLD, "b": p}, by=ROWS % 2)
    page = result.to_html(tmp_path / "r.html")
    assert Path(tmp_path, "r.html").read_text(encoding="utf-8") == page
    assert page.count("<img") == 2
    assert "Which model is best?" in page
    assert "Does the gain differ" in page
    p[:] = 0.5
    assert pickle.loads(pickle.dumps(result)).to_html().count("<img") == page.count("<img")


def test_attribution_report_has_one_figure():
    assert attribute("a + b", FEATURE_FRAME, "y", cv=KFold(3)).to_html().count("<img") == 1


@pytest.mark.parametrize(("n_subgroups", "is_collapsed"), [(15, False), (16, True)])
def test_figure_precedes_table_and_long_table_is_collapsed(n_subgroups, is_collapsed):
    page = compare(Y, {"m": NEW}, by=ROWS % n_subgroups).to_html()
    assert page.index("<img") < page.index("<table")
    assert (f"<summary>Table of {n_subgroups} rows" in page) == is_collapsed
    assert "<script" not in page


def count_printed_pages(directory, page):
    html_path = directory / "out.html"
    pdf_path = directory / "out.pdf"
    html_path.write_text(page, encoding="utf-8")
    run_browser(directory, f"--print-to-pdf={pdf_path}", html_path.as_uri())
    return len(re.findall(rb"/Type /Page\b", pdf_path.read_bytes()))


def test_collapsed_table_prints_on_as_many_pages_as_an_expanded_one(tmp_path):
    years = pd.Series(1900 + ROWS % 100, name="year")
    page = compare(Y, {"old": OLD, "new": NEW}, by=years).to_html()
    n_expanded_pages = count_printed_pages(tmp_path, page.replace("<details", "<details open"))
    assert count_printed_pages(tmp_path, page) == n_expanded_pages > 4
