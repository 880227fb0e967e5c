"""A throwaway MariaDB server on loopback, from the system's package."""

import getpass
import os
import shutil
import subprocess
from contextlib import contextmanager

from tests.support.mlflow_server import free_port, wait_until_logged

USER, PASSWORD = "labelshift", "mariadb-test-password"


@contextmanager
def running_mariadb(folder):
    """Yield the fields of an Airflow connection to its database `risk`."""
    program = shutil.which("mariadbd", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    if program is None:
        raise RuntimeError(
            "These tests need MariaDB's server. On Debian: apt-get install mariadb-server-core"
        )
    shared = ["--no-defaults", f"--datadir={folder}/data", "--innodb-log-file-size=8M"]
    subprocess.run(["mariadb-install-db", *shared, "--skip-test-db"], check=True, capture_output=True)
    (folder / "init.sql").write_text(
        f"CREATE DATABASE risk;\nGRANT ALL ON *.* TO {USER}@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n"
    )
    port, log = free_port(), folder / "log"
    command = [program, *shared, f"--user={getpass.getuser()}", f"--init-file={folder}/init.sql"]
    command += ["--bind-address=127.0.0.1", f"--port={port}", "--socket=socket", "--skip-name-resolve"]
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        wait_until_logged("ready for connections", server, log, name="MariaDB", seconds=180)
        address = {"host": "127.0.0.1", "port": port, "schema": "risk"}
        yield {"conn_type": "mysql", "login": USER, "password": PASSWORD, **address}
    finally:
        server.kill()
        server.wait()
