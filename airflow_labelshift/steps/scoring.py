"""Score a source in chunks: a holdout to its predictions, a batch to its summary."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from airflow_labelshift.correction.holdout_checks import HashedRows, hash_features
from airflow_labelshift.data.outcomes import labels_in
from airflow_labelshift.data.profiling import HoldoutSample, count_columns
from airflow_labelshift.data.source import Readable, Selection, Shard, chunk_rows, show_names
from airflow_labelshift.data.spark import SparkSource, refuse_shards
from airflow_labelshift.data.stream import Stream, read_selection, scan, to_frame
from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.models.scorer import Scorer, are_codes
from airflow_labelshift.sources import LoggedPredictions
from airflow_labelshift.stats.arrays import Indices
from airflow_labelshift.stats.classes import (
    Label,
    classes_from_text,
    distinct_labels,
    encode_labels,
    match_labels,
    show,
    sort_labels,
)
from airflow_labelshift.stats.columns import ColumnProfile
from airflow_labelshift.stats.costs import with_costs
from airflow_labelshift.stats.holdout import Holdout, measure_holdout
from airflow_labelshift.stats.predictions import Measurement, Predictions, as_predictions, concatenate
from airflow_labelshift.stats.segments.rows import Segments
from airflow_labelshift.stats.summary import BatchSummary, merge_summaries, summarize
from airflow_labelshift.steps.predictors import (
    ShippedModel,
    VersionedLog,
    features_of,
    logged_columns,
    logged_predictions,
    segments_in,
    select_features,
    select_inputs,
    with_row_columns,
)

# A chunk's output, waiting to be told the classes, which only the last label may reveal.
_Output = Callable[[Measurement], Predictions]
# The needed columns, each chunk's output, whether the labels are untyped text, and some rows' inputs.
_Labelled = tuple[pd.DataFrame, list[_Output], bool, HoldoutSample]


class Features(NamedTuple):
    frame: pd.DataFrame
    labels: Indices
    segments: Segments | None
    costs: pd.DataFrame

    def with_rows(self, predictions: Predictions, measurement: Measurement) -> Predictions:
        """Return predictions on `frame`, with the rows' segments and costs."""
        return with_costs(replace(predictions, segments=self.segments), self.costs, measurement)


def score_holdout(source: Readable, model: Scorer | None, measurement: Measurement) -> Holdout:
    """Pair the holdout's labels with its predictions. Of the features, only a sample stays in memory."""
    label, entity = measurement.label, measurement.entity
    kept, outputs, is_text, sample = _read_labelled(source, model, measurement, needed=[label, entity])
    labels = kept[label].to_numpy()
    classes = measurement.classes or (model.classes if model else None)
    if classes is None and pd.api.types.infer_dtype(labels) == "string":
        # The usual spelling goes first: a stray capital would change the order of the classes.
        classes = classes_from_text(pd.Series(labels).value_counts().index, may_be_numbers=is_text)
        classes = classes if len(classes) > 1 else None  # left for resolve_classes to explain
    if not measurement.classes and classes and are_codes(classes):
        _require_codes(labels, classes, source)
    if model and not source.logged:
        measurement = replace(
            measurement, weights_by_segment=model.position_of(measurement.segment) is not None
        )
    with _naming(source.description):
        measurement = measurement.with_classes(labels, classes)
        predictions = concatenate(output(measurement) for output in outputs)
        ids = None if entity is None else kept[entity].to_numpy()
        holdout = measure_holdout(labels, predictions, measurement, entity=ids)
    return replace(holdout, columns=sample.profile(holdout.labels, len(holdout.classes)))


def score_labelled(
    source: Readable, model: Scorer | None, measurement: Measurement, *, may_be_pending: bool = False
) -> tuple[Indices, Predictions]:
    """The class indices and predictions of labelled rows. If allowed, a row with no label is `PENDING`."""
    plain = replace(measurement, check_columns=False)
    kept, outputs, *_ = _read_labelled(
        source, model, plain, needed=[measurement.label], may_be_pending=may_be_pending
    )
    with _naming(source.description):
        return _labels_in(kept, measurement, may_be_pending), concatenate(
            output(measurement) for output in outputs
        )


def score_frame(model: Scorer, frame: pd.DataFrame, measurement: Measurement) -> Predictions:
    size = chunk_rows(frame.shape[1])
    chunks = (frame.iloc[start : start + size] for start in range(0, len(frame), size))
    return concatenate(
        model.predict(chunk, scored=measurement.scored).to_predictions(measurement) for chunk in chunks
    )


