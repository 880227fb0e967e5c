"""The tasks that make a candidate, compare it with the serving model, and promote it if it wins."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, Literal

from airflow_labelshift.compat import Context
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.operators.base import (
    GateOperator,
    open_data,
    open_late,
    output_of,
    push_links,
    required_text,
)
from airflow_labelshift.operators.notifying import NotifyingOperator, declare_asset, emit_asset
from airflow_labelshift.policy import Action
from airflow_labelshift.sources import LateLabels, LoggedPredictions, Source, checked_labels, for_rendering

if TYPE_CHECKING:
    from airflow_labelshift.report.documents import Progress
    from airflow_labelshift.steps.open_run import OpenRun


class ReweightedRetrainOperator(GateOperator):
    """
    Refit the base with importance weights, and log the result as the run's candidate.

    :param gate: The ``ShiftBranchOperator``.
    :param train: The labelled rows that the base was trained on. They are held in memory.
    :param holdout: The gate's holdout, to check the candidate, which must not be trained on rows of it.
    :param sample_weight: A column of ``train`` with your own row weights, which ours multiply.
    :param train_fn: Called as ``train_fn(X, y, sample_weight)`` in place of our refit; returns a model.
    :param allow_version_mismatch: Refit even if the worker's minor version of the model's library differs.
    :param labels: The gate's late labels, on which a renewal trains too.
    :param environment: Where the model runs from this task on, as on ``FetchModelOperator``.
    """

    template_fields: Sequence[str] = ("gate", "train", "holdout", "sample_weight", "labels")
    arm_of = Action.RETRAIN

    def __init__(
        self,
        *,
        train: Source,
        holdout: Source,
        sample_weight: str | None = None,
        train_fn: Callable[..., Any] | None = None,
        allow_version_mismatch: bool = False,
        labels: LateLabels | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.train = for_rendering(train)
        self.holdout = for_rendering(holdout)
        self.sample_weight = sample_weight
        self.train_fn = train_fn
        self.labels = checked_labels(labels)
        self.allow_version_mismatch = allow_version_mismatch

    def run_step(self, run: OpenRun, context: Context) -> Mapping[str, Any]:
        from airflow_labelshift.steps.candidates import Refit
        from airflow_labelshift.steps.correct import correct_model

        refit = Refit(
            train=open_data(self.train, "train", context),
            sample_weight=self.sample_weight,
            train_fn=self.train_fn,
            allow_version_mismatch=self.allow_version_mismatch,
        )
        progress = correct_model(
            run,
            holdout=open_data(self.holdout, "holdout", context),
            refit=refit,
            labels=open_late(self.labels, context),
        )
        return {"candidate_uri": progress.candidate_uri}


class PriorAdjustOperator(GateOperator):
    """
    Log the base with its probabilities reweighted as the run's candidate. It needs no training data.

    :param gate: The ``ShiftBranchOperator``.
    :param holdout: The gate's holdout, to check the candidate.
    :param environment: Where the model runs from this task on, as on ``FetchModelOperator``.
    """

    template_fields: Sequence[str] = ("gate", "holdout")
    arm_of = Action.RETRAIN

    def __init__(self, *, holdout: Source, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.holdout = for_rendering(holdout)

    def run_step(self, run: OpenRun, context: Context) -> Mapping[str, Any]:
        from airflow_labelshift.steps.correct import correct_model

        progress = correct_model(run, holdout=open_data(self.holdout, "holdout", context))
        return {"candidate_uri": progress.candidate_uri}


class ChallengeOperator(GateOperator, NotifyingOperator):
    """A task that first has the candidate compared with the serving model, and registered if it wins."""

    template_fields: Sequence[str] = ("gate", "holdout", "candidate", "labels", "trained_until")

    def __init__(
        self,
        *,
        holdout: Source,
        candidate: Any = None,
        labels: LateLabels | None = None,
        renew: bool = False,
        trained_until: str | date | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.holdout = for_rendering(holdout)
        if (renew and candidate is None) or (trained_until is not None and not renew):
            raise ConfigurationError(
                "On this task, renew=True and trained_until are for a model that your own task retrained. "
                "Pass renew=True together with candidate=."
            )
        self.candidate = output_of(candidate)
        self.labels = checked_labels(labels, renew=renew)
        if renew and labels and isinstance(labels.rows or labels.source, LoggedPredictions):
            raise ConfigurationError(
                "renew=True judges your model on the features of labelled rows. Pass labels that are not "
                "LoggedPredictions."
            )
        self.renew = renew
        self.trained_until = trained_until
        self.arm_of = None if renew else Action.RETRAIN

    def challenge(self, run: OpenRun, context: Context) -> Progress:
        from airflow_labelshift.steps.correct import adopt_model, offer_renewal
        from airflow_labelshift.steps.promote import challenge

        uri = self.candidate.get("candidate_uri") if isinstance(self.candidate, Mapping) else self.candidate
        uri, labels = fspath(uri) if isinstance(uri, PathLike) else uri, open_late(self.labels, context)
        if self.renew and labels:
            self.chosen_action()
            until = None if self.trained_until is None else str(self.trained_until)
            offer_renewal(
                run,
                candidate_uri=required_text("candidate", uri),
                labels=labels,
                trained_until=until,
            )
        elif self.candidate is not None:
            adopt_model(run, candidate_uri=required_text("candidate", uri))
        return challenge(run, holdout=open_data(self.holdout, "holdout", context), labels=labels)


class PromoteModelOperator(ChallengeOperator):
    """
    Compare the candidate with the serving model, and register it if it clearly wins.

    :param gate: The task that made the candidate; with ``candidate``, the ``ShiftBranchOperator``,
        for which the ``ShiftTestOperator`` may stand under ``renew=True``.
    :param holdout: The gate's holdout.
    :param candidate: The MLflow URI of a model that your own task logged, or that task.
    :param promote: ``False`` gives a winner the alias ``<watched>-challenger``. ``True`` moves the watched
        alias to it. ``"approval"`` does so if the ``ApproveModelOperator`` before this task was approved,
        and ``"confirmed"`` once labels show that it beats the serving model.
    :param labels: The gate's late labels, on whose rows a candidate from labels is judged.
    :param renew: ``candidate`` was trained afresh. It is judged whatever the verdict, on labelled rows that
        it never saw, and a winner is the new base.
    :param trained_until: The last batch whose labels it saw. By default it waits for labels yet to come.
    :param notifiers: Who is told of a challenger that waits, a promotion and a withdrawal.
    :param environment: Where the model runs from this task on, as on ``FetchModelOperator``.
    """

    emits = ("challenger",)

    def __init__(self, *, promote: bool | Literal["approval", "confirmed"] = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(promote, bool) and promote not in ("approval", "confirmed"):
            raise ConfigurationError(
                f"promote is {promote!r}, but must be True, False, 'approval' or 'confirmed'."
            )
        self.promote = promote
        declare_asset(self, "promoted")

    def run_step(self, run: OpenRun, context: Context) -> Mapping[str, Any]:
        from airflow_labelshift.steps.promote import promote_model

        self.challenge(run, context)
        result, status = promote_model(run, promote=self.promote)
        result["links"] = push_links(run.session, run, context, version=result["new_version"])
        self.tell(run, status, context, {**self.gate, **result})
        # A rerun must not announce a version that has since stopped serving.
        if result["outcome"] == "promoted" and status[0].serving_version == result["new_version"]:
            emit_asset(context, "promoted", {**self.gate, **result})
        return result
