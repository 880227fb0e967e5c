"""The tasks that score the holdout and the batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_labelshift.compat import Context
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.operators.base import (
    GateOperator,
    open_data,
    open_late,
    output_of,
    required_text,
)
from airflow_labelshift.operators.notifying import NotifyingOperator
from airflow_labelshift.policy import Policy
from airflow_labelshift.sources import LateLabels, Source, checked_labels, for_rendering

if TYPE_CHECKING:
    from airflow_labelshift.steps.open_run import OpenRun


class ConfusionMatrixOperator(GateOperator):
    """
    Measure the base model on a labelled holdout. An unchanged holdout is not scored again.

    :param gate: The ``FetchModelOperator``.
    :param holdout: Labelled rows that the model was not trained on.
    :param label: The label's column.
    :param train: The rows that the model was trained on. A holdout that has some of them is refused.
    :param classes: The order of the model's probability columns, where the model does not say.
    :param source_prevalence: The mix that the model was deployed for, if the holdout was rebalanced.
    :param threshold: Where a binary model's score is cut in production.
    :param positive_class: The class whose score is cut. By default the last.
    :param entity: A column, of holdout and batch, that says which rows belong to one customer.
    :param segment: A column, of holdout and batch, with each row's region, product or channel.
    :param check_columns: Whether to name the model's inputs that changed; or the names of those to watch.
    :param policy: The ``ShiftTestOperator``'s policy, if it has costs. Any columns that they name are read.
    :param environment: Where the model runs from this task on, as on ``FetchModelOperator``.
    """

    template_fields: Sequence[str] = (
        "gate",
        "holdout",
        "train",
        "label_column",
        "classes",
        "source_prevalence",
        "threshold",
        "positive_class",
        "entity",
        "segment",
    )

    def __init__(
        self,
        *,
        holdout: Source,
        label: str,
        train: Source | None = None,
        classes: Sequence[Any] | None = None,
        source_prevalence: Mapping[Any, float] | Sequence[float] | float | None = None,
        threshold: float | str | None = None,
        positive_class: Any = None,
        entity: str | None = None,
        segment: str | None = None,
        check_columns: bool | Sequence[str] = True,
        policy: Policy | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.holdout = for_rendering(holdout)
        self.train = for_rendering(train)
        self.label_column = label  # `label` is Airflow's own name for the caption in the graph.
        self.classes = classes
        self.source_prevalence = source_prevalence
        self.threshold = threshold
        self.positive_class = positive_class
        self.entity = entity
        self.segment = segment
        self.check_columns = _checked_columns(check_columns)
        self.policy = _checked_policy(policy)

    def run_step(self, run: OpenRun, context: Context) -> Mapping[str, Any]:
        from airflow_labelshift.stats.classes import resolve_classes
        from airflow_labelshift.stats.predictions import Measurement
        from airflow_labelshift.steps.measure import measure_model

        measurement = Measurement(
            label=required_text("label", self.label_column),
            classes=() if self.classes is None else resolve_classes(None, self.classes),
            source_prevalence=_number_if_text("source_prevalence", self.source_prevalence),
            threshold=_number_if_text("threshold", self.threshold),
            positive_class=self.positive_class,
            entity=self.entity,
            segment=None if self.segment is None else required_text("segment", self.segment),
            check_columns=self.check_columns,
            costs=self.policy.costs,
            cost_columns=self.policy.cost_columns,
        )
        holdout = open_data(self.holdout, "holdout", context)
        train = None if self.train is None else open_data(self.train, "train", context)
        confusion = measure_model(run, holdout=holdout, measurement=measurement, train=train)
        return {"sigma_min": confusion.sigma_min}


class ScoreShardOperator(GateOperator):
    """
    Score one part of the batch. Map it over ``shard``, and pass it to ``ShiftTestOperator(shards=...)``.

    :param gate: The ``ConfusionMatrixOperator``.
    :param target: The whole unlabelled batch.
    :param shard: Which part this task scores, from 0.
    :param shards: How many parts there are.
    :param environment: Where the model runs from this task on, as on ``FetchModelOperator``.
    """

    template_fields: Sequence[str] = ("gate", "target")

    def __init__(self, *, target: Source, shard: int, shards: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target = for_rendering(target)
        self.shard = shard
        self.shards = shards

    def execute(self, context: Context) -> dict[str, Any]:
        with self.opened(context) as run:
            from airflow_labelshift.steps.measure import score_shard
            from airflow_labelshift.tracking.runs import failing

            # Shards run side by side, so one that ends well must not close a run that another has failed.
            with failing(run.session, run.run_id, task_id=self.task_id):
                target = open_data(self.target, "target", context)
                return score_shard(run, target=target, index=self.shard, count=self.shards)


class ShiftTestOperator(GateOperator, NotifyingOperator):
    """
    Assess the unlabelled batch, and record the weights, the test and the verdict in MLflow.

    :param gate: The ``ConfusionMatrixOperator``.
    :param target: The unlabelled batch.
    :param policy: When to act.
    :param shards: A mapped ``ScoreShardOperator`` that has scored ``target`` already.
    :param labels: The labels that have arrived so far. They outrank what the scores suggest.
    :param renew: Also ask for the model to be trained afresh, when enough labels are new.
    :param notifiers: Who is told of a problem, of labels that contradict the gate, and of a withdrawal.
    :param environment: Where the model runs from this task on, as on ``FetchModelOperator``.
    """

    template_fields: Sequence[str] = ("gate", "target", "shards", "labels")
    emits = ("contradicted",)

    def __init__(
        self,
        *,
        target: Source,
        policy: Policy | None = None,
        shards: Any = None,
        labels: LateLabels | None = None,
        renew: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.target = for_rendering(target)
        self.policy = _checked_policy(policy)
        self.shards = output_of(shards)
        self.labels = checked_labels(labels, renew=renew)
        self.renew = renew

    def run_step(self, run: OpenRun, context: Context) -> Mapping[str, Any]:
        from airflow_labelshift.steps.assess import assess_batch

        target = open_data(self.target, "target", context)
        result, status = assess_batch(
            run,
            target=target,
            policy=self.policy,
            shards=self.shards,
            labels=open_late(self.labels, context),
            renew=self.renew,
        )
        self.tell(run, status, context, {**self.gate, **result})
        return result


def _checked_policy(policy: object) -> Policy:
    if not isinstance(policy, Policy | None):
        raise ConfigurationError(f"policy is {policy!r}, but must be a Policy, such as Policy(alpha=0.01).")
    return policy or Policy()


def _number_if_text(name: str, value: Any) -> Any:
    """Return text as a number, since a template renders one as text, and any other value as it is."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        raise ConfigurationError(f"{name} is {value!r} after rendering, but must be a number.") from None


def _checked_columns(value: Any) -> bool | tuple[str, ...]:
    if isinstance(value, bool):
        return value
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise ConfigurationError(f"check_columns is {value!r}, but must be True, False or a list of names.")
    return tuple(dict.fromkeys(value))
