"""The labelled holdout with the base model's predictions, and the figures that follow from them."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from scipy.linalg import helmert

from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.stats.arrays import Floats, Indices, group_sums, normalise_rows, pack, unpack
from airflow_labelshift.stats.calibration import Calibration, fit_calibration, fit_offset
from airflow_labelshift.stats.classes import Label, encode_labels, resolve_classes, show
from airflow_labelshift.stats.columns import ColumnProfile
from airflow_labelshift.stats.costs import with_costs
from airflow_labelshift.stats.entities import (
    bucket_sums,
    design_effects,
    entity_buckets,
    within_class_effects,
)
from airflow_labelshift.stats.losses import SMALLEST_PROBABILITY, reweight_scores
from airflow_labelshift.stats.predictions import (
    Measurement,
    Predictions,
    count_decimals,
    parse_predictions,
    round_scores,
)
from airflow_labelshift.stats.segments.rows import Segments
from airflow_labelshift.stats.summary import Moments, measure_moments

T = TypeVar("T")

_FORMAT = 1
_HEADER = ("classes", "threshold", "positive_class")
_ROUNDING = 1e-12
# A model that was not rebalanced has its odds right to within this factor at the mix that it was trained on.
_CALIBRATED = 1.5


@dataclass(frozen=True, eq=False)
class Holdout:
    """The holdout's labels, as positions in `classes`, and the base model's predictions on it.

    `stated_prevalence` is the source mix, where that is not the holdout's own. `first_offset` is the `offset`
    that the base had on its first holdout.
    """

    measurement: Measurement
    labels: Indices
    predictions: Predictions
    stated_prevalence: Floats | None = None
    entity_buckets: Indices | None = None
    first_offset: Floats | None = None
    is_source_inherited: bool = False
    is_of_renewal: bool = False
    columns: ColumnProfile | None = None

    @property
    def classes(self) -> tuple[Label, ...]:
        return tuple(self.measurement.classes)

    @property
    def rows(self) -> int:
        return len(self.labels)

    @cached_property
    def counts(self) -> Indices:
        """`counts[i, j]` rows are predicted i and labelled j."""
        k = len(self.classes)
        return np.bincount(self.predictions.predicted * k + self.labels, minlength=k * k).reshape(k, k)

    @cached_property
    def class_rows(self) -> Indices:
        return np.bincount(self.labels, minlength=len(self.classes))

    @cached_property
    def effective_class_rows(self) -> Floats:
        """Each class's effective sample size: its rows over their design effect."""
        if self.entity_buckets is None:
            return self.class_rows.astype(np.float64)
        return self.class_rows / within_class_effects(self.predictions, self.labels, self.entity_buckets)

    @cached_property
    def effective_rows(self) -> Floats:
        """The effective sample size behind each class's share of the holdout."""
        k = len(self.classes)
        if self.entity_buckets is None:
            return np.full(k, float(self.rows))
        sums = bucket_sums(Predictions(self.labels, None, k), self.entity_buckets)
        covariance = Moments.of_counts(self.rows, self.class_rows.astype(np.float64)).covariance
        return self.rows / design_effects(sums, covariance)[1]

    @property
    def shares(self) -> Floats:
        """The class shares of the holdout itself."""
        return self.class_rows / self.rows

    @property
    def source_prevalence(self) -> Floats:
        """The mix that the model was deployed for."""
        return self.shares if self.stated_prevalence is None else self.stated_prevalence

    def mix_of(self, weights: Floats) -> Floats:
        """The mix that the base is tuned to once its odds are multiplied by `weights`."""
        return np.asarray(self.source_prevalence * weights / (self.source_prevalence @ weights))

    def row_weights(self, prevalence: Floats) -> Floats:
        """Weights that give the rows the class shares `prevalence`, and sum to 1."""
        return np.asarray((prevalence / self.class_rows)[self.labels])

    @cached_property
    def offset(self) -> Floats | None:
        """The factors on the base's odds that calibrate it at the source mix, as on its first holdout."""
        if self.predictions.scores is None:
            return None
        if self.first_offset is not None:
            return self.first_offset
        return fit_offset(
            self.predictions.scores, self.labels, self.row_weights(self.source_prevalence), rows=self.rows
        )

    @property
    def is_calibrated(self) -> bool:
        """Whether the base has probabilities, and they are those of the source mix."""
        return self.offset is not None and bool(self.offset.max() < _CALIBRATED * self.offset.min())

    @cached_property
    def log_loss(self) -> float:
        """The base's log-loss at the source mix, with its offset removed."""
        return self.log_loss_at(self.source_prevalence)

    def log_loss_at(self, mix: Floats) -> float:
        """Return the base's log-loss after a label shift to `mix`, and the exact correction for it."""
        factors = np.maximum(mix, 1e-6) / self.source_prevalence * (1 if self.offset is None else self.offset)
        right = reweight_scores(self.scores_of(self.predictions), factors)[np.arange(self.rows), self.labels]
        return float(-self.row_weights(mix) @ np.log(np.maximum(right, SMALLEST_PROBABILITY)))

    def scores_of(self, predictions: Predictions) -> Floats:
        """Return the probabilities, or for a bare label the class shares of the holdout rows that got it."""
        if predictions.scores is not None:
            return predictions.scores
        return normalise_rows(self.joint + self.source_prevalence / self.rows)[predictions.predicted]

    @cached_property
    def checksum(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()

    @cached_property
    def joint(self) -> Floats:
        """`counts` as shares, with the classes weighted to the source prevalence."""
        return np.asarray(self.counts / self.rows * (self.source_prevalence / self.shares))

    @cached_property
    def sigma_min(self) -> float:
        return float(np.linalg.svd(self.joint, compute_uv=False)[-1])

    @property
    def design_effect(self) -> float:
        """The largest of the classes' design effects."""
        return float((self.class_rows / self.effective_class_rows).max())

    @property
    def separation(self) -> float:
        """How far the least visible change of mix moves the output, in standard errors. It may be inf.

        It is the least singular value of the class means, on contrasts that sum to zero, over its standard
        error. For two classes that is Welch's t.
        """
        return self._separation.z

    @property
    def confused_classes(self) -> tuple[Label, Label]:
        """The two classes that the model tells apart least well."""
        first, second = self._separation.confused
        return self.classes[first], self.classes[second]

    @property
    def never_predicted(self) -> tuple[Label, ...]:
        return tuple(self.classes[index] for index in np.flatnonzero(self.counts.sum(axis=1) == 0))

    @cached_property
    def _separation(self) -> "Separation":
        return measure_separations(self.predictions, self.labels, self.effective_class_rows)[0]

    @cached_property
    def calibration(self) -> Calibration | None:
        scores = self.predictions.scores
        return None if scores is None else fit_calibration(scores, self.labels)

    @cached_property
    def posteriors(self) -> Floats:
        """Calibrated class probabilities of each row, at the holdout's own `shares`."""
        if self.calibration is None or self.predictions.scores is None:
            return self.posteriors_of_predictions[self.predictions.predicted]
        return self.calibration.posteriors(self.predictions.scores)

    @property
    def posteriors_of_predictions(self) -> Floats:
        """`[i, j]` is the chance that a row predicted i is of class j, with one imagined row."""
        return normalise_rows(self.counts + self.shares)

    def posteriors_at(self, prevalence: Floats) -> Floats:
        """Calibrated class probabilities of each row, had it come from the given mix."""
        return normalise_rows(self.posteriors * (np.maximum(prevalence, 1e-12) / self.shares))

    @cached_property
    def reference(self) -> Moments:
        """The holdout as a batch from the source mix, with the effective size that reweighting leaves."""
        ratios = self.source_prevalence / self.shares
        weights = None if self.stated_prevalence is None else ratios[self.labels]
        moments = measure_moments(self.predictions, weights)
        effect = 1.0 if weights is None else float(self.shares @ ratios**2)
        if self.entity_buckets is not None:
            sums = bucket_sums(self.predictions, self.entity_buckets, weights)
            effect = max(effect, design_effects(sums, moments.covariance)[0])
        return replace(moments, design_effect=effect)

    def hard(self) -> "Holdout":
        """The same holdout with predicted classes alone."""
        if self.predictions.scores is None:
            return self
        return self.derived("hard", lambda: replace(self, predictions=replace(self.predictions, scores=None)))

    @cached_property
    def decimals(self) -> int | None:
        return None if self.predictions.scores is None else count_decimals(self.predictions.scores)

    def rounded(self, decimals: int | None) -> "Holdout":
        """Return the holdout with its probabilities rounded to `decimals`, to match a logged batch."""
        if decimals is None or self.predictions.scores is None or (self.decimals or np.inf) <= decimals:
            return self
        return self.derived(
            ("rounded", decimals),
            lambda: replace(self, predictions=round_scores(self.predictions, self.measurement, decimals)),
        )

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """Return `build()`, cached on this holdout under `key`, so that batches share one calibration."""
        known: dict[Hashable, T] = vars(self).setdefault("_derived", {})
        if key not in known:
            known[key] = build()
        return known[key]

    def to_bytes(self) -> bytes:
        header = {name: getattr(self.measurement, name) for name in _HEADER}
        arrays = {
            "labels": self.labels.astype(np.uint16),
            "predicted": self.predictions.predicted.astype(np.uint16),
            "scores": self.predictions.scores,
            "stated_prevalence": self.stated_prevalence,
            "entity_buckets": None if self.entity_buckets is None else self.entity_buckets.astype(np.uint16),
        }
        if segments := self.predictions.segments:
            header["segments"], arrays["segments"] = segments.names, segments.codes.astype(np.uint16)
        if columns := self.predictions.columns:
            header["columns"], arrays["columns"] = list(columns), np.array(list(columns.values()))
        return pack(header, arrays, version=_FORMAT)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Holdout":
        header, arrays = unpack(data, version=_FORMAT, what="holdout")
        buckets, names = arrays.get("entity_buckets"), header.get("segments")
        segments = Segments.of(names, arrays["segments"].astype(np.intp)) if names else None
        columns = dict(zip(header.get("columns", ()), arrays.get("columns", ()), strict=True))
        predicted, k = arrays["predicted"].astype(np.intp), len(header["classes"])
        return cls(
            Measurement(
                **{name: header[name] for name in _HEADER},
                scored="scores" in arrays,
                cost_columns=(*columns,),
            ),
            arrays["labels"].astype(np.intp),
            Predictions(predicted, arrays.get("scores"), k, segments, columns),
            arrays.get("stated_prevalence"),
            None if buckets is None else buckets.astype(np.intp),
        )


def holdout_from_arrays(
    y_true: Any,
    raw: Any,
    measurement: Measurement,
    *,
    entity: Any = None,
    segment: Any = None,
    columns: Any = None,
) -> Holdout:
    """Build a holdout from true labels and `raw`: predicted labels or probabilities, which are copied."""
    predictions = with_costs(parse_predictions(raw, measurement).by(segment), columns, measurement)
    return measure_holdout(y_true, predictions.take(np.arange(len(predictions))), measurement, entity=entity)


def measure_holdout(
    y_true: Any, predictions: Predictions, measurement: Measurement, *, entity: Any = None
) -> Holdout:
    """Pair labels with predictions. A model that cannot separate the classes is no error here."""
    classes = resolve_classes(None, measurement.classes)
    labels = encode_labels(y_true, classes, what="The holdout's labels")
    if len(labels) != len(predictions):
        raise DataError(
            f"The holdout has {len(labels):,} labels but {len(predictions):,} predictions. "
            "Give both for the same rows."
        )
    absent = [classes[index] for index in np.flatnonzero(np.bincount(labels, minlength=len(classes)) == 0)]
    if absent:
        raise DataError(
            f"The holdout has no rows of {show(absent)}, out of the classes {show(classes)}. "
            "Add labelled rows of every class."
        )
    stated, threshold, positive = measurement.source_prevalence, measurement.threshold, measurement.positive
    return Holdout(
        replace(
            measurement,
            classes=classes,
            threshold=None if threshold is None else float(threshold),
            positive_class=None if measurement.positive_class is None else classes[positive],
            scored=predictions.scores is not None,
        ),
        labels,
        predictions,
        None if stated is None else _stated_shares(stated, classes, positive),
        None if entity is None else entity_buckets(entity, len(labels)),
    )


def _stated_shares(stated: Any, classes: tuple[Label, ...], positive: int) -> Floats:
    k = len(classes)
    problem = ConfigurationError(
        f"source_prevalence is {stated!r:.200}. It must give each of the classes {show(classes)} "
        "a share above 0, and sum to 1; for two classes, the positive class's share is enough."
    )
    positions = None
    if isinstance(stated, Mapping) or hasattr(stated, "items"):  # A pandas Series is keyed by label too.
        named = dict(stated.items())
        positions = encode_labels(list(named), classes, what="The keys of source_prevalence")
        stated = list(named.values())
    try:
        shares = np.array(stated, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise problem from error
    if k == 2 and shares.size == 1 and (shares.ndim == 0 or positions is not None):
        given = positive if positions is None else positions[0]
        shares, positions = np.array([shares.item(), 1 - shares.item()]), np.array([given, 1 - given])
    if shares.shape != (k,) or not (shares > 0).all() or abs(shares.sum() - 1) > 0.011:
        raise problem
    if positions is not None:
        if len(set(positions)) != k:
            raise problem
        shares = shares[np.argsort(positions)]
    return np.asarray(shares / shares.sum())


@dataclass(frozen=True)
class Separation:
    """A change of mix: how far it moves the output, in standard errors, and its two main classes."""

    z: float
    confused: tuple[int, int]


def measure_separations(
    predictions: Predictions, labels: Indices, effective_rows: Floats, *, count: int = 1
) -> list[Separation]:
    """The `count` changes of mix that move the output least, the least first.

    For two classes z is Welch's t. It is infinite where the output is constant within each class.
    """
    k, scores = predictions.n_classes, predictions.scores
    rows = np.bincount(labels, minlength=k)
    means = predictions.sums_by(labels, k) / rows[:, None]
    contrasts = helmert(k)
    left, values, right = np.linalg.svd(contrasts @ means.T @ contrasts.T)
    outputs, mixes = contrasts.T @ left[:, ::-1][:, :count], right[::-1][:count] @ contrasts
    projected = outputs[predictions.predicted] if scores is None else scores @ outputs
    centres = means @ outputs
    squares = group_sums((projected - centres[labels]) ** 2, labels, k)
    # One row shows no spread of its own, so it borrows the widest that the output allows.
    widest = np.ptp(projected, axis=0) ** 2 / 4
    variances = np.where(rows[:, None] > 1, squares / np.maximum(rows - 1, 1)[:, None], widest)
    errors = np.sqrt((mixes.T**2 * variances / effective_rows[:, None]).sum(axis=0))
    return [
        Separation(_in_errors(value, error), (min(pair), max(pair)))
        for value, error, mix in zip(values[::-1], errors, mixes, strict=False)
        for pair in [(int(mix.argmax()), int(mix.argmin()))]
    ]


def _in_errors(value: float, error: float) -> float:
    return 0.0 if value < _ROUNDING else float(value / error) if error > _ROUNDING else np.inf
