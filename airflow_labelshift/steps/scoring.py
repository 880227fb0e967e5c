"""Score a source in chunks: a holdout to its predictions, a batch to its summary."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from airflow_labelshift.data.source import Readable, Selection, Shard
from airflow_labelshift.data.spark import SparkSource, refuse_shards
from airflow_labelshift.data.stream import Stream, read_selection, scan, to_frame
from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.sources import LoggedPredictions
from airflow_labelshift.stats.classes import Label, classes_from_text, encode_labels, resolve_classes
from airflow_labelshift.stats.holdout import Holdout, measure_holdout
from airflow_labelshift.stats.predictions import Predictions, as_predictions, concatenate
from airflow_labelshift.stats.summary import BatchSummary, merge_summaries, summarize
from airflow_labelshift.steps.predictors import (
    Decision,
    features_of,
    logged_predictions,
    select_features,
    select_inputs,
)
from airflow_labelshift.steps.shipping import ShippedModel

if TYPE_CHECKING:
    from airflow_labelshift.tracking.models import LoadedModel

# A chunk's output, waiting to be told the classes, which only the last label may reveal.
_Output = Callable[[Decision], Predictions]


def score_holdout(
    source: Readable,
    model: LoadedModel | None,
    *,
    label: str,
    classes: Sequence[Label] | None = None,
    source_prevalence: Any = None,
    threshold: float | None = None,
    positive_class: Label | None = None,
    entity: str | None = None,
) -> Holdout:
    """Pair the holdout's labels with its predictions. Only those stay in memory, not the features."""
    kept, outputs, is_text = _read_labelled(source, model, label, entity, scored=None)
    labels = kept[label].to_numpy()
    if classes is None and model is not None:
        classes = model.classes
    if classes is None and is_text:
        classes = classes_from_text(kept[label].unique())
        classes = classes if len(classes) > 1 else None  # left for resolve_classes to explain
    with _naming(source.description):
        classes = resolve_classes(labels, classes)
        decision = Decision(classes=classes, threshold=threshold, positive_class=positive_class)
        return measure_holdout(
            labels,
            concatenate(output(decision) for output in outputs),
            classes=classes,
            source_prevalence=source_prevalence,
            entity=None if entity is None else kept[entity].to_numpy(),
            threshold=threshold,
            positive_class=positive_class,
        )


def score_labelled(
    source: Readable, model: LoadedModel | None, *, label: str, holdout: Holdout, entity: str | None = None
) -> tuple[NDArray[np.intp], Predictions]:
    """The class indices and predictions of labelled rows, with the holdout's classes and threshold."""
    decision = _decision_of(holdout)
    kept, outputs, _ = _read_labelled(source, model, label, None, scored=decision.scored, ignored=entity)
    with _naming(source.description):
        labels = encode_labels(kept[label].to_numpy(), holdout.classes, what=f"The labels in {label!r}")
        return labels, concatenate(output(decision) for output in outputs)


def summarize_batch(
    source: Readable,
    model: LoadedModel | None,
    *,
    holdout: Holdout,
    label: str | None = None,
    entity: str | None = None,
    shard: Shard | None = None,
) -> BatchSummary:
    """Reduce a batch, or one shard of it, to its summary in memory that does not grow with the rows."""
    if shard is not None and not 0 <= shard[0] < shard[1]:
        raise ConfigurationError(f"shard is {shard}. It must be an index from 0, and a larger count.")
    selection = select_inputs(source, model, needed=[entity], ignored=[label])
    source = source.started()
    decision = _decision_of(holdout)
    # Spark pickles this for the executors, so it must not hold the source.
    logged = source.logged and replace(source.logged, source="")
    reduce = partial(_summarize, logged=logged, selection=selection, decision=decision, entity=entity)
    if not isinstance(source, SparkSource):
        return scan(source, selection, lambda stream: reduce(stream, model), shard=shard)

    refuse_shards(source, shard)
    shipped = None if model is None or source.logged else ShippedModel.of(model)
    parts = source.reduce(
        selection,
        summarize=lambda stream: reduce(stream, shipped.load() if shipped else None).to_bytes(),
        merge=lambda parts: merge_summaries(map(BatchSummary.from_bytes, parts)).to_bytes(),
    )
    return _merged(map(BatchSummary.from_bytes, parts), decision)


