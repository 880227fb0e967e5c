"""A program that follows the manual must keep working. public_interface.txt lists the names that it shows."""

import dataclasses
import inspect
import re
from enum import Enum
from pathlib import Path

import typer

import airflow_labelshift
from airflow_labelshift import LabelShiftTaskGroup, hooks, operators
from airflow_labelshift.cli.app import app
from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.audit import Audit
from airflow_labelshift.stats.blend import BestEstimate
from airflow_labelshift.stats.detect import ShiftTest
from airflow_labelshift.stats.estimate import ShiftEstimate
from tests.support.dag_runs import new_dag
from tests.support.manual import MANUAL, as_built

PINNED = Path(__file__).with_name("public_interface.txt")
METHODS = {
    "Monitor": ("check", "learn", "adopt", "renew", "hold", "roll_back"),
    "Policy": ("paper",),
    "MlflowHook": ("get_conn",),
}


def parameters(name, function):
    """One line for each: its position if it has one, its name and its default."""
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(found):
        if parameter.kind is not parameter.VAR_KEYWORD:
            place = "*" if parameter.kind is parameter.KEYWORD_ONLY else position
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name}({place}, {parameter.name}{default.partition('(alpha')[0]})"


def described(name, value):
    yield name
    if not inspect.isclass(value):
        yield from parameters(name, value)
    elif issubclass(value, Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    else:
        for parent in value.__mro__:
            if parent.__module__.startswith("airflow_labelshift") and "__init__" in vars(parent):
                yield from parameters(name, parent.__init__)
        for method in METHODS.get(name, ()):
            yield from described(f"{name}.{method}", getattr(value, method))


def interface():
    exports = {airflow_labelshift: (), hooks: (), operators: ("ApproveModelOperator",)}
    for module, lazy in exports.items():
        for name in (*module.__all__, *lazy):
            yield from described(name, getattr(module, name))
    for result in (Assessment, BestEstimate, ShiftEstimate, ShiftTest):
        yield from (f"{result.__name__}.{field.name}" for field in dataclasses.fields(result))
    yield from (f"Audit.{name}" for name in Audit.__struct_fields__)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (
            f"labelshift {name} {option.opts[0]}{' required' * option.required}" for option in command.params
        )
    with new_dag() as dag:
        sources = dict.fromkeys(("model_uri", "holdout", "target", "train", "label", "experiment"), "x")
        LabelShiftTaskGroup(**sources, shards=2, promote="approval")
    yield from (f"task {task_id}" for task_id in dag.task_ids)


def test_no_listed_name_has_changed():
    assert set(PINNED.read_text().splitlines()) - set(interface()) == set()


def test_the_manual_shows_every_listed_name():
    words = set(re.findall(r"\w+", " ".join(as_built(page) for page in MANUAL)))

    def name_in(line):
        parameter = re.search(r"\((?:\*|\d+), (\w+)", line)
        return parameter[1] if parameter else re.findall(r"\w+", line.removesuffix(" required"))[-1]

    assert [line for line in PINNED.read_text().splitlines() if name_in(line) not in words] == []
