"""``imvpy compare``: streaming, model detection, joins and output files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
from pytest import approx
from support import posix_only

from imvpy import compare

Y, OLD, NEW = reference.make_binary_data(3000)
ROW_INDEX = np.arange(3000)
FRAME = pd.DataFrame(
    {
        "id": ROW_INDEX,
        "y": Y,
        "old": OLD,
        "new": NEW,
        "w": 1.5 + ROW_INDEX % 3,
        "g": ROW_INDEX % 40,
        "s": ROW_INDEX // 1100,
    }
)
CLASS_CODES, _, CLASS_PROBABILITIES = reference.make_multiclass_data(200, 3)
CLASS_LABELS = ["low", "mid", "high"]


def get_imv_by_model(rows):
    return {row["model"]: row["imv"] for row in rows}


@pytest.mark.parametrize("file_name", ["p.csv", "p.parquet"])
@pytest.mark.parametrize("jobs", [1, 2])
def test_streamed_compare_matches_library_with_same_options(cli, file_name, jobs, monkeypatch):
    monkeypatch.setattr("imvpy._io.csv._CELLS_PER_CHUNK", 1)
    monkeypatch.setattr("imvpy._io.arrow._PARQUET_BATCH_ROWS", 1)
    frame = FRAME.assign(new=FRAME["new"].mask(ROW_INDEX == 2500))
    writers = {"p.csv": frame.to_csv, "p.parquet": frame.to_parquet}
    writers[file_name](file_name)
    arguments = "--outcome y --baseline previous --weight w --group g --by s --drop-missing"
    rows = cli.rows(
        "compare", file_name, *arguments.split(), "--confidence-level", 0.9, "--jobs", jobs
    )
    options = {"sample_weight": "w", "groups": "g", "by": "s", "confidence_level": 0.9}
    expected = compare(
        "y", ["old", "new"], data=frame, baseline="previous", missing="drop", **options
    )
    pd.testing.assert_frame_equal(pd.DataFrame(rows), expected.table, check_dtype=False, atol=1e-9)


@pytest.mark.parametrize("row_step", [1, -1])
def test_labels_are_parsed_consistently_across_chunks(cli, row_step, monkeypatch):
    monkeypatch.setattr("imvpy._io.csv._CELLS_PER_CHUNK", 1)
    codes = np.where(ROW_INDEX < 2900, np.resize(["01", "02", "10"], 3000), "2A")
    FRAME.assign(g=codes, s=codes)[::row_step].to_csv("p.csv")
    command = ("compare", "p.csv", "--outcome", "y", "--model", "new")
    assert "Groups: 4\n" in cli(*command, "--group", "g").out
    row_counts = {str(row["subgroup"]): row["n"] for row in cli.rows(*command, "--by", "s")}
    assert row_counts == pd.Series(codes).value_counts().to_dict()


def test_two_spellings_of_a_number_in_different_chunks_are_rejected(cli, monkeypatch):
    monkeypatch.setattr("imvpy._io.csv._CELLS_PER_CHUNK", 1)
    FRAME.assign(s=np.repeat(["1.1", "1.10"], 1500)).to_csv("p.csv")
    stderr = cli.error("compare", "p.csv", "--outcome", "y", "--by", "s")
    assert "row 1502, column 's': '1.10' and '1.1'" in stderr


def test_date_and_timestamp_partitions_give_one_subgroup(cli):
    Path("parts").mkdir()
    day = pd.Timestamp("2024-01-01")
    for part_index, stored_day in enumerate([day, day.date()]):
        FRAME.assign(s=stored_day, id=ROW_INDEX + 3000 * part_index).to_parquet(
            f"parts/{part_index}.parquet"
        )
    (row,) = cli.rows("compare", "parts", "--outcome", "y", "--model", "new", "--by", "s")
    assert (row["subgroup"], row["n"]) == ("2024-01-01", 6000)


def test_result_goes_to_stdout_and_messages_to_stderr(cli):
    FRAME.to_csv("p.csv")
    result = cli("compare", "p.csv", "--outcome", "y")
    assert "Probability columns in p.csv: 'old', 'new'." in result.err
    assert f"{reference.compute_imv(Y, Y.mean(), NEW):.4f}" in result.out
    assert "cents on the dollar" in " ".join(result.out.split())
    for output_format, prefix in {"markdown": "| model", "latex": "\\begin{tabular}"}.items():
        assert cli("compare", "p.csv", "--outcome", "y", "--format", output_format).out.startswith(
            prefix
        )


def test_undefined_imv_is_json_null_with_a_note(cli):
    FRAME.assign(new=np.where(Y, 0.01, 0.99)).to_csv("p.csv")
    (row,) = cli.rows("compare", "p.csv", "--outcome", "y", "--model", "new")
    assert row["imv"] is None
    assert "--positive" in row["note"]


def test_model_option_selects_logit_columns(cli):
    FRAME.assign(old=np.log(OLD / (1 - OLD)), new=np.log(NEW / (1 - NEW))).to_csv("p.csv")
    for model_arguments in (["old,new"], ["new"], ["NEW", "--model", "old"]):
        options = ["--outcome", "y", "--logits", "--baseline", "old", "--model", *model_arguments]
        assert cli.rows("compare", "p.csv", *options)[0]["imv"] == approx(
            reference.compute_imv(Y, OLD, NEW)
        )


def test_numbered_columns_are_one_model_only_if_they_sum_to_one(cli):
    pd.DataFrame({"y": Y, "p0": OLD, "p1": NEW}).to_csv("two.csv")
    pd.DataFrame({"y": Y, "p0": 1 - NEW, "p1": NEW}).to_csv("one.csv")
    old_imv = reference.compute_imv(Y, Y.mean(), OLD)
    new_imv = reference.compute_imv(Y, Y.mean(), NEW)
    assert get_imv_by_model(cli.rows("compare", "two.csv", "--outcome", "y")) == approx(
        {"p0": old_imv, "p1": new_imv}
    )
    assert get_imv_by_model(cli.rows("compare", "one.csv", "--outcome", "y")) == approx(
        {"one": new_imv}
    )


def test_text_outcome_requires_positive_option(cli):
    FRAME.assign(y=np.where(Y, "ill", "well")).to_csv("p.csv")
    assert "--positive" in cli.error("compare", "p.csv", "--outcome", "y")
    rows = cli.rows("compare", "p.csv", "--outcome", "y", "--positive", "Ill")
    assert rows[1]["imv"] == approx(reference.compute_imv(Y, Y.mean(), NEW))


def compute_threshold_imvs():
    contrasts = reference.iter_contrasts(CLASS_CODES, CLASS_PROBABILITIES, "threshold")
    return [reference.compute_imv(y, y.mean(), p) for _, y, p in contrasts]


@pytest.mark.parametrize("pattern", ["{}", ".pred_{}", "P({})", "{}_prob"])
def test_class_columns_are_matched_by_label(cli, pattern):
    frame = pd.DataFrame(
        CLASS_PROBABILITIES, columns=[pattern.format(level) for level in CLASS_LABELS]
    )
    frame.iloc[:, ::-1].assign(y=np.array(CLASS_LABELS)[CLASS_CODES]).to_csv("model.csv")
    options = ["compare", "model.csv", "--outcome", "y", "--contrast", "threshold"]
    assert "--classes" in cli.error(*options)
    assert [row["imv"] for row in cli.rows(*options, "--classes", "low,mid,high")] == approx(
        compute_threshold_imvs()
    )


def test_stata_class_columns_are_matched_by_code(cli):
    frame = pd.DataFrame(CLASS_PROBABILITIES, columns=["pr1", "pr2", "pr3"]).assign(
        y=CLASS_CODES + 1
    )
    frame.to_stata("model.dta", value_labels={"y": dict(enumerate(CLASS_LABELS, 1))})
    rows = cli.rows("compare", "model.dta", "--outcome", "y", "--contrast", "threshold")
    assert [row["imv"] for row in rows] == approx(compute_threshold_imvs())


def test_class_without_a_column_is_rejected(cli):
    frame = pd.DataFrame(CLASS_PROBABILITIES[:, :2], columns=CLASS_LABELS[:2]).assign(
        y=np.array(CLASS_LABELS)[CLASS_CODES]
    )
    frame.to_csv("model.csv")
    assert "none for 'high'" in cli.error("compare", "model.csv", "--outcome", "y")


JOIN_COMMAND = (
    "compare",
    "logit.dta",
    "forest.csv",
    "--id",
    "id",
    "--outcome",
    "y",
    "--baseline",
    "logit",
)


@pytest.fixture
def forest_predictions(cli):
    """Write logit.dta, and return a second model's predictions in another row order."""
    logit_predictions = pd.DataFrame({"id": ROW_INDEX.astype(float), "y": Y, "p": OLD})
    logit_predictions.to_stata("logit.dta", value_labels={"y": {0: "no", 1: "yes"}})
    return pd.DataFrame({"id": ROW_INDEX, "y": Y, "p": NEW}).sample(frac=1, random_state=0)


