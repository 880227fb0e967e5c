import pytest

from airflow_labelshift.demo import claimed, environment
from airflow_labelshift.errors import ConfigurationError


def test_a_second_run_replaces_the_first_and_keeps_other_files(tmp_path):
    with claimed(tmp_path):
        (tmp_path / "reports" / "old.html").touch()
    (tmp_path / "notes.txt").touch()

    with claimed(tmp_path):
        assert list((tmp_path / "reports").iterdir()) == []
        assert (tmp_path / "notes.txt").exists()


def test_a_folder_with_someone_elses_data_is_left_alone(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "mine.csv").touch()

    with pytest.raises(ConfigurationError, match="left alone"), claimed(tmp_path):
        pass

    assert sorted(path.name for path in tmp_path.rglob("*")) == ["data", "mine.csv"]


def test_two_demos_cannot_share_a_folder(tmp_path):
    with claimed(tmp_path), pytest.raises(ConfigurationError, match="Another demo"), claimed(tmp_path):
        pass


def test_a_path_that_would_be_misread_is_refused(tmp_path):
    with pytest.raises(ConfigurationError, match=r"holds \?"), claimed(tmp_path / "what?"):
        pass


def test_the_users_own_airflow_and_mlflow_are_out_of_reach(tmp_path, monkeypatch):
    for name in ("AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", "AIRFLOW_CONN_MLFLOW_DEFAULT", "MLFLOW_REGISTRY_URI"):
        monkeypatch.setenv(name, "the user's own")

    assert "the user's own" not in environment(tmp_path).values()
