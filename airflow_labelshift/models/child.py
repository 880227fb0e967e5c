"""The program that a model's own Python runs: ``child.py SOCKET MODEL_FOLDER``.

It loads the model, and answers the worker's calls until the socket closes. This file, and all that it
imports from the package, must run on Python 3.9 and need only MLflow and what the model itself needs.
"""

from __future__ import annotations

import os
import socket
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

DESCRIBED = ("columns", "optional_columns", "types", "classes", "input_names", "takes_any_transform")


def main(descriptor: int, directory: Path) -> None:
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.exit(f"This is Python {sys.version.split()[0]}, and 3.9 or later is needed.")
    # The package alone: on the path, its folder would bring all of the worker's libraries with it.
    package = sys.modules["airflow_labelshift"] = ModuleType("airflow_labelshift")
    package.__path__ = [str(Path(__file__).parents[1])]
    from airflow_labelshift.models import wire
    from airflow_labelshift.models.correcting import CorrectableModel

    os.set_inheritable(descriptor, False)
    stream: Any = socket.socket(fileno=descriptor).makefile("rwb")
    models = []

    def load() -> dict[str, Any]:
        models.append(CorrectableModel(directory))
        return {name: getattr(models[0], name) for name in DESCRIBED}

    wire.send(stream, _outcome(load))
    while models and stream.peek(1):
        name, arguments = wire.receive(stream)
        wire.send(stream, _outcome(partial(getattr(models[0], name), *arguments)))
        del arguments


def _outcome(call: Callable[[], Any]) -> tuple[str | None, Any]:
    """None and the result, or else the kind of error and its message."""
    try:
        return None, call()
    except Exception as error:
        if error.__cause__ is not None or type(error).__module__ != "airflow_labelshift.errors":
            traceback.print_exc()
        return type(error).__name__, str(error)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
