"""Write the rows of a batch that are most worth labelling to a file. Nothing of them reaches MLflow."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from airflow_labelshift.data.source import Readable, Selection, fold, show_names
from airflow_labelshift.data.stream import scan, stack, to_frame
from airflow_labelshift.data.writing import Destination
from airflow_labelshift.decision.batch_ids import batch_key
from airflow_labelshift.decision.case import BatchRecord
from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.models.scorer import Scorer
from airflow_labelshift.policy import Verdict
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.report.documents import Weights
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.stats.shares import Forecast, Pool, add_to_pool, draw_from_pool
from airflow_labelshift.steps.predictors import select_inputs, with_row_columns
from airflow_labelshift.steps.scoring import predict_chunk

CHANCE_COLUMN = "sampling_probability"


@dataclass(frozen=True, kw_only=True)
class Order:
    """The request to write: where, how many rows, and the names of its batch and label columns."""

    destination: Destination
    rows: int
    batch_id: str
    batch_column: str
    label: str

    def __post_init__(self) -> None:
        if len(set(map(fold, self.columns)) - {""}) < len(self.columns):
            raise ConfigurationError(
                f"The batch's id, the chance and the label would be under {show_names(self.columns)}, "
                "but need three names. Choose another batch column, or rename the label."
            )

    @property
    def columns(self) -> tuple[str, str, str]:
        return self.batch_column, CHANCE_COLUMN, self.label


@dataclass(frozen=True, kw_only=True)
class LabelRequest:
    """`rows` were written. `labels_needed` would settle the open question, if there is one.

    `margin` is half the width of the interval that the labels should give the class that `reason` names.
    """

    path: str
    rows: int
    reason: str
    labels_needed: int | None = None
    margin: float | None = None
    already_labelled: int = 0


@dataclass(frozen=True, eq=False)
class _Drawn:
    table: pa.Table
    chances: Floats
    inputs: list[str]
    batch_rows: int


def request_labels(
    target: Readable,
    model: Scorer | None,
    order: Order,
    *,
    holdout: Holdout,
    batch: BatchRecord,
    mix: Weights,
) -> LabelRequest:
    """Draw and write rows of `target` to label. `batch` and `mix` are from its assessment."""
    path = order.destination.path
    if left := _check_existing(order):
        return left
    if not batch.rows:
        return LabelRequest(path=path, rows=0, reason=str(because("nothing_to_request", path=path)))
    drawn = _draw(target, model, holdout.measurement, order, np.array(batch.mean))
    if drawn.batch_rows != batch.rows:
        raise DataError(
            f"{target.description} has {drawn.batch_rows:,} rows, but the batch that was assessed had "
            f"{batch.rows:,}. Give both the same target, and if it has changed, assess it again."
        )
    table = _request_table(drawn, order)
    # Again, since a large batch takes long enough for someone to save their work meanwhile.
    if left := _check_existing(order, columns=table.column_names):
        return left
    order.destination.write(table, exact=drawn.inputs)
    outlook, needed, margin = _outlook(table.num_rows, holdout, batch, mix)
    reason = because(
        "requested",
        rows=table.num_rows,
        batch_rows=batch.rows,
        path=path,
        column=order.label,
        outlook=outlook,
    )
    return LabelRequest(
        path=path, rows=table.num_rows, reason=str(reason), labels_needed=needed, margin=margin
    )


def _draw(
    target: Readable, model: Scorer | None, measurement: Measurement, order: Order, batch_mean: Floats
) -> _Drawn:
    selection = select_inputs(target, model, needed=[], ignored=[measurement.label, measurement.entity])
    selection = with_row_columns(selection, model, measurement)

    def score(table: pa.Table) -> Floats:
        output, _ = predict_chunk(to_frame(table), model, target.logged, selection, measurement)
        return output(measurement).scores_or_one_hot()

    def consume(tables: Iterator[tuple[pa.Table, pa.Table]]) -> _Drawn:
        # By the batch's id, so that a retry draws the same rows and the next batch other positions.
        rng = np.random.default_rng(list(hashlib.sha256(order.batch_id.encode()).digest()))
        pool, held, inputs, rows = Pool.empty(len(batch_mean)), pa.table({}), [], 0
        for typed, whole in tables:
            pool, kept = add_to_pool(pool, score(typed), batch_mean, rows=order.rows, rng=rng)
            held = (stack([held, whole]) if rows else whole).take(kept)
            inputs, rows = typed.column_names, rows + typed.num_rows
        chosen, chances = draw_from_pool(pool, rows=order.rows, rng=rng)
        return _Drawn(held.take(chosen) if rows else held, chances, inputs, rows)

    return scan(target.started(), selection, lambda stream: consume(stream.whole_rows()), whole=True)


def _request_table(drawn: _Drawn, order: Order) -> pa.Table:
    """Put the batch's id, the chance and an empty label beside the rows. Clashing columns are renamed."""
    ours, rows = set(map(fold, order.columns)), drawn.table.num_rows
    if clashing := [name for name in drawn.inputs if fold(name) in ours]:
        raise ConfigurationError(
            f"The model reads {show_names(clashing)}, but the file needs that name for a column of its own. "
            "Choose another batch column, or rename the model's."
        )
    columns = {order.batch_column: pa.repeat(order.batch_id, rows)}
    taken = ours | set(map(fold, drawn.table.column_names))
    for name in drawn.table.column_names:
        free = name
        while fold(name) in ours and fold(free) in taken:
            free = f"original_{free}"
        columns[free] = drawn.table[name]
    return pa.table({**columns, CHANCE_COLUMN: drawn.chances, order.label: pa.nulls(rows, pa.string())})


def _check_existing(order: Order, *, columns: Collection[str] | None = None) -> LabelRequest | None:
    """Check the file at the destination: return a result if it has labels, or None if it may be replaced.

    Any file but this batch's own, unchanged request is refused.
    """
    path, existing = order.destination.path, order.destination.existing()
    if existing is None:
        return None
    batches: set[str] = set()
    found, labelled = set(), 0
    try:
        for chunk in existing.chunks(Selection(columns=order.columns, others=True, escaped=True)):
            found.update(chunk.table.column_names)
            batches.update(map(str, chunk.table[order.batch_column].unique().to_pylist()))
            labelled += sum(label not in (None, "") for label in chunk.table[order.label].to_pylist())
    except DataError as error:
        raise ConfigurationError(
            f"{path} is not a label request, so it is not overwritten. Name another file. ({error})"
        ) from None
    if set(map(batch_key, batches)) != {batch_key(order.batch_id)}:
        raise ConfigurationError(
            f"{path} holds the batch {show_names(sorted(batches))}, not {order.batch_id!r}, so it is not "
            "overwritten. Give each batch a file of its own."
        )
    if labelled:
        reason = because("already_filled", path=path, labelled=labelled)
        return LabelRequest(path=path, rows=0, reason=str(reason), already_labelled=labelled)
    if columns is not None and (added := sorted(found - set(columns))):
        raise ConfigurationError(
            f"Someone has added {show_names(added)} to {path}, so it is not overwritten. Name another file."
        )
    return None


def _outlook(
    rows: int, holdout: Holdout, batch: BatchRecord, mix: Weights
) -> tuple[Reason, int | None, float]:
    """What the labels will show, how many would settle the open question, and their margin."""
    serving, alpha = np.array(mix.serving_prevalence), 1 - mix.confidence_level
    estimate = serving if mix.prevalence is None else np.array(mix.prevalence)
    trusts_scores = batch.verdict not in (Verdict.OTHER_SHIFT, Verdict.INCONCLUSIVE)
    forecast = Forecast(holdout, estimate, batch.rows, trusts_scores)
    low, high = forecast.shares(rows).limits(alpha)
    is_open = mix.prevalence is not None and batch.verdict != Verdict.STABLE
    at, needed = (
        forecast.labels_to_tell(serving, alpha=alpha) if is_open else (int((high - low).argmax()), None)
    )
    if len(serving) == 2:  # Both classes tell the same story, and people think of the positive one.
        at = holdout.measurement.positive
    margin = float(high[at] - low[at]) / 2
    if rows == batch.rows:
        return because("all_requested"), needed, margin
    interval = because("will_give", label=holdout.classes[at], margin=100 * margin)
    if needed is None:
        return because("sentence", finding=interval), None, margin
    shares = {"estimate": float(estimate[at]), "serving": float(serving[at])}
    enough = because("enough_labels" if needed <= rows else "more_labels")
    return because("settles", interval=interval, needed=needed, **shares, enough=enough), needed, margin
