"""The public contract: default values, docstrings, the version number and lazy imports."""

import inspect
import pydoc
import subprocess
import sys
import typing

import pytest
import yaml
from numpydoc.validate import validate
from support import ROOT

import imvpy

DEFAULTS = yaml.safe_load((ROOT / "config" / "settings.yaml").read_text())["metric"]
CALLABLES_BY_SETTING = {
    "epsilon": ["ll", "vanilla_imv", "compare", "cross_compare", "Accumulator", "imv_scorer"],
    "method": ["get_w", "vanilla_imv", "imv_from_likelihoods"],
    "tolerance": ["get_w", "vanilla_imv", "imv_from_likelihoods"],
    "guess": ["get_w"],
    "bounds": ["get_w"],
    "chance_tolerance_nats": ["get_w"],
}


@pytest.mark.parametrize("setting", sorted(DEFAULTS.keys() | CALLABLES_BY_SETTING.keys()))
def test_signature_defaults_match_settings_file(setting):
    expected = DEFAULTS[setting]
    if setting == "bounds":
        expected = (tuple(expected),)
    for name in CALLABLES_BY_SETTING[setting]:
        assert inspect.signature(getattr(imvpy, name)).parameters[setting].default == expected


def iter_public_names():
    """Yield the dotted name of each public function, class and class member."""
    names = [f"imvpy.{name}" for name in imvpy.__all__ if name != "utils"]
    names += [f"imvpy.utils.{name}" for name in imvpy.utils.__all__]
    for name in names:
        yield name
        value = pydoc.locate(name)
        if isinstance(value, type) and not issubclass(value, Exception):
            for member in list_public_members(value):
                yield f"{name}.{member}"


def list_public_members(public_class):
    """List the public members that a class or one of its bases in this package defines."""
    members = set()
    for base in public_class.__mro__:
        if base.__module__.startswith("imvpy"):
            members.update(vars(base))
    # scikit-learn generates the set_..._request methods.
    return sorted(member for member in members if not member.startswith(("_", "set_")))


@pytest.mark.parametrize("name", list(iter_public_names()))
def test_public_object_has_complete_documentation(name):
    value = pydoc.locate(name)
    is_exception = isinstance(value, type) and issubclass(value, Exception)
    is_class_member = isinstance(pydoc.locate(name.rpartition(".")[0]), type)
    # A summary starts on the line of the opening quotes, and needs no extended summary.
    ignored_checks = {"GL01", "GL02", "ES01"}
    if is_class_member or is_exception:
        # These need no See Also or Examples section.
        ignored_checks |= {"SA01", "EX01"}
    else:
        assert f":: {name}\n" in (ROOT / "docs" / "api.md").read_text()

    if is_exception or value in (imvpy.Comparison, imvpy.Attribution, imvpy.Combination):
        # Users do not construct these, so their parameters are undocumented.
        ignored_checks.add("PR01")
    elif isinstance(value, property):
        # A property needs no Returns section, and its summary need not start with a verb.
        ignored_checks |= {"RT01", "SS05"}
    else:
        parameters = inspect.signature(value).parameters.values()
        assert not [item.name for item in parameters if item.annotation is typing.Any]

    errors = validate(name)["errors"]
    assert [(check, message) for check, message in errors if check not in ignored_checks] == []


def test_version_matches_citation_and_changelog():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == imvpy.__version__
    assert f"## {imvpy.__version__}" in (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.parametrize(
    ("code", "unexpected_modules"),
    [
        ("import imvpy; imvpy.ll([1], 0.6)", "scipy pandas sklearn matplotlib narwhals"),
        ("import imvpy._cli.app", "numpy"),
        ("import imvpy; imvpy.compare([1, 0], {'m': 0.6})", "sklearn matplotlib torch dask"),
    ],
)
def test_unused_dependencies_are_not_imported(code, unexpected_modules):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = set(process.stdout.split())
    assert not imported_modules & set(unexpected_modules.split())
