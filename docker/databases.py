"""PostgreSQL and Redis from the system's packages, in place of their images."""

import os
import pwd
import shutil
import subprocess
from pathlib import Path
from typing import Any

from processes import Service, StackError

USER = "labelshift"


def postgres(folder: Path, *, port: int, password: str) -> Service:
    programs = _postgres_programs()
    folder.mkdir(mode=0o700, exist_ok=True)
    options = {"cwd": folder, "env": {"LC_ALL": "C"}, **_account(folder)}
    if not (folder / "data" / "PG_VERSION").exists():
        _create_cluster(programs, folder, password, options)
    address = ["-h", "127.0.0.1", "-p", str(port)]
    return Service(
        name="postgres",
        command=[str(programs / "postgres"), "-D", "data", "-k", "", *address],
        check=[str(programs / "pg_isready"), "-U", USER, "-d", "postgres", *address],
        options=options,
    )


def redis(folder: Path, *, port: int, password: str) -> Service:
    if shutil.which("redis-server") is None:
        raise StackError("Redis is not installed. On Debian: apt-get install redis-server")
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / "redis.conf").write_text(f'bind 127.0.0.1\nport {port}\nsave ""\nrequirepass {password}\n')
    return Service(
        name="redis",
        command=["redis-server", "./redis.conf"],
        check=["redis-cli", "-e", "-h", "127.0.0.1", "-p", str(port), "ping"],
        options={"cwd": folder, "env": {"PATH": os.environ["PATH"], "REDISCLI_AUTH": password}},
    )


def _postgres_programs() -> Path:
    # Debian keeps the server's programs off the PATH.
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        raise StackError("PostgreSQL's server is not installed. On Debian: apt-get install postgresql")
    return Path(initdb).resolve().parent


def _account(folder: Path) -> dict[str, Any]:
    """PostgreSQL refuses to run as root, so root hands the folder to another user."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    if closed := [parent for parent in folder.parents if not parent.stat().st_mode & 0o001]:
        raise StackError(
            f"PostgreSQL cannot run as root, and no other user may enter {closed[-1]}. Start the stack as "
            "an ordinary user, or choose another folder with STACK_DIR."
        )
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _create_cluster(programs: Path, folder: Path, password: str, options: dict[str, Any]) -> None:
    # Only the folder's owner can reach this file.
    (folder / "password").write_text(password)
    (folder / "password").chmod(0o644)
    command = [programs / "initdb", "-D", "data", "-U", USER, "--pwfile=password", "--auth=scram-sha-256"]
    result = subprocess.run([*command, "--encoding=UTF8"], capture_output=True, text=True, **options)
    (folder / "password").unlink()
    if result.returncode:
        raise StackError(f"PostgreSQL could not create its files:\n{result.stderr}")
