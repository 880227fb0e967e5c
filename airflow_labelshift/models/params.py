"""All that a model can return, which its `params` may choose. An adjusted model must correct all of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from inspect import unwrap
from itertools import chain, combinations, islice
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd

from airflow_labelshift.errors import ModelError
from airflow_labelshift.models import wrapper
from airflow_labelshift.models.inputs import cause_of
from airflow_labelshift.models.loading import LoadedModel
from airflow_labelshift.models.orders import Adjustment

_ROWS, _MOST_WORDS, _MOST_TRIALS = 200, 30, 100
_END_ROWS = 30
# A value on fewer rows may lie in one range of the scores by chance.
_LEAST_BAND_ROWS = 3
# Off any round number, so that no score lies exactly on a threshold that is tried.
_FRACTIONS = (0.2137, 0.7137)


def learn_params(base: LoadedModel, sample: pd.DataFrame, settings: dict[str, Any]) -> dict[str, Any]:
    """The wrapper's settings for other params than the defaults, learnt by trying some."""
    defaults = base.default_params
    if not defaults:
        return {}
    request = base.request(_spread(sample))
    scores = wrapper.scores_in(wrapper.columns_of(base.pyfunc.predict(request)), settings)
    trials = [(params, wrapper.columns_of(output)) for params, output in _trials(base, request)]
    learnt: dict[str, Any] = {
        "defaults": {
            name: np.asarray(value).tolist() for name, value in defaults.items() if _is_plain(value)
        },
        "spellings": [settings["labels"], list(range(scores.shape[1]))],
        "seen": [],
    }
    for params, columns in trials:
        for name, value in {**defaults, **params}.items():
            if (
                scores.shape[1] == 2
                and isinstance(value, float)
                and any(
                    _spelling(each, scores, value) and not _spelling(each, scores, settings["cut"])
                    for each in columns.values()
                )
            ):
                learnt["cut_param"] = name
    for params, columns in trials:
        cut = wrapper.cut_under({**defaults, **params}, {**settings, **learnt})
        for name, values in columns.items():
            if (spelling := _spelling(values, scores, cut)) and spelling not in learnt["spellings"]:
                learnt["spellings"].append(spelling)
            found = wrapper.matching_views(values, wrapper.views_of(scores, cut, learnt["spellings"]))
            if found and len(set(values.ravel().tolist())) > 1:
                learnt["seen"].append((name, found[0], params))
    return learnt


