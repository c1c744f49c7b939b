"""The ``imvpy`` entry point. Commands are imported lazily, so ``--help`` does not load NumPy."""

import atexit
import gc
import signal
import sys
from collections.abc import Sequence
from functools import partial
from typing import Annotated

from cyclopts import App, Parameter

from imvpy import __version__
from imvpy._cli.options import AttributeOptions, CompareOptions, EvaluateOptions, ItemsOptions
lazy from imvpy._cli.attribute_command import attribute_features
lazy from imvpy._cli.compare_command import compare_predictions
lazy from imvpy._cli.evaluate_command import evaluate_models
lazy from imvpy._cli.items_command import compare_item_models
lazy from imvpy._cli.runner import run_command

_GC_THRESHOLD = 200_000
# Exposes each field of an options class as a top-level option, without an "options." prefix.
_FLATTENED = Parameter(name="*")

app = App(
    name="imvpy",
    version=__version__,
    help="The InterModel Vigorish (IMV): how much better one model predicts than another.",
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
)


@app.command(name="compare", sort_key=1)
def run_compare(files: list[str], /, *, options: Annotated[CompareOptions, _FLATTENED]) -> None:
    """Compute the IMV of saved predictions, with confidence intervals.

    Each column of probabilities is one model. For a multiclass outcome, each set of columns named
    after the classes is one model.

    Parameters
    ----------
    files
        Input files: delimited text, Excel, Stata, SPSS, SAS, R, Parquet, Feather or JSON Lines.
        Use - for standard input.
    """
    run_command("compare", files, options, partial(compare_predictions, files))


@app.command(name="evaluate", sort_key=2)
def run_evaluate(file: str, /, *, options: Annotated[EvaluateOptions, _FLATTENED]) -> None:
    """Cross-validate models on raw data, and compare them.

    Parameters
    ----------
    file
        Input file with the features and the outcome. Use - for standard input.
    """
    run_command("evaluate", [file], options, partial(evaluate_models, file))


@app.command(name="attribute", sort_key=3)
def run_attribute(file: str, /, *, options: Annotated[AttributeOptions, _FLATTENED]) -> None:
    """Rank features by their Shapley contribution to a model's IMV.

    Parameters
    ----------
    file
        Input file with the features and the outcome. Use - for standard input.
    """
    run_command("attribute", [file], options, partial(attribute_features, file))


@app.command(name="items", sort_key=4)
def run_items(file: str, /, *, options: Annotated[ItemsOptions | None, _FLATTENED] = None) -> None:
    """Compare item-response models on held-out responses.

    Parameters
    ----------
    file
        Input file in long format (columns id, item and resp) or wide format (one row per person
        and one column per item).
    """
    options = options or ItemsOptions()
    run_command("items", [file], options, partial(compare_item_models, file))


def _reduce_garbage_collection() -> None:
    """Collect less often, and not at exit.

    Importing pandas and SciPy creates many long-lived objects. Scanning them would take a fifth of
    a short run.
    """
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)


def _exit_on_signal(signal_number: int, _frame: object) -> None:
    """Raise `SystemExit`, so that unwinding stops the workers and removes temporary files."""
    print("imvpy: interrupted.", file=sys.stderr)
    sys.exit(128 + signal_number)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line with `arguments`, or with ``sys.argv`` if they are None."""
    if arguments is None:
        # No other program shares this process, so process-wide settings may be changed.
        _reduce_garbage_collection()
        arguments = sys.argv[1:]

    previous_handler = signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        command, bound, _ = app.parse_args(arguments, print_error=True, exit_on_error=True)
        options = bound.arguments.get("options")
        if options is not None:
            options.option_order = [argument.partition("=")[0] for argument in arguments]
        command(*bound.args, **bound.kwargs)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
