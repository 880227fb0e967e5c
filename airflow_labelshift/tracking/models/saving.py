"""Saving a model as a drop-in for its parent.

A child starts as a copy of the parent's folder with the model file replaced. So it keeps the signature,
input example, code, metadata and requirements exactly, and no requirements are ever inferred.
"""

import os
import shutil
import site
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle
import pandas as pd
from mlflow.models import Model
from mlflow.pyfunc import PythonModel

from airflow_labelshift.correction.structure import is_a, library_of
from airflow_labelshift.errors import LabelShiftError, ModelError
from airflow_labelshift.tracking.models.inputs import cause_of
from airflow_labelshift.tracking.models.loading import LoadedModel
from airflow_labelshift.tracking.models.wrapper import columns_of

BOOSTER_FLAVORS = ("lightgbm", "xgboost", "catboost")
# What describes the parent's place in the registry, and not the model.
_LEFT_BEHIND = shutil.ignore_patterns("registered_model_meta", "__pycache__")


def copy_model(source: Path, directory: Path) -> None:
    """Copy a model folder's contents, writable whatever the source's permissions."""
    shutil.copytree(source, directory, ignore=_LEFT_BEHIND, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for folder in (directory, *filter(Path.is_dir, directory.rglob("*"))):
        folder.chmod(folder.stat().st_mode | 0o700)


def write_metadata(metadata: Model, directory: Path) -> None:
    """Write the MLmodel file of a new model, with none of its parent's identity."""
    fields = metadata.to_dict()
    for name in ("run_id", "model_id", "artifact_path"):
        fields.pop(name, None)
    fields["model_uuid"] = uuid.uuid4().hex
    fields["utc_time_created"] = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S.%f")
    fields["model_size_bytes"] = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    Model.from_dict(fields).save(str(directory / "MLmodel"))
    if (directory / "metadata" / "MLmodel").exists():
        shutil.copyfile(directory / "MLmodel", directory / "metadata" / "MLmodel")


def save_like(parent: LoadedModel, model: Any, directory: Path) -> None:
    """Save ``model`` in its parent's format, or in its own where the parent's cannot hold it."""
    if isinstance(model, str | os.PathLike):
        if not (Path(model) / "MLmodel").is_file():
            raise ModelError(f"train_fn returned the path {str(model)!r}, which holds no MLmodel file.")
        copy_model(Path(model), directory)
        metadata = Model.load(str(directory))
        metadata.signature = metadata.signature or parent.pyfunc.metadata.signature
    elif flavor := _shared_flavor(parent, model):
        copy_model(parent.directory, directory)
        metadata = Model.load(str(directory))
        _replace_model_file(model, flavor, metadata.flavors[flavor], directory)
    else:
        _save_in_own_flavor(parent, model, directory)
        metadata = Model.load(str(directory))
    write_metadata(metadata, directory)


@contextmanager
def embedding_local_code(parent: LoadedModel, *things: Any) -> Iterator[None]:
    """Pickle by value what was defined beside ``things``, if that is a DAG file or another loose module.

    By reference, the model would load only where that file can be imported.
    """
    found = (sys.modules.get(getattr(getattr(thing, "func", thing), "__module__", "")) for thing in things)
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    loose = {
        module
        for module in found
        if (file := getattr(module, "__file__", None))
        and not any(Path(file).resolve().is_relative_to(Path(folder).resolve()) for folder in installed)
        and not _in_code_folder(parent, module)
    }
    with ExitStack() as stack:
        for module in loose:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _in_code_folder(parent: LoadedModel, module: Any) -> bool:
    code = parent.pyfunc.metadata.flavors["python_function"].get("code")
    package = module.__name__.partition(".")[0]
    return bool(code) and any(path.stem == package for path in (parent.directory / code).iterdir())


def _refuse_unimportable(type_names: list[str]) -> None:
    loose = cloudpickle.list_registry_pickle_by_value()
    if local := [name for name in type_names if name.rpartition(".")[0] in loose]:
        raise ModelError(
            f"The parent is saved with skops, which cannot embed {local}, so the new model would not load "
            "where it is served. Move that code to an installed package, or save the model in train_fn and "
            "return its path."
        )


def check_drop_in(parent: LoadedModel, child: LoadedModel, sample: pd.DataFrame) -> None:
    """Refuse a child that would not answer a request as its parent does."""
    request = parent.request(sample)
    try:
        expected = _form(parent.pyfunc.predict(request))
    except Exception:
        # Only its estimator can be used (LightGBM on categories behind a signature), and so for the child.
        child.predict(sample)
        return
    try:
        found = _form(child.pyfunc.predict(request))
    except Exception as error:
        raise ModelError(f"The new model fails on input that its parent accepts: {cause_of(error)}") from None
    if found != expected:
        raise ModelError(
            f"The new model returns {found}, but its parent returns {expected}, so it would break the "
            "parent's callers. Return a model with the same kind of output."
        )


def _form(output: Any) -> str:
    def describe(name: str, values: Any) -> str:
        kind = {"f": "floats", "i": "integers", "u": "integers", "b": "booleans"}.get(
            values.dtype.kind, "text"
        )
        return f"{name + ': ' if name else ''}{' x '.join(['n', *map(str, values.shape[1:])])} {kind}"

    return f"{type(output).__name__}({', '.join(describe(*column) for column in columns_of(output).items())})"


def _shared_flavor(parent: LoadedModel, model: Any) -> str | None:
    """The parent's flavour, if ``model`` can take the place of the model in it."""
    flavors = parent.pyfunc.metadata.flavors
    if isinstance(model, PythonModel):
        pickled = str(flavors["python_function"].get("python_model", "")).endswith(".pkl")
        return "python_function" if pickled else None
    if "sklearn" in flavors and hasattr(model, "predict") and not is_a(model, "Booster"):
        return "sklearn"
    return next(
        (name for name in BOOSTER_FLAVORS if name in flavors and type(model) is type(parent.raw)), None
    )


def _replace_model_file(model: Any, flavor: str, settings: dict[str, Any], directory: Path) -> None:
    key = {"sklearn": "pickled_model", "python_function": "python_model"}.get(flavor, "data")
    path = directory / settings[key]
    try:
        if flavor == "catboost":
            model.save_model(str(path), format=settings.get("save_format", "cbm"))
        elif flavor == "xgboost" or is_a(model, "Booster"):
            model.save_model(str(path))
        elif settings.get("serialization_format") == "skops":
            import skops.io

            skops.io.dump(model, path)
            # These types come from the parent, which is trusted already, or from the user's train_fn.
            needed = skops.io.get_untrusted_types(file=path)
            _refuse_unimportable(needed)
            settings["skops_trusted_types"] = (
                sorted({*needed, *(settings.get("skops_trusted_types") or ())}) or None
            )
        else:
            # What cloudpickle writes, pickle reads.
            with path.open("wb") as file:
                cloudpickle.dump(model, file)
    except (LabelShiftError, OSError):
        raise
    except Exception as error:
        raise ModelError(
            f"The {type(model).__name__} cannot be saved in its parent's format "
            f"({settings.get('serialization_format', flavor)}): {error}"
        ) from error


def _save_in_own_flavor(parent: LoadedModel, model: Any, directory: Path) -> None:
    metadata = parent.pyfunc.metadata
    example = parent.pyfunc.input_example
    options: dict[str, Any] = {
        "path": str(directory),
        "signature": metadata.signature or False,
        "metadata": metadata.metadata,
        "pip_requirements": str(parent.directory / "requirements.txt"),
    }
    if code := metadata.flavors["python_function"].get("code"):
        options["code_paths"] = [str(path) for path in (parent.directory / code).iterdir()]
    if isinstance(model, PythonModel):
        import_module("mlflow.pyfunc").save_model(python_model=model, **options)
    elif is_a(model, "Module") and hasattr(model, "state_dict"):
        import_module("mlflow.pytorch").save_model(model, input_example=example, **options)
    elif is_a(model, "Booster") and library_of(model) in BOOSTER_FLAVORS:
        import_module(f"mlflow.{library_of(model)}").save_model(model, **options)
    elif hasattr(model, "predict") and hasattr(model, "classes_"):
        layout = parent.layout
        method = "predict_proba" if layout and layout.scores and layout.label is None else "predict"
        import_module("mlflow.sklearn").save_model(
            model, serialization_format="cloudpickle", pyfunc_predict_fn=method, **options
        )
    else:
        raise ModelError(
            f"train_fn returned a {type(model).__name__}. It must return a fitted classifier, a booster, a "
            "PyTorch module, an mlflow.pyfunc.PythonModel, or the path of a saved MLflow model."
        )