def read_training(
    source: Readable, model: LoadedModel, *, label: str, holdout: Holdout, extra: Sequence[str] = ()
) -> tuple[pd.DataFrame, NDArray[np.intp]]:
    """The model's features with the ``extra`` columns, all in memory, and each row's class index."""
    selection = select_features(model, needed=[label, *extra])
    types = {name: kind for name, kind in selection.types.items() if name not in extra or kind != "label"}
    frame = read_selection(source, replace(selection, types=types))
    _require_rows(len(frame), source)
    with _naming(source.description):
        labels = encode_labels(frame[label].to_numpy(), holdout.classes, what=f"The labels in {label!r}")
    return (frame if label in (model.columns or ()) else frame.drop(columns=label)), labels


def _read_labelled(
    source: Readable,
    model: LoadedModel | None,
    label: str,
    entity: str | None,
    *,
    scored: bool | None,
    ignored: str | None = None,
) -> tuple[pd.DataFrame, list[_Output], bool]:
    """The label and entity columns, each chunk's output, and whether the labels are untyped text."""
    selection = select_inputs(source, model, needed=[label, entity], ignored=[ignored])
    names = list(dict.fromkeys(name for name in (label, entity) if name is not None))

    def consume(stream: Stream) -> tuple[pd.DataFrame, list[_Output], bool]:
        kept, outputs = [], []
        for table in stream:
            kept.append(table.select(names).to_pandas())
            with _naming(source.description):
                outputs.append(_output(to_frame(table), model, source.logged, selection, scored))
        _require_rows(stream.rows, source)
        return pd.concat(kept, ignore_index=True), outputs, label in stream.schema.untyped

    return scan(source.started(), selection, consume)


def _summarize(
    stream: Stream,
    model: LoadedModel | None,
    *,
    logged: LoggedPredictions | None,
    selection: Selection,
    decision: Decision,
    entity: str | None,
) -> BatchSummary:
    def summaries() -> Iterator[BatchSummary]:
        done = 0
        for frame in map(to_frame, stream):
            with _naming(stream.description + (f", after row {done:,}" if done else "")):
                predictions = _output(frame, model, logged, selection, decision.scored)(decision)
                summary = summarize(predictions, entity=None if entity is None else frame[entity].to_numpy())
            done += len(frame)
            yield summary

    return _merged(summaries(), decision)


def _output(
    frame: pd.DataFrame,
    model: LoadedModel | None,
    logged: LoggedPredictions | None,
    selection: Selection,
    scored: bool | None,
) -> _Output:
    if logged is not None:
        return partial(logged_predictions, frame, logged)
    assert model is not None  # select_inputs has checked
    output = model.predict(features_of(frame, model, selection), scored=scored)
    return lambda decision: output.to_predictions(
        decision.classes, threshold=decision.threshold, positive_class=decision.positive_class
    )


def _merged(summaries: Iterable[BatchSummary], decision: Decision) -> BatchSummary:
    """Merge, starting from no rows: an empty batch is for the gate to call inconclusive."""
    scores = np.empty((0, len(decision.classes))) if decision.scored else None
    nothing = as_predictions(decision.classes, labels=np.empty(0, dtype=np.intp), scores=scores)
    return merge_summaries(chain([summarize(nothing)], summaries))


def _decision_of(holdout: Holdout) -> Decision:
    return Decision(
        classes=holdout.classes,
        threshold=holdout.threshold,
        positive_class=holdout.positive_class,
        scored=holdout.predictions.scores is not None,
    )


def _require_rows(rows: int, source: Readable) -> None:
    if rows == 0:
        raise DataError(
            f"There are no rows in {source.description}. Labelled rows of every class are needed."
        )


@contextmanager
def _naming(place: str) -> Iterator[None]:
    """The statistics see only arrays, so add to their complaints where the rows came from."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{place}: {error}") from None
