import pandas as pd
import pytest

from airflow_labelshift.compat import EmptyOperator
from airflow_labelshift.operators import LabelAuditOperator
from tests.support.fraud import LABEL, SHIFTED, SOURCE
from tests.support.gate_dags import failure_of, retrying_dag
from tests.support.gate_steps import Gate, run_gate


def audit_dag(fraud, labelled, **arguments):
    with retrying_dag() as dag:
        LabelAuditOperator(
            task_id="audit",
            labelled=labelled,
            experiment=fraud.registry.experiment,
            follow_task_ids_if_holds="holds",
            follow_task_ids_if_not="broken",
            **{"batch_id": "day 1", **arguments},
        ) >> [EmptyOperator(task_id="holds"), EmptyOperator(task_id="broken")]
    return dag


@pytest.mark.versions
def test_a_random_sample_of_labels_confirms_a_label_shift(fraud, run_dag):
    batch = fraud.batch(SHIFTED, labelled=True)
    gate = Gate(fraud, batch).run()
    sample = pd.read_parquet(batch).sample(400, random_state=0)

    result = run_dag(audit_dag(fraud, lambda: sample))

    assert result.succeeded() == {"audit", "holds"}
    assert result.xcom("audit", "audit")["run_id"] == gate.pinned.run_id
    audit = gate.document("audit")
    assert audit["true_prevalence"][1] == sample[LABEL].mean()
    assert audit["true_prevalence_low"][1] < SHIFTED < audit["true_prevalence_high"][1]


def test_labels_expose_a_change_that_left_the_predictions_alone(fraud, run_dag):
    batch = fraud.batch(SOURCE, labelled=True)
    gate = Gate(fraud, batch).run()
    rows = pd.read_parquet(batch)
    rows[LABEL] = rows[LABEL].to_numpy()[::-1]

    result = run_dag(audit_dag(fraud, lambda: rows))

    assert result.succeeded() == {"audit", "broken"}
    tags = gate.record.data.tags
    assert (tags["labelshift.verdict"], tags["labelshift.audit"]) == ("stable", "unrelated")


def test_a_batch_that_cannot_be_found_or_told_apart_is_explained(fraud, run_dag):
    for gate_id in ("daily", "weekly"):
        run_gate(fraud, SOURCE, 1, gate_id=gate_id)
    labelled = fraud.batch(SOURCE, labelled=True)

    ambiguous = failure_of(run_dag(audit_dag(fraud, labelled)), "audit")
    unknown = failure_of(run_dag(audit_dag(fraud, labelled, batch_id="2026-01-01")), "audit")

    assert "'daily', 'weekly'. Pick one with gate_id" in ambiguous
    assert "The newest there is batch 'day 1'" in unknown
