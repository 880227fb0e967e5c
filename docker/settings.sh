# Every setting of the stack, with and without Docker. The STACK_ addresses and the secrets come from
# the environment, and each service has only the secrets that compose.yaml gives it.

airflow_url=http://$STACK_AIRFLOW_HOST:$STACK_AIRFLOW_PORT
mlflow_url=http://$STACK_MLFLOW_HOST:$STACK_MLFLOW_PORT
mlflow_gate_user=labelshift

export DO_NOT_TRACK=true MLFLOW_DISABLE_TELEMETRY=true
export FRAUD_DATA=$STACK_DIR/data/fraud
# Tasks run side by side, where library thread pools only fight each other.
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

database_url() { echo "postgresql+psycopg2://labelshift:$POSTGRES_PASSWORD@$STACK_POSTGRES/$1"; }
broker_url() { echo "redis://:$REDIS_PASSWORD@$STACK_REDIS/0"; }

airflow_settings() {
  export AIRFLOW_HOME=$STACK_DIR/airflow
  export AIRFLOW__CORE__LOAD_EXAMPLES=False
  export AIRFLOW__CORE__EXECUTOR=CeleryExecutor
  export AIRFLOW__CORE__EXECUTION_API_SERVER_URL=$airflow_url/execution/
  export AIRFLOW__CORE__FERNET_KEY=$AIRFLOW_FERNET_KEY
  export AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS=admin:admin,reviewer:user
  export AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE=$AIRFLOW_HOME/passwords.json
  export AIRFLOW__DATABASE__SQL_ALCHEMY_CONN=$(database_url airflow)
  export AIRFLOW__API__HOST=$STACK_BIND
  export AIRFLOW__API__PORT=$STACK_AIRFLOW_PORT
  export AIRFLOW__API__BASE_URL=http://127.0.0.1:$STACK_AIRFLOW_PORT
  export AIRFLOW__API__SECRET_KEY=$AIRFLOW_SECRET_KEY
  export AIRFLOW__API_AUTH__JWT_SECRET=$AIRFLOW_JWT_SECRET
  export AIRFLOW__CELERY__BROKER_URL=$(broker_url)
  export AIRFLOW__CELERY__WORKER_CONCURRENCY=2
  export AIRFLOW__CELERY__SYNC_PARALLELISM=1
  export AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL=30
  export AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL=300
  # The whole stack shares one machine, where the default time-outs fail tasks that are merely slow.
  export AIRFLOW__CELERY__OPERATION_TIMEOUT=60
  export AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT=60
  export AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT=120
  export AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT=180
}

mlflow_settings() {
  export MLFLOW_HOST=$STACK_BIND
  export MLFLOW_PORT=$STACK_MLFLOW_PORT
  export MLFLOW_WORKERS=1
  export MLFLOW_BACKEND_STORE_URI=$(database_url mlflow)
  export MLFLOW_ARTIFACTS_DESTINATION=$STACK_DIR/mlflow/artifacts
  # Any other Host header gets 403 from the API, while /health still answers 200.
  export MLFLOW_SERVER_ALLOWED_HOSTS=$STACK_MLFLOW_HOST:$MLFLOW_PORT,127.0.0.1:$MLFLOW_PORT,localhost:$MLFLOW_PORT
  export MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
  export MLFLOW_MODEL_CATALOG_URI=
  export MLFLOW_FLASK_SERVER_SECRET_KEY=$MLFLOW_SECRET_KEY
  export MLFLOW_AUTH_ADMIN_PASSWORD=$MLFLOW_ADMIN_PASSWORD
  export MLFLOW_AUTH_CONFIG_PATH=$STACK_DIR/mlflow/auth.ini
}

mlflow_auth_config() {
  cat <<EOF
[mlflow]
admin_username = admin
database_uri = $(database_url mlflow)
default_permission = NO_PERMISSIONS
auth_cache_ttl_seconds = 60
EOF
}

airflow_passwords() {
  echo "{\"admin\": \"$AIRFLOW_ADMIN_PASSWORD\", \"reviewer\": \"$AIRFLOW_REVIEWER_PASSWORD\"}"
}

airflow_connections() {
  cat <<EOF
{
  "mlflow_default": {
    "conn_type": "mlflow",
    "host": "$mlflow_url",
    "login": "$mlflow_gate_user",
    "password": "$MLFLOW_GATE_PASSWORD",
    "extra": {"ui_url": "http://127.0.0.1:$STACK_MLFLOW_PORT"}
  },
  "warehouse": {
    "conn_type": "postgres",
    "host": "${STACK_POSTGRES%:*}",
    "port": ${STACK_POSTGRES##*:},
    "schema": "warehouse",
    "login": "labelshift",
    "password": "$POSTGRES_PASSWORD"
  }
}
EOF
}
