"""The files of MLflow runs as a file system, on the server of the open session."""

from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, Any
from urllib.parse import quote

from fsspec import AbstractFileSystem
from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.tracking.session import configured_tracking_uri, if_exists


class RunFiles(AbstractFileSystem):  # type: ignore[misc]
    """Reads ``runs:/<run id>/<path>``. MLflow keeps no version of a file, so none has a fingerprint."""

    protocol = "runs"
    cachable = False

    def __init__(self) -> None:
        super().__init__()
        if (uri := configured_tracking_uri()) is None:
            raise ConfigurationError("A runs:/ path needs an MLflow server, and none is configured.")
        self._client = MlflowClient(uri)
        self._repositories: dict[str, Any] = {}
        self._latest: tuple[str, str, TemporaryDirectory[str]] | None = None

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path.removeprefix("runs:").strip("/")

    def unstrip_protocol(self, name: str) -> str:
        return f"runs:/{self._strip_protocol(name)}"

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[Any]:
        folder = self._strip_protocol(path)
        repository, within = self._locate(folder)
        entries = [
            {
                "name": f"{folder}/{PurePosixPath(entry.path).name}",
                "size": entry.file_size,
                "type": "directory" if entry.is_dir else "file",
            }
            for entry in repository.list_artifacts(within or None)
        ]
        return entries if detail else [entry["name"] for entry in entries]

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        name = self._strip_protocol(path)
        if "/" not in name:
            return {"name": name, "size": 0, "type": "directory"}
        for entry in self.ls(name.rpartition("/")[0]):
            if entry["name"] == name:
                return dict(entry)
        raise FileNotFoundError(path)

    # fsspec's own would take any error, an outage too, for "no".
    def isfile(self, path: str) -> bool:
        return self._kind(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._kind(path) == "directory"

    def exists(self, path: str, **options: Any) -> bool:
        return self._kind(path) is not None

    def walk(self, *args: Any, **options: Any) -> Any:
        return super().walk(*args, **options | {"on_error": "raise"})

    def _kind(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None

    def _open(self, path: str, mode: str = "rb", **options: Any) -> IO[bytes]:
        """MLflow cannot stream, so the latest file lies on the disk. A reader may open it several times."""
        repository, within = self._locate(path)
        if isinstance(repository, LocalArtifactRepository):  # It stores names that it would not hand back.
            return open(Path(repository.artifact_dir, within), "rb")
        if self._latest is None or self._latest[0] != path:
            folder = TemporaryDirectory(prefix="labelshift-")
            # This one pastes the name into a URL.
            within = quote(within) if isinstance(repository, HttpArtifactRepository) else within
            self._latest = path, repository.download_artifacts(within, folder.name), folder
        return open(self._latest[1], "rb")

    def _locate(self, path: str) -> tuple[Any, str]:
        """The run's artifact store, and the path within it, which in a URI would end at a # or a ?."""
        run_id, _, within = self._strip_protocol(path).partition("/")
        if run_id not in self._repositories:
            if (run := if_exists(self._client.get_run, run_id) if run_id else None) is None:
                raise FileNotFoundError(path)
            # Given `runs:/`, MLflow would also ask for logged models, which not every server has.
            self._repositories[run_id] = get_artifact_repository(run.info.artifact_uri)
        return self._repositories[run_id], within