def summarize_batch(
    source: Readable,
    model: Scorer | None,
    measurement: Measurement,
    *,
    shard: Shard | None = None,
    columns: ColumnProfile | None = None,
) -> BatchSummary:
    """Reduce a batch, or one shard of it, to its summary in memory that does not grow with the rows."""
    if shard is not None and not 0 <= shard[0] < shard[1]:
        raise ConfigurationError(f"shard is {shard}. It must be an index from 0, and a larger count.")
    selection = select_inputs(source, model, needed=[measurement.entity], ignored=[measurement.label])
    selection = with_row_columns(selection, model, measurement)
    if columns is not None and source.logged:
        if measurement.check_columns is True:  # The logs need not hold the model's inputs.
            columns = None
        else:
            selection = _with_columns(selection, [slots.name for slots in columns.slots])
    source = source.started()
    # Spark pickles this for the executors, so it must not hold the source.
    logged = source.logged and replace(source.logged, source="")
    if isinstance(logged, VersionedLog) and isinstance(source, SparkSource):
        logged = logged.for_shipping()
    reduce = partial(_summarize, logged=logged, selection=selection, measurement=measurement, columns=columns)
    if not isinstance(source, SparkSource):
        return scan(source, selection, lambda stream: reduce(stream, model), shard=shard)

    refuse_shards(source, shard)
    shipped = None if model is None or source.logged else ShippedModel.of(model)
    parts = source.reduce(
        selection,
        summarize=lambda stream: reduce(stream, shipped.load() if shipped else None).to_bytes(),
        merge=lambda parts: merge_summaries(map(BatchSummary.from_bytes, parts)).to_bytes(),
    )
    return _merged(map(BatchSummary.from_bytes, parts), measurement)


def read_features(
    source: Readable,
    model: Scorer,
    measurement: Measurement,
    *,
    extra: Sequence[str] = (),
    may_be_pending: bool = False,
    needs_costs: bool = True,
) -> Features:
    """The model's features with the ``extra`` columns, in memory, with each row's class and segment."""
    label = measurement.label
    ignored = [measurement.entity, *logged_columns(source.logged)]
    selection = select_features(model, needed=[label, *extra], ignored=ignored)
    types = {name: kind for name, kind in selection.types.items() if name not in extra or kind != "label"}
    optional = [measurement.segment, *(() if needs_costs else measurement.cost_columns)]
    wider = with_row_columns(replace(selection, types=types), model, measurement, optional=optional)
    frame = read_selection(source, replace(wider, complete=()) if may_be_pending else wider)
    _require_rows(len(frame), source)
    with _naming(source.description):
        labels, segments = _labels_in(frame, measurement, may_be_pending), segments_in(frame, measurement)
    aside = [*[label] * (label not in (model.columns or ())), *wider.columns[len(selection.columns) :]]
    return Features(
        model.in_zones(frame.drop(columns=aside, errors="ignore")),
        labels,
        segments,
        frame[list(measurement.cost_columns) * needs_costs],
    )


def hash_source(
    source: Readable, model: Scorer, measurement: Measurement, *, columns: Sequence[str] | None = None
) -> tuple[HashedRows, list[str]]:
    """Hash labelled rows chunk by chunk. Also return the `columns` used, by default the model's inputs."""
    ignored = [measurement.entity, *logged_columns(source.logged)]
    selection = select_features(model, needed=[measurement.label], ignored=ignored)

    def consume(stream: Stream) -> tuple[HashedRows, list[str]]:
        parts, names = [], list[str]()
        for frame in map(to_frame, stream):
            # The segment is an input only of a model that names it.
            inputs = model.columns or [name for name in frame if name != measurement.segment]
            names = [name for name in columns or inputs if name in frame and name != measurement.label]
            with _naming(source.description):
                parts.append(hash_features(frame, _labels_in(frame, measurement), names))
        _require_rows(stream.rows, source)
        return HashedRows(*map(np.concatenate, zip(*parts, strict=True))), names

    return scan(source.started(), selection, consume)


def _require_codes(labels: Any, codes: Sequence[Label], source: Readable) -> None:
    with _naming(source.description):
        found, _ = distinct_labels(labels, what="The holdout's labels")
    if len(found) == len(codes) and min(match_labels(found, codes)) < 0:
        raise DataError(
            f"{source.description} has the labels {show(sort_labels(found))}, but the model's classes are "
            f"{show(codes)}. If it was trained on encoded labels, pass classes in the order of their codes."
        )


def _labels_in(frame: pd.DataFrame, measurement: Measurement, may_be_pending: bool = False) -> Indices:
    label = measurement.label
    if may_be_pending:
        return labels_in(pa.Table.from_pandas(frame[[label]]), measurement, "the history")
    return encode_labels(frame[label].to_numpy(), measurement.classes, what=f"The labels in {label!r}")


