"""Results as plain text, HTML, Markdown, LaTeX and CSV, with user-supplied labels escaped."""

import csv
import io
import subprocess
import unicodedata
from xml.etree import ElementTree

import pandas as pd
import pytest
import reference
import sample_data
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support import require_tool

from imvpy import compare
from imvpy._reporting.formatting import escape_formula, unescape_formula
from imvpy._reporting.latex import _MATH_COMMANDS, _TEXT_COMMANDS, escape_latex

MARKUP_NAMES = ["<b>a & b</b>", r"\input{x} 5%", "$0-$50 #1_a", "a|b *c* [d](e)", "=1+1"]
Y, OLD, NEW = reference.make_binary_data(200)
MARKUP_RESULT = compare(Y, dict.fromkeys(MARKUP_NAMES, NEW))


def parse_first_column(page):
    rows = list(ElementTree.fromstring(f"<div>{page}</div>").iter("tr"))
    return [row[0].text for row in rows[1:]]


def run_for_headline(cli, *arguments):
    """Return the last paragraph of a command's output, with whitespace normalised."""
    return " ".join(cli(*arguments).out.rpartition("\n\n")[2].split())


def test_repr_shows_estimate_interval_and_notes():
    result = compare(reference.COINS_Y, {"coin": 0.55, "model": reference.COINS_P}, baseline="coin")
    row = repr(result).splitlines()[1]
    assert row.split()[:8] == ["model", "coin", "0.237", "0.069", "to", "0.343", "0.017", "40"]
    assert "(1) Too few events" in repr(result)


def test_repr_shows_significant_digits_of_small_values():
    y = [1] * 20 + [0] * 99_980
    assert "0.000200" in repr(compare(y, {"perfect": [float(value) for value in y]}))


def test_nonzero_confidence_limit_is_not_rounded_to_zero():
    y = sample_data.Y[:100]
    models = {"old": sample_data.OLD[:100], "new": sample_data.NEW[:100]}
    level = 1 - compare(y, models, baseline="old").table["p_value"][0] * 0.99
    result = compare(y, models, baseline="old", confidence_level=level)
    assert -0.0005 < result.table["ci_low"][0] < 0
    assert float(str(result).splitlines()[1].split()[3]) < 0


def test_html_and_markdown_escape_labels():
    assert parse_first_column(MARKUP_RESULT._repr_html_()) == MARKUP_NAMES
    page = MarkdownIt().enable("table").render(MARKUP_RESULT.to_markdown())
    assert parse_first_column(page) == MARKUP_NAMES


def test_latex_compiles_with_labels_intact(tmp_path):
    text = typeset_latex(MARKUP_RESULT.to_latex(), tmp_path)
    # LaTeX draws an underscore as a rule, which pdftotext does not extract.
    assert [
        name for name in MARKUP_NAMES if normalize_glyphs(name.partition("_")[0]) not in text
    ] == []


def test_csv_escapes_spreadsheet_formulas_but_not_negative_numbers(cli):
    pd.DataFrame({"y": Y, "=1+1": OLD, "@new": NEW}).to_csv("p.csv")
    result = cli("compare", "p.csv", "--outcome", "y", "--baseline", "@new", "--format", "csv")
    (row,) = csv.DictReader(io.StringIO(result.out))
    assert (row["model"], row["baseline"]) == ("'=1+1", "'@new")
    assert float(row["imv"]) == pytest.approx(reference.compute_imv(Y, NEW, OLD))


def test_comparison_headline_depends_on_baseline_and_subgroups(cli):
    columns = {"y": sample_data.Y, "site": sample_data.ROWS % 20}
    pd.DataFrame({**columns, **sample_data.MODELS, "twin": sample_data.NEW}).to_csv("p.csv")

    def compare_models(*options):
        return run_for_headline(cli, "compare", "p.csv", "--outcome", "y", "--model", *options)

    assert compare_models("flat,new").startswith("new predicts better than flat (p < 0.001).")
    assert "cannot tell which of new and twin predicts best" in compare_models("new,twin,flat")
    imv = reference.compute_imv(sample_data.Y, sample_data.NEW, 0.5)
    headline = compare_models("new,flat", "--baseline", "previous")
    assert headline.startswith(f"flat predicts worse than new (IMV {imv:.3f},")
    headline = compare_models("new,twin", "--baseline", "new", "--by", "site")
    assert headline.startswith("On all rows: The data cannot tell twin from new")
    assert "differs by site" in compare_models("new", "--by", "site")


def test_attribution_headline_names_significant_features(cli):
    sample_data.FEATURE_FRAME.to_csv("raw.csv")
    headline = run_for_headline(cli, "attribute", "raw.csv", "--outcome", "y")
    assert "The share of a and b is clear of zero" in headline


def typeset_latex(body, directory):
    """Compile `body` with pdflatex and booktabs, and return the PDF's text without whitespace."""
    preamble = r"\documentclass{article}\usepackage{booktabs}\pagestyle{empty}\begin{document}"
    (directory / "t.tex").write_text(f"{preamble}\n{body}\\end{{document}}", encoding="utf-8")
    command = [
        require_tool("pdflatex", program=True),
        "-halt-on-error",
        "-no-shell-escape",
        "t.tex",
    ]
    process = subprocess.run(command, cwd=directory, capture_output=True, errors="replace")
    assert process.returncode == 0, process.stdout[-1000:]
    command = [require_tool("pdftotext", program=True), "-layout", "t.pdf", "-"]
    process = subprocess.run(
        command, cwd=directory, check=True, capture_output=True, encoding="utf-8"
    )
    return normalize_glyphs(process.stdout)


def normalize_glyphs(text):
    """Remove whitespace, and give one code point to glyphs that pdftotext does not distinguish."""
    text = unicodedata.normalize("NFKC", "".join(text.split()))
    return text.replace("\N{INCREMENT}", "Δ").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def test_latex_shows_symbols_greek_letters_and_ligature_sequences(tmp_path):
    labels = ["≥65", "≤ 5 ± 2", "a→b≈∞", "a--b", "a---b", "5''", '"x"', "!`", "?`", "a,,b", "<<a>>"]
    labels += ["αβγδεζηθικλμνξπρστυφχψω", "ΓΔΘΛΞΠΣΥΦΨΩ", "5 µg/m³", "CO₂", "stage Ⅳ", "Zürich"]
    labels += ["\N{MINUS SIGN}1\N{MULTIPLICATION SIGN}2", "1\N{NARROW NO-BREAK SPACE}000"]
    text = typeset_latex(compare(Y, dict.fromkeys(labels, NEW)).to_latex(), tmp_path)
    assert [label for label in labels if normalize_glyphs(label) not in text] == []


def test_latex_compiles_every_mapped_and_western_character(tmp_path):
    characters = [*_MATH_COMMANDS, *_TEXT_COMMANDS, *map(chr, range(0xA0, 0x100))]
    characters += [*"άέήίόύώϊΐΆ€‰™…†•—“”℃łőšžğ", "x\u0304", "β\u0302", "e\u0301", "\u2126"]
    typeset_latex(escape_latex(" ".join(characters)), tmp_path)


@given(st.text("'=+-@ \ta1"))
def test_formula_escaping_is_reversible(label):
    assert unescape_formula(escape_formula(label)) == label
