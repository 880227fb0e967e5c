"""The whole gate as one task group."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from os import PathLike
from typing import Any, Literal

from airflow_labelshift.compat import TaskGroup, XComArg
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.operators.branch import (
    DoneOperator,
    InvestigateOperator,
    KeepOperator,
    ShiftBranchOperator,
)
from airflow_labelshift.operators.correct import (
    PriorAdjustOperator,
    PromoteModelOperator,
    ReweightedRetrainOperator,
)
from airflow_labelshift.operators.fetch import FetchModelOperator
from airflow_labelshift.operators.measure import (
    ConfusionMatrixOperator,
    ScoreShardOperator,
    ShiftTestOperator,
)
from airflow_labelshift.operators.notifying import Notifiers
from airflow_labelshift.policy import Policy
from airflow_labelshift.reasons import because
from airflow_labelshift.sources import LateLabels, LoggedPredictions, Source, checked_labels, for_rendering

TASK_IDS = (
    "fetch_model",
    "confusion_matrix",
    "score_shard",
    "test_shift",
    "branch",
    "retrain",
    "approve",
    "promote",
    "investigate",
    "keep",
    "done",
)
MAX_SHARDS = 1024


class LabelShiftTaskGroup(TaskGroup):
    """
    Test a batch for label shift, and correct the registered model when that will help.

    Its tasks are:

        fetch_model > confusion_matrix > test_shift > branch > retrain > [approve] > promote > done
                                                             > investigate                   > done
                                                             > keep                          > done

    :param group_id: The group's id, and the prefix of its tasks' ids.
    :param model_uri: ``models:/name@alias``, ``models:/name/3`` or ``models:/name/Production``. Leave it out
        for a gate on logged scores alone, whose correction is a number to export.
    :param holdout: Labelled rows that the model was not trained on.
    :param target: The unlabelled batch.
    :param label: The label's column in ``holdout`` and ``train``.
    :param experiment: The MLflow experiment, which holds the gate's history.
    :param train: The labelled rows that the model was trained on. A holdout that has some of them is refused.
    :param mlflow_conn_id: The MLflow connection.
    :param policy: When to act.
    :param correction: ``"adjust"`` reweights the probabilities, and is the default without ``train``.
        ``"retrain"`` refits the model, and is the default with it.
    :param promote: ``False`` gives a winner the alias ``<watched>-challenger``, ``True`` moves the watched
        alias to it, ``"approval"`` asks a person first, and ``"confirmed"`` waits for labels to bear it out.
    :param labels: The labels that have arrived so far. They outrank what the scores suggest.
    :param renew: Also refit on ``train`` and the labelled rows. A winner is the new base.
    :param classes: The order of the model's probability columns, where the model does not say.
    :param source_prevalence: The mix that the model was deployed for, if the holdout was rebalanced.
    :param threshold: Where a binary model's score is cut in production.
    :param positive_class: The class whose score is cut. By default the last.
    :param entity: A column, of holdout and batch, that says which rows belong to one customer.
    :param segment: A column, of holdout and batch, with each row's region, product or channel.
    :param check_columns: Whether to name the model's inputs that changed; or the names of those to watch.
    :param gate_id: Whose history this is. By default the DAG, the group and the model's name.
    :param batch_id: Which batch this is. By default the logical date, or else the run id.
    :param batch_time: The batch's place in time. By default the logical date, or else ``run_after``.
    :param shards: Score the batch in this many mapped ``score_shard`` tasks.
    :param sample_weight: A column of ``train`` with your own row weights, which ours multiply.
    :param train_fn: Called as ``train_fn(X, y, sample_weight)`` in place of our refit; returns a model.
    :param allow_version_mismatch: Refit even if the worker's minor version of the model's library differs.
    :param approvers: Who may approve: user names or ids, or ``{"id": ..., "name": ...}``. By default anyone.
    :param approval_timeout: How long to wait for approval, by default a day.
    :param fail_on_investigate: Fail the ``investigate`` task, so that your failure alerts fire.
    :param notifiers: Who is told of what, such as ``{"investigate": [SmtpNotifier(to=...)]}``. The other
        events are ``challenger``, ``promoted``, ``withdrawn`` and ``contradicted``.
    :param dry_run: Assess and compare under a memory of its own, but register nothing and tell nobody.
    :param environment: Run the model in this Python interpreter, or with ``"model"`` in one built from its
        requirements.
    :param task_kwargs: Arguments of single tasks, such as ``{"retrain": {"queue": "big"}}``.
    :param group_kwargs: Arguments of Airflow's ``TaskGroup``, such as ``default_args``.
    """

    def __init__(
        self,
        group_id: str = "label_shift",
        *,
        model_uri: str | None = None,
        holdout: Source,
        target: Source,
        label: str,
        experiment: str,
        train: Source | None = None,
        mlflow_conn_id: str = "mlflow_default",
        policy: Policy | None = None,
        correction: Literal["retrain", "adjust"] | None = None,
        promote: bool | Literal["approval", "confirmed"] = False,
        labels: LateLabels | None = None,
        renew: bool = False,
        classes: Sequence[Any] | None = None,
        source_prevalence: Mapping[Any, float] | Sequence[float] | float | None = None,
        threshold: float | str | None = None,
        positive_class: Any = None,
        entity: str | None = None,
        segment: str | None = None,
        check_columns: bool | Sequence[str] = True,
        gate_id: str | None = None,
        batch_id: str | None = None,
        batch_time: datetime | str | None = None,
        shards: int | None = None,
        sample_weight: str | None = None,
        train_fn: Callable[..., Any] | None = None,
        allow_version_mismatch: bool = False,
        approvers: Sequence[str | Mapping[str, str]] | str | None = None,
        approval_timeout: timedelta | None = None,
        fail_on_investigate: bool = False,
        notifiers: Notifiers | None = None,
        dry_run: bool | str = False,
        environment: str | PathLike[str] | None = None,
        task_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
        **group_kwargs: Any,
    ) -> None:
        refit = _given(train=train, sample_weight=sample_weight, train_fn=train_fn)
        approval = _given(approvers=approvers, approval_timeout=approval_timeout)
        task_kwargs = task_kwargs or {}
        if model_uri is None and (refit or renew or correction == "retrain" or environment):
            raise ConfigurationError(
                "A gate with no model_uri has only logged scores, so it cannot train or run a model. Pass "
                "model_uri, or leave out train, renew, correction and environment."
            )
        if correction is None:
            correction = "retrain" if refit or renew else "adjust"
        _check(
            correction=correction, refit=refit, promote=promote, approval=approval, task_kwargs=task_kwargs
        )
        _check_renewal(checked_labels(labels, renew=renew) if renew else None, correction)
        super().__init__(group_id=group_id, **group_kwargs)
        is_mapped = next(self.iter_mapped_task_groups(), None) is not None
        _check_shards(shards, is_mapped=is_mapped)

        def add(operator: Callable[..., Any], task_id: str, **arguments: Any) -> Any:
            overrides = task_kwargs.get(task_id, {})
            return operator(task_id=task_id, task_group=self, dag=self.dag, **{**arguments, **overrides})

        names = {"gate_id": gate_id, "batch_id": batch_id, "batch_time": batch_time}
        told = _given(notifiers=notifiers)
        judging = {"holdout": holdout, "labels": labels, **told}
        fetch = add(
            FetchModelOperator,
            "fetch_model",
            model_uri=model_uri,
            experiment=experiment,
            mlflow_conn_id=mlflow_conn_id,
            dry_run=dry_run,
            **names,
            **_model_settings(environment, correction, train_fn, allow_version_mismatch, task_kwargs),
        )
        measure = add(
            ConfusionMatrixOperator,
            "confusion_matrix",
            gate=fetch,
            holdout=holdout,
            label=label,
            train=train,
            classes=classes,
            source_prevalence=source_prevalence,
            threshold=threshold,
            positive_class=positive_class,
            entity=entity,
            segment=segment,
            check_columns=check_columns,
            policy=task_kwargs.get("test_shift", {}).get("policy", policy),
        )
        parts = None
        if shards is not None:
            shard = add(
                ScoreShardOperator.partial,
                "score_shard",
                gate=measure.output,
                target=for_rendering(target),
                shards=shards,
            )
            parts = shard.expand(shard=list(range(shards)))
        test = add(
            ShiftTestOperator,
            "test_shift",
            gate=measure,
            target=target,
            policy=policy,
            shards=parts,
            labels=labels,
            renew=renew,
            **told,
        )
        branch = add(
            ShiftBranchOperator,
            "branch",
            gate=test,
            follow_task_ids_if_retrain="retrain",
            follow_task_ids_if_investigate="investigate",
            follow_task_ids_if_keep="keep",
        )
        if correction == "adjust":
            candidate = add(PriorAdjustOperator, "retrain", gate=branch, holdout=holdout)
        else:
            refit["allow_version_mismatch"] = allow_version_mismatch
            candidate = add(
                ReweightedRetrainOperator, "retrain", gate=branch, holdout=holdout, labels=labels, **refit
            )
        if promote == "approval":
            from airflow_labelshift.operators.approve import ApproveModelOperator

            candidate = add(ApproveModelOperator, "approve", gate=candidate, **judging, **approval)
        arms = [
            add(PromoteModelOperator, "promote", gate=candidate, promote=promote, **judging),
            add(InvestigateOperator, "investigate", gate=branch, fail=fail_on_investigate),
            add(KeepOperator, "keep", gate=branch),
        ]
        # In a mapped group the stricter rule skips the join before the arms have been expanded.
        rule = "none_failed" if is_mapped else "none_failed_min_one_success"
        self._done = add(
            DoneOperator, "done", test_id=test.task_id, promote_id=arms[0].task_id, trigger_rule=rule
        )
        self._done.set_upstream(arms)

    @property
    def output(self) -> XComArg:
        """The gate's value as it ended: the verdict and, if there was a candidate, what became of it."""
        return XComArg(self._done)


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _model_settings(
    environment: Any,
    correction: str,
    train_fn: Any,
    allow_version_mismatch: bool,
    task_kwargs: Mapping[str, Mapping[str, Any]],
) -> dict[str, Any]:
    """Return the arguments with which the first task checks that the model can be corrected."""
    retrain = task_kwargs.get("retrain", {})
    train_fn = retrain.get("train_fn", train_fn)
    if train_fn is not None and environment is not None:
        raise ConfigurationError(str(because("train_fn_stays")))
    # On a queue or in an environment of its own, that task may have other libraries than the one that checks.
    is_apart = not retrain.keys().isdisjoint({"queue", "executor", "executor_config", "environment"})
    return {
        "environment": environment,
        "correction": None if train_fn is not None or "environment" in retrain else correction,
        "allow_version_mismatch": is_apart or retrain.get("allow_version_mismatch", allow_version_mismatch),
    }


