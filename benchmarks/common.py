"""What the benchmarks share: the data folder, peers' environments and Markdown tables."""

import argparse
import os
import subprocess
import sys
from numbers import Integral, Real
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]
CACHE = ROOT / "build" / "benchmarks"


def data_parser(description):
    """A command-line parser that has the option `--data`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data",
        type=_data_folder,
        default=os.environ.get("LABELSHIFT_DATA", str(ROOT.parent / "shared" / "data")),
        help="the folder of real data sets (default: LABELSHIFT_DATA)",
    )
    return parser


def _data_folder(text):
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder; set --data or LABELSHIFT_DATA")
    return Path(text).resolve()


def peer_python(name, requirements, *, overrides=()):
    """The interpreter of `.venv-<name>`, installed on first use and whenever the requirements change."""
    folder = ROOT / f".venv-{name}"
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    wanted = "\n".join([*requirements, *overrides])
    if not stamp.exists() or stamp.read_text() != wanted:
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        (folder / "overrides.txt").write_text("\n".join(overrides))
        install = ["pip", "install", "--python", python, "--overrides", folder / "overrides.txt"]
        subprocess.run([*uv, *install, *requirements], check=True)
        stamp.write_text(wanted)
    return python


def spread(ratios):
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def show(title, frame, *, digits=2):
    """Print a pandas frame as a Markdown table, with its index as the first column."""
    print(f"\n### {title}\n")
    print("| | " + " | ".join(map(_label, frame.columns)) + " |")
    print("|---" * (len(frame.columns) + 1) + "|")
    for name, *values in frame.itertuples():
        print(
            f"| {_label(name)} | " + " | ".join(_cell(value, digits) for value in values) + " |", flush=True
        )


def _label(name):
    return ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)


def _cell(value, digits):
    if isinstance(value, Integral):
        return f"{value:,}"
    if isinstance(value, Real):
        return "" if value != value else f"{value:,.{digits}f}"
    return str(value)
