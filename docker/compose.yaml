# Airflow with Celery, and MLflow, with the example DAGs and their models. See docs/deployment.md.
# up.py reads this file too: it gives each service the same command, variables, order and health check.
name: labelshift

x-addresses: &addresses
  STACK_DIR: /opt/stack
  STACK_BIND: 0.0.0.0
  STACK_POSTGRES: postgres:5432
  STACK_REDIS: redis:6379
  STACK_AIRFLOW_HOST: api-server
  STACK_AIRFLOW_PORT: ${STACK_AIRFLOW_PORT:-8080}
  STACK_MLFLOW_HOST: mlflow
  STACK_MLFLOW_PORT: ${STACK_MLFLOW_PORT:-5000}

x-airflow-variables: &airflow-variables
  <<: *addresses
  AIRFLOW_FERNET_KEY: ${AIRFLOW_FERNET_KEY:?run docker/make-secrets.sh}
  AIRFLOW_JWT_SECRET: ${AIRFLOW_JWT_SECRET:?run docker/make-secrets.sh}
  AIRFLOW_SECRET_KEY: ${AIRFLOW_SECRET_KEY:?run docker/make-secrets.sh}
  POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run docker/make-secrets.sh}
  REDIS_PASSWORD: ${REDIS_PASSWORD:?run docker/make-secrets.sh}

x-unprivileged: &unprivileged
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: *unprivileged
  build: {context: .., dockerfile: docker/Dockerfile}
  user: "50000:0"
  environment: *airflow-variables
  volumes: ["airflow:/opt/stack"]

x-check: &check
  interval: 10s
  timeout: 30s
  retries: 6
  start_period: 10m

services:
  postgres:
    <<: *unprivileged
    image: postgres:15
    user: postgres
    environment:
      POSTGRES_USER: labelshift
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run docker/make-secrets.sh}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *check
      # Over TCP, since the server that the image runs while it initialises listens on a socket only.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, labelshift]

  redis:
    <<: *unprivileged
    image: redis:7.2
    user: redis
    command: [sh, -c, 'exec redis-server --save "" --requirepass "$$REDISCLI_AUTH"']
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run docker/make-secrets.sh}
    healthcheck:
      <<: *check
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]

  mlflow:
    <<: *service
    command: [bash, docker/service.sh, start, mlflow]
    environment:
      <<: *addresses
      MLFLOW_ADMIN_PASSWORD: ${MLFLOW_ADMIN_PASSWORD:?run docker/make-secrets.sh}
      MLFLOW_SECRET_KEY: ${MLFLOW_SECRET_KEY:?run docker/make-secrets.sh}
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run docker/make-secrets.sh}
    # No other service mounts this: the workers reach artifacts through the server.
    volumes: ["mlflow:/opt/stack/mlflow"]
    ports: ["127.0.0.1:${STACK_MLFLOW_PORT:-5000}:${STACK_MLFLOW_PORT:-5000}"]
    healthcheck:
      <<: *check
      test: [CMD, bash, docker/service.sh, check, mlflow]
    depends_on:
      postgres: {condition: service_healthy}

  airflow-setup:
    <<: *service
    command: [bash, docker/service.sh, start, airflow-setup]
    environment:
      <<: *airflow-variables
      AIRFLOW_ADMIN_PASSWORD: ${AIRFLOW_ADMIN_PASSWORD:?run docker/make-secrets.sh}
      AIRFLOW_REVIEWER_PASSWORD: ${AIRFLOW_REVIEWER_PASSWORD:?run docker/make-secrets.sh}
      MLFLOW_GATE_PASSWORD: ${MLFLOW_GATE_PASSWORD:?run docker/make-secrets.sh}
    depends_on:
      postgres: {condition: service_healthy}

  examples:
    <<: *service
    command: [bash, docker/service.sh, start, examples]
    environment:
      <<: *addresses
      MLFLOW_ADMIN_PASSWORD: ${MLFLOW_ADMIN_PASSWORD:?run docker/make-secrets.sh}
      MLFLOW_GATE_PASSWORD: ${MLFLOW_GATE_PASSWORD:?run docker/make-secrets.sh}
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run docker/make-secrets.sh}
    depends_on:
      mlflow: {condition: service_healthy}

  api-server:
    <<: *service
    command: [bash, docker/service.sh, start, api-server]
    ports: ["127.0.0.1:${STACK_AIRFLOW_PORT:-8080}:${STACK_AIRFLOW_PORT:-8080}"]
    healthcheck:
      <<: *check
      test: [CMD, bash, docker/service.sh, check, api-server]
    depends_on:
      airflow-setup: {condition: service_completed_successfully}

  scheduler:
    <<: *service
    command: [bash, docker/service.sh, start, scheduler]
    healthcheck:
      <<: *check
      test: [CMD, bash, docker/service.sh, check, scheduler]
    depends_on:
      airflow-setup: {condition: service_completed_successfully}
      redis: {condition: service_healthy}

  dag-processor:
    <<: *service
    command: [bash, docker/service.sh, start, dag-processor]
    healthcheck:
      <<: *check
      test: [CMD, bash, docker/service.sh, check, dag-processor]
    depends_on:
      airflow-setup: {condition: service_completed_successfully}

  worker-1: &worker
    <<: *service
    command: [bash, docker/service.sh, start, worker-1]
    # A worker finishes its tasks before it stops, and Compose would kill it after ten seconds.
    stop_grace_period: 15m
    healthcheck:
      <<: *check
      test: [CMD, bash, docker/service.sh, check, worker-1]
    depends_on:
      api-server: {condition: service_healthy}
      examples: {condition: service_completed_successfully}
      mlflow: {condition: service_healthy}
      redis: {condition: service_healthy}

  worker-2:
    <<: *worker
    command: [bash, docker/service.sh, start, worker-2]
    healthcheck:
      <<: *check
      test: [CMD, bash, docker/service.sh, check, worker-2]

volumes:
  airflow:
  mlflow:
  postgres:
