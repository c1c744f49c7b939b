"""The timer that long calls show in a terminal."""

import io
import threading
from contextlib import redirect_stderr

import pytest
import reference

from imvpy import compare, cross_compare
from imvpy._progress import show_elapsed_time, show_progress_bar

X, Y = reference.make_feature_data(100, 2)
TIMEOUT_SECONDS = 30


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self._changed = threading.Condition()

    def isatty(self):
        return True

    def write(self, text):
        with self._changed:
            self._changed.notify_all()
            return super().write(text)

    def wait_until_shown(self, text, count=1):
        with self._changed:
            assert self._changed.wait_for(
                lambda: self.getvalue().count(text) >= count, TIMEOUT_SECONDS
            )


@pytest.fixture(autouse=True)
def remove_delays(monkeypatch):
    monkeypatch.setattr("imvpy._progress.DELAY_SECONDS", 0)
    monkeypatch.setattr("imvpy._progress._REFRESH_SECONDS", 0.01)


def test_timer_names_the_innermost_step_and_is_erased():
    with redirect_stderr(Terminal()) as terminal, show_elapsed_time("Computing"):
        with show_elapsed_time("Reading"):
            terminal.wait_until_shown("Reading: ")
        terminal.wait_until_shown("Computing: ", count=2)
    *_, last_line, after_return = terminal.getvalue().split("\r")
    assert last_line.isspace()
    assert not after_return


def test_bar_is_redrawn_while_it_does_not_advance():
    with (
        redirect_stderr(Terminal()) as terminal,
        show_elapsed_time("Computing"),
        show_progress_bar("Fitting", 5, "fit"),
    ):
        terminal.wait_until_shown("0/5", count=3)


def test_compare_shows_the_timer():
    class SlowPredictions:
        def __array__(self, dtype=None, copy=None):
            terminal.wait_until_shown("Scoring: ")
            return 0.3 + 0.4 * Y

    with redirect_stderr(Terminal()) as terminal:
        assert compare(Y, {"m": SlowPredictions()}).table["imv"][0] > 0


def test_nothing_is_shown_in_a_log_or_with_verbose_false(capsys):
    compare(Y, {"m": 0.3 + 0.4 * Y})
    assert not capsys.readouterr().err
    with redirect_stderr(Terminal()) as terminal:
        cross_compare({"m": "a"}, {"a": X[:, 0]}, Y, verbose=False)
    assert not terminal.getvalue()


def test_metrics_count_their_rows_in_a_terminal_only(capsys):
    models = {"a": 0.2 + 0.5 * X[:, 0].clip(0, 1), "b": 0.2 + 0.5 * X[:, 1].clip(0, 1)}
    compare(Y, models).metrics()
    assert not capsys.readouterr().err
    with redirect_stderr(Terminal()) as terminal:
        compare(Y, models).metrics()
    assert "2/2" in terminal.getvalue()
