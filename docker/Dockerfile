# Slim, because the full image's providers pin other versions than those that requirements.lock tests.
FROM apache/airflow:slim-3.3.2-python3.11

USER root
# LightGBM's wheel leaves OpenMP to the system.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
# A new volume takes the owner of the folder that it is mounted on.
RUN install --directory --owner airflow --group root /opt/stack /opt/stack/mlflow /opt/labelshift
USER airflow

WORKDIR /opt/labelshift
COPY --chown=airflow:root . .
RUN pip install --no-cache-dir --constraint requirements.lock --requirement docker/requirements.txt .

# The first: Compose orders the services, and the entry point's own check would look for SQLite.
# The second: a signal must reach only a Celery worker's main process, which then lets its tasks finish.
ENV CONNECTION_CHECK_MAX_COUNT=0 DUMB_INIT_SETSID=0
