"""What can be checked of the image and the Compose file without a Docker engine."""

import json
import os
import re
import subprocess

import pytest

from tests.e2e.stack import DOCKER, read_variables

pytestmark = pytest.mark.slow


def make_secrets(file):
    subprocess.run(["bash", DOCKER / "make-secrets.sh", file], check=True)
    return read_variables(file)


def compose_config(env_file):
    return subprocess.run(
        ["docker", "compose", "--env-file", env_file, "config", "--format", "json"],
        cwd=DOCKER,
        # `config` needs no engine, so it is given none.
        env={name: os.environ[name] for name in ("PATH", "HOME")}
        | {"DOCKER_HOST": f"unix://{env_file}.sock"},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def secrets_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("compose") / ".env"
    make_secrets(file)
    return file


@pytest.fixture(scope="module")
def services(secrets_file):
    result = compose_config(secrets_file)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def test_only_the_web_interfaces_are_published_and_only_on_loopback(services):
    ports = {
        (name, port["host_ip"], port["published"])
        for name, service in services.items()
        for port in service.get("ports", [])
    }
    assert ports == {("api-server", "127.0.0.1", "8080"), ("mlflow", "127.0.0.1", "5000")}


def test_no_service_runs_as_root_or_can_become_root(services):
    for name, service in services.items():
        assert service["user"].partition(":")[0] not in ("0", "root"), name
        assert (service["cap_drop"], service["security_opt"]) == (["ALL"], ["no-new-privileges:true"]), name


def test_every_server_has_a_health_check(services):
    unchecked = {name for name, service in services.items() if "healthcheck" not in service}
    assert unchecked == {"airflow-setup", "examples"}


def test_the_addresses_name_services(services):
    variables = services["worker-1"]["environment"]
    for name in ("STACK_POSTGRES", "STACK_REDIS", "STACK_AIRFLOW_HOST", "STACK_MLFLOW_HOST"):
        assert variables[name].partition(":")[0] in services


def test_workers_cannot_read_mlflows_files(services):
    users = {name for name, s in services.items() for v in s.get("volumes", []) if v["source"] == "mlflow"}
    assert users == {"mlflow"}


def test_compose_refuses_to_start_without_secrets(tmp_path):
    (tmp_path / ".env").touch()
    result = compose_config(tmp_path / ".env")
    assert result.returncode != 0
    assert "make-secrets.sh" in result.stderr


def test_secrets_are_random_private_and_made_once(secrets_file, tmp_path):
    first, other = read_variables(secrets_file), make_secrets(tmp_path / ".env")
    assert len({*first.values(), *other.values()}) == 2 * len(first) > 0
    assert secrets_file.stat().st_mode & 0o777 == 0o600
    assert make_secrets(secrets_file) == first


def test_the_image_holds_the_versions_that_are_tested():
    locked = (DOCKER.parent / "requirements.lock").read_text()
    (version,) = re.findall(r"^FROM apache/airflow:slim-([\d.]+)-", (DOCKER / "Dockerfile").read_text(), re.M)
    assert f"\napache-airflow=={version}\n" in locked
    for name in re.findall(r"^[\w-]+", (DOCKER / "requirements.txt").read_text(), re.M):
        assert f"\n{name}==" in locked


def test_workers_have_time_to_finish_while_what_they_need_still_runs(services):
    for name in ("worker-1", "worker-2"):
        assert services[name]["stop_grace_period"] == "15m0s"
        # Compose stops a service before those that it depends on.
        assert {"api-server", "mlflow", "redis"} <= services[name]["depends_on"].keys()


def test_the_image_has_the_boosters_and_the_system_library_that_one_needs():
    asked = re.findall(r"^[\w-]+", (DOCKER / "requirements.txt").read_text(), re.M)
    assert {"catboost", "lightgbm", "xgboost-cpu"} <= set(asked)
    assert re.search(r"apt-get install .*\blibgomp1\b", (DOCKER / "Dockerfile").read_text())