def _read_labelled(
    source: Readable,
    model: Scorer | None,
    measurement: Measurement,
    *,
    needed: Sequence[str | None],
    may_be_pending: bool = False,
) -> _Labelled:
    selection = select_inputs(source, model, needed=needed, ignored=[measurement.entity])
    selection = with_row_columns(selection, model, measurement)
    if may_be_pending:
        selection = replace(
            selection, complete=tuple(name for name in selection.complete if name not in needed)
        )
    names, wanted = list(dict.fromkeys(filter(None, needed))), measurement.check_columns
    if source.logged and not isinstance(wanted, bool):
        selection = _with_columns(selection, wanted)

    def consume(stream: Stream) -> _Labelled:
        kept, outputs, scored, sample = [], [], measurement.scored, HoldoutSample()
        for table in stream:
            kept.append(table.select(names).to_pandas())
            frame = to_frame(table)
            sample.add(
                _to_check(frame, wanted, None if source.logged else model, selection), kept[-1][names[0]]
            )
            with _naming(source.description):
                # Later chunks must be read as the first one was.
                output, scored = predict_chunk(
                    frame, model, source.logged, selection, replace(measurement, scored=scored)
                )
            outputs.append(output)
        _require_rows(stream.rows, source)
        return pd.concat(kept, ignore_index=True), outputs, measurement.label in stream.schema.untyped, sample

    return scan(source.started(), selection, consume)


def _with_columns(selection: Selection, names: Sequence[str]) -> Selection:
    return replace(selection, columns=tuple(dict.fromkeys([*selection.columns, *names])))


def _to_check(
    frame: pd.DataFrame, wanted: bool | Sequence[str], model: Scorer | None, selection: Selection
) -> pd.DataFrame:
    if model is None:
        return frame[[] if isinstance(wanted, bool) else list(wanted)]
    inputs = features_of(frame, model, selection)
    inputs = inputs[[name for name in model.columns or inputs if name in inputs]]
    if isinstance(wanted, bool):
        return inputs if wanted else inputs[[]]
    if unknown := [name for name in wanted if name not in inputs]:
        raise ConfigurationError(
            f"check_columns names {show_names(unknown)}, but the model's inputs are "
            f"{show_names(list(inputs))}. Name some of those."
        )
    return inputs[list(wanted)]


def _summarize(
    stream: Stream,
    model: Scorer | None,
    *,
    logged: LoggedPredictions | None,
    selection: Selection,
    measurement: Measurement,
    columns: ColumnProfile | None,
) -> BatchSummary:
    def summaries() -> Iterator[BatchSummary]:
        done, entity = 0, measurement.entity
        for frame in map(to_frame, stream):
            # First, since a model may change the frame that it is given.
            counts = count_columns(columns, frame) if columns else None
            with _naming(stream.description + (f", after row {done:,}" if done else "")):
                predictions = predict_chunk(frame, model, logged, selection, measurement)[0](measurement)
                ids = None if entity is None else frame[entity].to_numpy()
                summary = summarize(predictions, entity=ids, columns=counts, after=done)
            done += len(frame)
            yield summary

    return _merged(summaries(), measurement)


def predict_chunk(
    frame: pd.DataFrame,
    model: Scorer | None,
    logged: LoggedPredictions | None,
    selection: Selection,
    measurement: Measurement,
) -> tuple[_Output, bool | None]:
    """Return a function from the measurement to the chunk's predictions, and whether they have scores."""
    # First, since a model may change the frame that it is given, and too many segments need no scoring.
    segments, costs = segments_in(frame, measurement), frame.filter(measurement.cost_columns).copy()
    if logged is not None:
        return partial(logged_predictions, frame, logged), measurement.scored
    assert model is not None  # select_inputs has checked
    output = model.predict(features_of(frame, model, selection), scored=measurement.scored)

    def predictions(known: Measurement) -> Predictions:
        return with_costs(replace(output.to_predictions(known), segments=segments), costs, known)

    return predictions, output.scores is not None


def _merged(summaries: Iterable[BatchSummary], measurement: Measurement) -> BatchSummary:
    """Merge the summaries. With none, return an empty one, which the gate calls inconclusive."""
    scores = np.empty((0, len(measurement.classes))) if measurement.scored else None
    nothing = as_predictions(
        Measurement(measurement.classes), labels=np.empty(0, dtype=np.intp), scores=scores
    )
    return merge_summaries(chain([summarize(nothing)], summaries))


def _require_rows(rows: int, source: Readable) -> None:
    if rows == 0:
        raise DataError(
            f"There are no rows in {source.description}. Labelled rows of every class are needed."
        )


@contextmanager
def _naming(place: str) -> Iterator[None]:
    """Prefix a `DataError` with the place that its rows came from."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{place}: {error}") from None