def check_outputs(base: LoadedModel, adjusted: LoadedModel, asked: Adjustment) -> None:
    """Refuse an adjusted model that fails under params which its base accepts, or keeps its decisions."""
    if asked.sample.empty:
        return
    # The ends too, where the decisions for a rare class lie.
    order = np.argsort(asked.scores[:, -1])
    rows = np.unique([*order[:: -(-len(order) // _ROWS)], *order[:_END_ROWS], *order[-_END_ROWS:]])
    sample, scores = asked.sample.iloc[rows], asked.scores[rows]
    request = base.request(sample)
    moved = wrapper.corrector(sample, asked.settings)(scores)
    usual: list[tuple[dict[str, Any], Any]] = []
    with suppress(Exception):  # Of some models only the estimator can be used.
        usual = [({}, base.pyfunc.predict(request))]
    for params, output in chain(usual, _trials(base, request) if base.default_params and usual else ()):
        try:
            found = wrapper.columns_of(
                adjusted.pyfunc.predict(request, **({"params": params} if params else {}))
            )
        except Exception as error:
            raise ModelError(
                f"The model cannot be adjusted. {cause_of(error)} Pass train_fn, or log the model without "
                "those params."
            ) from None
        for name, values in wrapper.columns_of(output).items():
            echoes = (np.array_equal(values, column) for _, column in sample.items())
            if (
                np.array_equal(values, found.get(name, ()))
                and _should_change(values, scores, moved)
                and not any(echoes)
            ):
                raise ModelError(
                    f"The model cannot be adjusted: its output {name!r} follows from its probabilities, and "
                    "would stay as the base's. Name its one decision 'prediction' and derive the others "
                    "where it is used, or pass train_fn."
                )


def _should_change(values: Any, before: Any, after: Any) -> bool:
    """Whether a column is a function of the probabilities, under which the new ones give other values."""
    if values.size != len(before) or values.dtype.kind not in "biufUO":
        return False
    if before.shape[1] > 2:
        return bool(_spelling(values, before, None) and (before.argmax(axis=1) != after.argmax(axis=1)).any())
    order = np.argsort(before[:, 1], kind="stable")
    ranked = values.ravel()[order]
    codes = pd.factorize(ranked.astype(str))[0]
    steps = np.diff(ranked.astype(float)) if ranked.dtype.kind in "iuf" else np.zeros(1)
    # Codes are given in order of appearance, so they never fall if each value has a range of its own.
    is_banded = (np.diff(codes) >= 0).all() and np.bincount(codes).min() >= _LEAST_BAND_ROWS
    is_monotone = (
        codes.max() >= _LEAST_BAND_ROWS and steps.any() and ((steps >= 0).all() or (steps <= 0).all())
    )
    nearest = np.minimum(np.searchsorted(before[order, 1], after[order, 1]), len(order) - 1)
    return bool((is_banded or is_monotone) and (codes[nearest] != codes).sum() >= _LEAST_BAND_ROWS)


def _spread(sample: pd.DataFrame) -> pd.DataFrame:
    return sample.iloc[:: -(-len(sample) // _ROWS)]


def _is_plain(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "biufU"


def _trials(base: LoadedModel, request: Any) -> Iterator[tuple[dict[str, Any], Any]]:
    """Each setting of one or two params that the base accepts and heeds, with its output."""

    def tried(params: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Any]]:
        with suppress(Exception):
            yield params, base.pyfunc.predict(request, params=params)

    outputs, heeded = {_digest(base.pyfunc.predict(request))}, []
    words = _words(base)
    for name, default in base.default_params.items():
        for value in _other_values(default, words):
            for params, output in tried({name: value}):
                # A number may matter only beside another param, as a threshold does beside "labels".
                if _digest(output) not in outputs or not isinstance(value, str):
                    outputs.add(_digest(output))
                    heeded.append(params)
                    yield params, output
    pairs = (
        {**first, **second} for first, second in combinations(heeded, 2) if first.keys() != second.keys()
    )
    for params in islice(pairs, _MOST_TRIALS):
        yield from tried(params)


def _digest(output: Any) -> str:
    return repr({name: values.tolist() for name, values in wrapper.columns_of(output).items()})


def _other_values(default: Any, words: list[str]) -> list[Any]:
    if isinstance(default, bool):
        return [not default]
    if isinstance(default, int):
        return [default + 1]
    if isinstance(default, float):
        return list(_FRACTIONS)
    return [word for word in words if word != default] if isinstance(default, str) else []


def _words(base: LoadedModel) -> list[str]:
    """A signature does not list the values of a param, but the model's code names them."""
    words, waiting = ["anything else"], []
    with suppress(Exception):
        model = base.pyfunc.unwrap_python_model()
        fields = [model.predict, *vars(type(model)).values(), *vars(model).values()]
        waiting = [getattr(unwrap(field), "__code__", field) for field in fields]
    while waiting:
        found = waiting.pop(0)
        if isinstance(found, (CodeType, tuple, frozenset, list, dict)):
            waiting += islice(found.co_consts if isinstance(found, CodeType) else found, 4 * _MOST_WORDS)
        elif isinstance(found, str) and found.replace("-", "_").isidentifier():
            words.append(found)
    return list(dict.fromkeys(words))[:_MOST_WORDS]


def _spelling(values: Any, scores: Any, cut: float | None) -> list[Any] | None:
    """The value for each class, if a column holds just the labels that the scores give under that cut."""
    if values.size != len(scores) or values.dtype.kind not in "biufUO":
        return None
    with suppress(TypeError):  # Lists and dicts are no labels.
        pairs = sorted(set(zip(wrapper.choose(scores, cut).tolist(), values.ravel().tolist())))
        if [at for at, _ in pairs] == list(range(scores.shape[1])) and len({label for _, label in pairs}) > 1:
            return [label for _, label in pairs]
    return None
