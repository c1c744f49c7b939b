"""Fixtures and settings for all tests."""

import json
from dataclasses import dataclass

import matplotlib
import pytest
from hypothesis import HealthCheck, settings
lazy from matplotlib import pyplot

lazy from imvpy._cli.app import main

matplotlib.use("agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def figure_cleanup():
    """Close all Matplotlib figures after each test."""
    yield
    pyplot.close("all")


@dataclass(frozen=True)
class CommandResult:
    """A command's exit status, standard output and standard error."""

    status: int
    out: str
    err: str


class CommandRunner:
    """Runs the command line in this process, and captures its output."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments):
        status = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as system_exit:
            status = system_exit.code or 0
        captured = self._capsys.readouterr()
        return CommandResult(status, captured.out, captured.err)

    def rows(self, *arguments):
        """Assert that the command succeeds, and return its result table as a list of dicts."""
        result = self(*arguments, "--format", "json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    def error(self, *arguments):
        """Assert that the command fails with exactly one error, and return its standard error."""
        result = self(*arguments)
        assert result.status == 1, result
        assert result.out == "", result
        assert result.err.count("imvpy: error:") == 1, result
        return result.err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """A `CommandRunner`, with an empty temporary directory as the working directory."""
    monkeypatch.chdir(tmp_path)
    return CommandRunner(capsys)