def test_files_are_joined_on_id_column(cli, forest_predictions):
    for frame in (forest_predictions, forest_predictions.drop(columns="y")):
        frame.to_csv("forest.csv")
        assert get_imv_by_model(cli.rows(*JOIN_COMMAND)) == approx(
            {"forest": reference.compute_imv(Y, OLD, NEW)}
        )
    assert "--id" in cli.error(*JOIN_COMMAND[:3], "--outcome", "y")


@pytest.mark.parametrize(
    ("corrupt_frame", "message"),
    [
        (
            lambda frame: pd.concat([frame, frame.loc[[7]]]),
            "row 3002, column 'id': duplicate ids: 7",
        ),
        (lambda frame: frame.drop([7, 9]), "which forest.csv lacks: 7, 9"),
        (
            lambda frame: frame.assign(y=frame["y"] ^ (frame["id"] == 7)),
            "They differ for the ids 7",
        ),
    ],
)
def test_join_rejects_duplicate_unmatched_or_conflicting_rows(
    cli, forest_predictions, corrupt_frame, message
):
    corrupt_frame(forest_predictions).to_csv("forest.csv")
    assert message in cli.error(*JOIN_COMMAND)


@posix_only
def test_output_path_that_is_an_input_is_rejected(cli):
    FRAME.to_csv("p.html")
    Path("link.png").symlink_to("p.html")
    original_bytes = Path("p.html").read_bytes()
    for output in (["--report", "./p.html"], ["--plot", "link.png"]):
        assert "never overwritten" in cli.error("compare", "p.html", "--outcome", "y", *output)
    assert Path("p.html").read_bytes() == original_bytes


def test_failed_write_preserves_existing_output(cli, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    FRAME.to_csv("p.csv")
    command = ("compare", "p.csv", "--outcome", "y", "--plot", "out.pdf")
    assert cli(*command).status == 0
    original_bytes = Path("out.pdf").read_bytes()
    monkeypatch.setattr("os.replace", raise_disk_full)
    assert "No space" in cli.error(*command, "--baseline", "old")
    assert Path("out.pdf").read_bytes() == original_bytes
    assert original_bytes.startswith(b"%PDF")
    assert sorted(path.name for path in Path().iterdir()) == ["out.pdf", "p.csv"]


@pytest.mark.parametrize("options", [[], ["--drop-missing"], ["--by", "s"]])
def test_infinite_follow_up_is_beyond_the_horizon(cli, options):
    arguments = ["--outcome", "y", "--model", "new", "--follow-up", "t", "--horizon", 5, *options]
    results = []
    for last_time in (1000, np.inf):
        FRAME.assign(t=np.where(ROW_INDEX % 7, ROW_INDEX % 7, last_time)).to_csv("p.csv")
        results.append(cli.rows("compare", "p.csv", *arguments))
    assert results[1] == results[0]
