"""A second API server on the stack's database, under the FAB auth manager, whose roles can name single DAGs.

As a script, it creates FAB's tables and a user who may read one DAG.
"""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

USER, PASSWORD = "analyst", "a-password-for-this-test"
READABLE = ("Website", "Plugins", "DAG:guarded")
START = 'source "$1"; airflow_settings; python "$2" && exec airflow api-server'


@contextmanager
def fab_server(stack, port):
    """Yield its process, which is still starting."""
    project = Path(__file__).parents[2]
    postgres = next((stack.folder / "postgres").rglob("postmaster.pid")).read_text().splitlines()[3]
    variables = {
        **stack.secrets,
        **dict.fromkeys(("STACK_BIND", "STACK_AIRFLOW_HOST", "STACK_MLFLOW_HOST"), "127.0.0.1"),
        "STACK_DIR": str(stack.folder),
        "STACK_POSTGRES": f"127.0.0.1:{postgres}",
        "STACK_AIRFLOW_PORT": str(port),
        "AIRFLOW__CORE__AUTH_MANAGER": "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(project),
        "HOME": str(stack.folder / "home"),
    }
    command = ["bash", "-c", START, "fab", project / "docker" / "settings.sh", __file__]
    with (stack.folder / "logs" / "fab.log").open("w") as log:
        server = subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)
    try:
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def add_user():
    from airflow import settings
    from airflow.providers.fab.auth_manager.cli_commands.utils import get_application_builder
    from airflow.providers.fab.auth_manager.models.db import FABDBManager

    FABDBManager(settings.Session()).initdb()
    with get_application_builder() as builder:
        role = builder.sm.add_role("One DAG")
        for resource in READABLE:
            builder.sm.add_permission_to_role(role, builder.sm.create_permission("can_read", resource))
        builder.sm.add_user(USER, "An", "Analyst", "analyst@example.com", role, PASSWORD)


if __name__ == "__main__":
    add_user()