def _check(
    *,
    correction: str,
    refit: dict[str, Any],
    promote: object,
    approval: dict[str, Any],
    task_kwargs: Mapping[str, Any],
) -> None:
    if correction not in ("retrain", "adjust"):
        raise ConfigurationError(f"correction is {correction!r}, but must be 'retrain' or 'adjust'.")
    if correction == "retrain" and "train" not in refit:
        raise ConfigurationError(
            "Retraining needs the training data. Pass train=, or correction='adjust', which needs none."
        )
    if correction == "adjust" and (unused := sorted(refit.keys() - {"train"})):
        raise ConfigurationError(f"correction='adjust' does not train, so it cannot use {unused}.")
    if approval and promote != "approval":
        raise ConfigurationError(f"{sorted(approval)} need promote='approval', but promote is {promote!r}.")
    if unknown := sorted(task_kwargs.keys() - set(TASK_IDS)):
        raise ConfigurationError(
            f"task_kwargs names {unknown}, but the group's tasks are {', '.join(TASK_IDS)}."
        )


def _check_renewal(labels: LateLabels | None, correction: str) -> None:
    if labels and (correction == "adjust" or isinstance(labels.rows or labels.source, LoggedPredictions)):
        raise ConfigurationError(
            "renew=True trains on features. Use correction='retrain', and labels that are not "
            "LoggedPredictions."
        )


def _check_shards(shards: object, *, is_mapped: bool) -> None:
    if shards is None:
        return
    if not isinstance(shards, int) or not 1 <= shards <= MAX_SHARDS:
        raise ConfigurationError(f"shards is {shards!r}, but must be a whole number from 1 to {MAX_SHARDS}.")
    if is_mapped:
        raise ConfigurationError(
            "Airflow cannot map tasks inside a mapped task group. Leave out shards, or build one group for "
            "each model in a loop."
        )
