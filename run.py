"""Run imvpy from a clone, with nothing but Python. uv manages the environments under .envs/.

python run.py imvpy ARGUMENTS   the command line
python run.py example NAME      one of examples/*.py
python run.py test              the tests; further arguments go to pytest
python run.py lint              ruff, mypy and the layer check
python run.py docs              build the manual into site/
python run.py benchmark         time against imvpy 1.2.0; further arguments choose rows
python run.py coverage          the interval's coverage study
python run.py torch             add PyTorch, so that its tests and example run too
python run.py catboost          add CatBoost, where it has a wheel, so that its tests run too
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENTS = ROOT / ".envs"
# imvpy 1.2.0 (through pandas 2) and glum have no build for Python 3.15.
RIVAL_PYTHON = "3.14"


def run_command(*command, cwd=ROOT, **options):
    """Run `command`, and exit with its status if it fails."""
    status = subprocess.run(command, cwd=cwd, **options).returncode
    if status:
        sys.exit(status)


def get_executable(environment, name):
    if os.name == "nt":
        return environment / "Scripts" / f"{name}.exe"
    return environment / "bin" / name


def find_uv():
    """Return uv from PATH, or else from .envs/uv, where the first call installs it."""
    environment = ENVIRONMENTS / "uv"
    uv = Path(shutil.which("uv") or get_executable(environment, "uv"))
    if not uv.exists():
        venv.create(environment, clear=True, with_pip=True, symlinks=os.name != "nt")
        pip = [get_executable(environment, "python"), "-m", "pip", "--disable-pip-version-check"]
        run_command(*pip, "install", "--quiet", "uv", stdout=sys.stderr)
    return uv


def create_environment(name, *install_arguments, python=None):
    """Return the interpreter of an environment that satisfies `uv pip install install_arguments`.

    `python` is a version such as "3.14". The default is the running interpreter.
    """
    uv = find_uv()
    version = python or f"{sys.version_info.major}.{sys.version_info.minor}"
    environment = ENVIRONMENTS / f"{name}-{version}"
    interpreter = get_executable(environment, "python")
    if not interpreter.exists():
        print(f"Installing into .envs/{environment.name}; this happens once.", file=sys.stderr)
        base = python or sys.executable
        run_command(uv, "venv", "--quiet", "--clear", "--no-project", "--python", base, environment)
    install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", interpreter]
    run_command(*install, *install_arguments)
    return interpreter


def create_developer_environment(*groups):
    """Return the interpreter that has this checkout, its extras and the dependency `groups`."""
    group_options = [f"--group={group}" for group in groups]
    # CatBoost's source build takes a compiler toolchain and fails slowly without one.
    return create_environment(
        "developer", "--editable", ".[all]", "--only-binary=catboost", *group_options
    )


def main(task="", *arguments):
    if task == "imvpy":
        python = create_environment("user", "--editable", ".[files]")
        run_command(python, "-m", "imvpy", *arguments, cwd=None)
    elif task == "example" and len(arguments) == 1:
        script = ROOT / "examples" / f"{Path(arguments[0]).stem}.py"
        run_command(create_developer_environment("examples"), script, cwd=None)
    elif task == "test":
        python = create_developer_environment("examples", "test")
        run_command(python, "-m", "pytest", "-q", "-n", "auto", *arguments)
    elif task == "lint":
        python = create_developer_environment("lint")
        run_command(python, "-m", "ruff", "check", ".")
        run_command(python, "-m", "ruff", "format", "--check", ".")
        run_command(python, "-m", "mypy")
        run_command(python.with_name("lint-imports"))
    elif task == "docs":
        python = create_developer_environment("docs")
        run_command(python, "-m", "sphinx", "-q", "-W", "-d", "build/docs", "docs", "site")
    elif task == "benchmark":
        python = create_developer_environment("examples", "test")
        run_command(python, "-m", "benchmarks", *arguments)
    elif task == "coverage":
        python = create_developer_environment("examples")
        run_command(python, "-m", "benchmarks.coverage", *arguments)
    elif task in ("torch", "catboost"):
        create_developer_environment(task)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    if sys.version_info < (3, 15):  # noqa: UP036
        sys.exit("imvpy needs Python 3.15 or later.")
    main(*sys.argv[1:])
