#!/usr/bin/env bash
# service.sh start NAME   runs one service of compose.yaml
# service.sh check NAME   succeeds if that service is healthy
set -euo pipefail

project=$(cd "$(dirname "$0")/.." && pwd)
source "$project/docker/settings.sh"
umask 077
cd "$STACK_DIR"

create_database() {
  python - "$1" <<'EOF'
import os, sys, psycopg

url = f"postgresql://labelshift:{os.environ['POSTGRES_PASSWORD']}@{os.environ['STACK_POSTGRES']}/postgres"
with psycopg.connect(url, autocommit=True) as server:
    if not server.execute("SELECT 1 FROM pg_database WHERE datname = %s", sys.argv[1:]).fetchone():
        server.execute(f"CREATE DATABASE {sys.argv[1]}")
EOF
}

start_mlflow() {
  mlflow_settings
  mkdir -p "$MLFLOW_ARTIFACTS_DESTINATION"
  mlflow_auth_config >"$MLFLOW_AUTH_CONFIG_PATH"
  create_database mlflow
  exec mlflow server --app-name basic-auth
}

add_examples() {
  export MLFLOW_TRACKING_URI=$mlflow_url
  export MLFLOW_TRACKING_USERNAME=admin MLFLOW_TRACKING_PASSWORD=$MLFLOW_ADMIN_PASSWORD
  export WAREHOUSE_URL=$(database_url warehouse)
  create_database warehouse
  exec python "$project/docker/examples.py" "$STACK_DIR/data" "$mlflow_gate_user"
}

set_up_airflow() {
  airflow_settings
  mkdir -p "$AIRFLOW_HOME/dags"
  cp "$project"/dags/*.py "$AIRFLOW_HOME/dags/"
  rm "$AIRFLOW_HOME/dags/spark_gate.py" # The stack has no Spark.
  cp "$project/airflow_labelshift/demo/dag.py" "$AIRFLOW_HOME/dags/late_arrivals.py"
  airflow_passwords >"$AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE"
  create_database airflow
  airflow db migrate
  # From a file, because `connections add` would show the password in the list of processes.
  trap 'rm -f connections.json' EXIT
  airflow_connections >connections.json
  airflow connections import --overwrite connections.json
}

start_airflow() {
  airflow_settings
  exec airflow "$@"
}

get() { curl --fail --silent --show-error --noproxy '*' "$1"; }

# The API server knows each part's last heartbeat, and asking it is much cheaper than starting Airflow.
airflow_reports_healthy() { [[ $(get "$airflow_url/api/v2/monitor/health") == *"\"$1\":{\"status\":\"healthy\""* ]]; }

# The services share the folder of task logs, so none has to serve them.
case "${1:-} ${2:-}" in
  "start mlflow") start_mlflow ;;
  "start examples") add_examples ;;
  "start airflow-setup") set_up_airflow ;;
  "start api-server" | "start dag-processor") start_airflow "$2" ;;
  "start scheduler") start_airflow scheduler --skip-serve-logs ;;
  "start worker-"*) start_airflow celery worker --skip-serve-logs --celery-hostname "$2" --pid "$2.pid" ;;
  "check mlflow") get "$mlflow_url/health" ;;
  "check api-server") airflow_reports_healthy metadatabase ;;
  "check scheduler") airflow_reports_healthy scheduler ;;
  "check dag-processor") airflow_reports_healthy dag_processor ;;
  "check worker-"*) CELERY_BROKER_URL=$(broker_url) celery inspect ping --timeout 5 --destination "celery@$2" ;;
  *) echo "Usage: service.sh start|check NAME, where NAME is a service of compose.yaml" >&2 && exit 2 ;;
esac
