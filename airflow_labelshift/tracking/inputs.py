"""Name the data that a run read as its MLflow inputs. These say where rows came from, and hold none."""

import json
import logging
from collections.abc import Mapping

from mlflow.entities import Dataset, DatasetInput, InputTag
from mlflow.exceptions import MlflowException

from airflow_labelshift.tracking.names import Tag, digest
from airflow_labelshift.tracking.runs import get_run
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)

_CONTEXT = "mlflow.data.context"


def log_inputs(session: Session, run_id: str, sources: Mapping[str, tuple[str, str | None]]) -> None:
    """`sources` has a description and a fingerprint for each role, such as `holdout`."""
    if not sources:
        return
    run = get_run(session, run_id)
    earlier = run.inputs.dataset_inputs if run.inputs else []
    logged = {tag.value for each in earlier for tag in each.tags if tag.key == _CONTEXT}
    # A run that has changed the registry keeps its result, so a repeated task has read nothing.
    is_sealed = not run.data.tags.keys().isdisjoint({Tag.SEALED, Tag.NEW_VERSION})
    inputs = [
        DatasetInput(
            Dataset(
                name=f"{role}: {description}"[:500],
                digest=digest(description, fingerprint or run_id),
                source_type="labelshift",
                source=json.dumps({"source": description, "fingerprint": fingerprint}),
            ),
            [InputTag(_CONTEXT, role)],
        )
        for role, (description, fingerprint) in sources.items()
        if not (is_sealed and role in logged)
    ]
    try:
        if inputs:
            session.client.log_inputs(run_id, inputs)
    except MlflowException as error:
        log.warning("MLflow did not record the run's inputs (%s). Its result stands.", error.error_code)
