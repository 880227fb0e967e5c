"""The DAGs that the end-to-end test adds to the stack's examples."""

import os
from base64 import b64encode

from airflow.sdk import DAG, Asset, task

from airflow_labelshift import LabelShiftTaskGroup
from airflow_labelshift.hooks import MlflowHook
from airflow_labelshift.operators import ConfusionMatrixOperator, FetchModelOperator, record_failure

DATA = os.environ["STACK_DIR"] + "/data"
PROMOTED = Asset("labelshift://promoted/late-arrivals")
FRAUD = {"experiment": "fraud-label-shift", "model_uri": "models:/fraud/1"}

with DAG("sharded", is_paused_upon_creation=False):
    LabelShiftTaskGroup(
        group_id="gate",
        model_uri="models:/late-arrivals@champion",
        holdout=f"{DATA}/holdout.parquet",
        target="{{ dag_run.conf['batch'] }}/*.parquet",
        train=f"{DATA}/train.parquet",
        label="arrival",
        positive_class="late",
        experiment="late-arrivals-label-shift",
        shards=2,
        promote=True,
    )

with DAG("redeploy", schedule=[PROMOTED], is_paused_upon_creation=False):

    @task
    def read_event(triggering_asset_events):
        return triggering_asset_events[PROMOTED][-1].extra

    read_event()

with DAG("guarded", is_paused_upon_creation=False):
    LabelShiftTaskGroup(
        group_id="gate",
        model_uri="models:/fraud@champion",
        holdout=f"{DATA}/fraud/holdout.parquet",
        target=f"{DATA}/fraud/north/incoming/" + "{{ dag_run.run_after | ds }}/",
        label="is_fraud",
        experiment="fraud-label-shift",
        correction="adjust",
        promote="approval",
        approvers=["reviewer"],
    )

with DAG("mistakes", is_paused_upon_creation=False):
    FetchModelOperator(task_id="wrong_password", mlflow_conn_id="wrong_password", retries=3, **FRAUD)

    ConfusionMatrixOperator(
        task_id="bad_template",
        gate=FetchModelOperator(task_id="before_bad_template", gate_id="bad_template", **FRAUD),
        holdout="{{ no_such_name }}",
        label="is_fraud",
    )

    fetch = FetchModelOperator(task_id="before_own_task", gate_id="own_task", **FRAUD)

    @task(on_failure_callback=record_failure(fetch))
    def own_task():
        with MlflowHook().get_conn():
            connection = MlflowHook.get_connection("mlflow_default")
            pair = f"{connection.login}:{connection.password}"
            print(f"Careless: {connection.password} and Basic {b64encode(pair.encode()).decode()}")
        raise RuntimeError("The user's own training failed.")

    fetch >> own_task()
