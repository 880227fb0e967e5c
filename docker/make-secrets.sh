#!/usr/bin/env bash
# Write new random secrets to a file that only its owner can read. An existing file is left alone,
# because the databases were made with its passwords.
set -euo pipefail

file=${1:-$(dirname "$0")/.env}
[[ -e $file ]] && exit

hex() { od -An -v -tx1 -N "$1" /dev/urandom | tr -d ' \n'; }

umask 077
cat >"$file" <<EOF
AIRFLOW_ADMIN_PASSWORD=$(hex 12)
AIRFLOW_REVIEWER_PASSWORD=$(hex 12)
AIRFLOW_FERNET_KEY=$(head -c 32 /dev/urandom | base64 | tr '+/' '-_')
AIRFLOW_JWT_SECRET=$(hex 64)
AIRFLOW_SECRET_KEY=$(hex 32)
MLFLOW_ADMIN_PASSWORD=$(hex 12)
MLFLOW_GATE_PASSWORD=$(hex 16)
MLFLOW_SECRET_KEY=$(hex 32)
POSTGRES_PASSWORD=$(hex 16)
REDIS_PASSWORD=$(hex 16)
EOF
