"""The registry entry of a gate whose model is served elsewhere.

Version 1 stands for the raw scores, and each later one holds a correction and no model. So such a gate
promotes, waits, rolls back and reports as any other does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.tracking import registry
from airflow_labelshift.tracking.batch_run import NO_MODEL, BatchRun, Tag
from airflow_labelshift.tracking.model_files import create_version, log_model
from airflow_labelshift.tracking.session import Session, if_exists

_DESCRIPTION = "Corrections of logged scores, which `labelshift export` prints. No version can be loaded."


@contextmanager
def stand_in_folder(*, is_base: bool = False) -> Iterator[Path]:
    """Yield a model folder that holds no model."""
    with TemporaryDirectory() as folder:
        Path(folder, "MLmodel").write_text(
            f"flavors: {{}}\nmodel_uuid: {NO_MODEL if is_base else uuid4().hex}\n"
        )
        yield Path(folder)


def register_stand_in(session: Session, run: BatchRun) -> None:
    """Create the entry that the run watches, or finish what an earlier attempt began."""
    client, name = session.client, run.watch.name
    if if_exists(client.get_registered_model, name) is None:
        registry.with_tags(
            {Tag.STAND_IN: run.experiment_id},
            lambda tags: client.create_registered_model(name, tags, _DESCRIPTION),
        )
    model = registry.registered_model(session, name)
    if not (home := registry.tag_of(model, Tag.STAND_IN)):
        raise ConfigurationError(
            f"A gate with no model_uri keeps its corrections in the registry under its id, but {name!r} is a "
            "model of yours. Choose another gate_id, or name that model in model_uri."
        )
    if home != run.experiment_id:
        raise ConfigurationError(
            f"The registry entry {name!r} belongs to a gate in the experiment with the id {home}. "
            "Two gates that shared it would move each other's cut-off, so choose another gate_id."
        )
    if model.aliases:
        return
    if not registry.list_versions(session, name):
        with stand_in_folder(is_base=True) as folder:
            create_version(session, run, log_model(session, run, folder), description="The raw scores.")
    first = registry.list_versions(session, name)[0]
    registry.RegistryAlias(session, run.watch).point("serving", str(first.version))
