"""Saving a corrected model as a drop-in for its parent.

A child starts as a copy of the parent's folder with the model file replaced. So it keeps the signature,
input example, code, metadata and requirements exactly, and no requirements are ever inferred.
"""

from __future__ import annotations

import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timezone
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
import pandas as pd
from mlflow.pyfunc.model import PythonModel

from airflow_labelshift import internals
from airflow_labelshift.correction.structure import is_a, library_of
from airflow_labelshift.errors import LabelShiftError, ModelError
from airflow_labelshift.internals import embeds_code
from airflow_labelshift.models.inputs import cause_of
from airflow_labelshift.models.loading import LoadedModel
from airflow_labelshift.models.versions import read_description, write_description
from airflow_labelshift.models.wrapper import columns_of

BOOSTER_FLAVORS = ("lightgbm", "xgboost", "catboost")
_MODEL_FILE_KEYS = {"sklearn": "pickled_model", "python_function": "python_model", "pytorch": "model_data"}
# What describes the parent's place in the registry, and not the model.
_LEFT_BEHIND = shutil.ignore_patterns("registered_model_meta", "__pycache__")
_LOCAL_CODE_ADVICE = (
    "Move that code to an installed package, or save the model in train_fn and return its path."
)
_REQUEST_ROWS = 50
_KINDS = {"f": "floats", "i": "integers", "u": "integers", "b": "booleans"}


def copy_model(source: Path, directory: Path) -> None:
    """Copy a model folder's contents, writable whatever the source's permissions."""
    shutil.copytree(source, directory, ignore=_LEFT_BEHIND, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for folder in (directory, *filter(Path.is_dir, directory.rglob("*"))):
        folder.chmod(folder.stat().st_mode | 0o700)


def write_metadata(fields: dict[str, Any], directory: Path) -> None:
    """Write the MLmodel file of a new model, with none of its parent's identity."""
    fields = {
        name: value for name, value in fields.items() if name not in ("run_id", "model_id", "artifact_path")
    }
    fields["model_uuid"] = uuid.uuid4().hex
    fields["utc_time_created"] = datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M:%S.%f")
    fields["model_size_bytes"] = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    write_description(directory, fields)


def save_like(parent: LoadedModel, model: Any, directory: Path, *, scores_only: bool = False) -> None:
    """Save ``model`` in its parent's format, or else in its own, with ``scores_only`` as the parent."""
    if isinstance(model, (str, os.PathLike)):
        if not (Path(model) / "MLmodel").is_file():
            raise ModelError(f"train_fn returned the path {str(model)!r}, which holds no MLmodel file.")
        copy_model(Path(model), directory)
        metadata = read_description(directory)
        if signature := metadata.get("signature") or read_description(parent.directory).get("signature"):
            metadata["signature"] = signature
    elif flavor := _shared_flavor(parent, model):
        copy_model(parent.directory, directory)
        metadata = read_description(directory)
        _replace_model_file(parent, model, flavor, metadata["flavors"][flavor], directory)
    else:
        _save_in_own_flavor(parent, model, directory, "predict_proba" if scores_only else "predict")
        metadata = read_description(directory)
    write_metadata(metadata, directory)


def _shared_flavor(parent: LoadedModel, model: Any) -> str | None:
    """The parent's flavour, if ``model`` can take the place of the model in it."""
    flavors = parent.pyfunc.metadata.flavors
    if isinstance(model, PythonModel):
        pickled = str(flavors["python_function"].get("python_model", "")).endswith(".pkl")
        return "python_function" if pickled else None
    if "pytorch" in flavors and is_a(model, "Module"):
        return "pytorch"
    if "sklearn" in flavors and hasattr(model, "predict") and not is_a(model, "Booster"):
        return "sklearn"
    return next(
        (name for name in BOOSTER_FLAVORS if name in flavors and type(model) is type(parent.raw)), None
    )


def _replace_model_file(
    parent: LoadedModel, model: Any, flavor: str, settings: dict[str, Any], directory: Path
) -> None:
    path = directory / settings[_MODEL_FILE_KEYS.get(flavor, "data")]
    try:
        if flavor == "catboost":
            model.save_model(str(path), format=settings.get("save_format", "cbm"))
        elif flavor == "xgboost" or is_a(model, "Booster"):
            model.save_model(str(path))
        elif flavor == "pytorch":
            _write_torch(parent, model, path)
        elif settings.get("serialization_format") == "skops":
            settings["skops_trusted_types"] = write_skops(model, path, settings.get("skops_trusted_types"))
        else:
            # What cloudpickle writes, pickle reads.
            with path.open("wb") as file:
                cloudpickle.dump(model, file)
            _refuse_foreign_bytecode(parent, path)
    except (LabelShiftError, OSError):
        raise
    except Exception as error:
        raise ModelError(
            f"The {type(model).__name__} cannot be saved in its parent's format "
            f"({settings.get('serialization_format', flavor)}): {error}"
        ) from error


def write_skops(model: Any, path: Path, trusted: list[str] | None) -> list[str] | None:
    """Return the types to trust: the parent's, and those that the refit or the user's train_fn added."""
    import skops.io

    skops.io.dump(model, path)
    added = set(skops.io.get_untrusted_types(file=path)) - set(trusted or ())
    _refuse_local_types(added)
    return sorted({*added, *(trusted or ())}) or None


def _write_torch(parent: LoadedModel, module: Any, folder: Path) -> None:
    # An exported graph keeps the mode it was traced in, and with it any dropout. A loaded one cannot switch.
    with suppress(NotImplementedError):
        module.eval()
    if (pickle := folder / "model.pth").exists():
        import_module("torch").save(module, pickle, pickle_module=import_module(internals.TORCH_PICKLER))
        _refuse_foreign_bytecode(parent, pickle)
        return
    with TemporaryDirectory() as scratch:
        import_module("mlflow.pytorch").save_model(
            module,
            scratch,
            serialization_format="pt2",
            signature=parent.pyfunc.metadata.signature,
            input_example=parent.pyfunc.input_example,
            pip_requirements=["torch"],
        )
        copy_model(Path(scratch, folder.name), folder)


def _save_in_own_flavor(parent: LoadedModel, model: Any, directory: Path, method: str) -> None:
    metadata = parent.pyfunc.metadata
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
    elif is_a(model, "Booster") and library_of(model) in BOOSTER_FLAVORS:
        import_module(f"mlflow.{library_of(model)}").save_model(model, **options)
    elif hasattr(model, "predict") and hasattr(model, "classes_"):
        import_module("mlflow.sklearn").save_model(
            model, serialization_format="cloudpickle", pyfunc_predict_fn=method, **options
        )
    else:
        raise ModelError(
            f"train_fn returned a {type(model).__name__}. It must return a fitted classifier, a booster, an "
            "mlflow.pyfunc.PythonModel, the path of a saved MLflow model, or a PyTorch module if the parent "
            "is one."
        )


@contextmanager
def embedding_local_code(parent: LoadedModel) -> Iterator[None]:
    """Pickle by value whatever neither an installed package nor the parent's code folder defines.

    By reference, the model would load only where the DAG's files can be imported.
    """
    code = parent.pyfunc.metadata.flavors["python_function"].get("code")
    shipped = {path.stem for path in (parent.directory / code).iterdir()} if code else set()
    # Packages may also be installed into any folder on the path, as by `pip install --target`.
    targets = {
        Path(str(found.locate_file(""))).resolve() for found in distributions() if found.read_text("RECORD")
    }
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            # Through __dict__, since asking a lazy module for an attribute imports it.
            fields = getattr(module, "__dict__", {})
            file = str(fields.get("__file__"))
            if (
                fields.get("__name__") == name
                and file.endswith(".py")
                and name.partition(".")[0] not in shipped | getattr(sys, "stdlib_module_names", set())
                and not _is_installed(Path(file).resolve(), targets)
            ):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_installed(file: Path, targets: set[Path]) -> bool:
    return bool({"site-packages", "dist-packages"} & set(file.parts) or targets & set(file.parents))


def _refuse_local_types(type_names: Iterable[str]) -> None:
    """For skops, which stores only the name of a type."""
    local_modules = cloudpickle.list_registry_pickle_by_value()
    if local := sorted(name for name in type_names if name.rpartition(".")[0] in local_modules):
        raise ModelError(
            f"The parent is saved with skops, which cannot embed {local}, so the new model would not load "
            f"where it is served. {_LOCAL_CODE_ADVICE}"
        )


def _refuse_foreign_bytecode(parent: LoadedModel, pickle: Path) -> None:
    """Embedded code is bytecode, which crashes any other minor version of Python."""
    here = f"{sys.version_info.major}.{sys.version_info.minor}"
    served = str(parent.pyfunc.metadata.flavors["python_function"].get("python_version", here))
    if served.split(".")[:2] != here.split(".") and embeds_code(pickle.read_bytes()):
        raise ModelError(
            f"The new model embeds code compiled by this worker's Python {here}, which would crash on its "
            f"parent's Python {served}. {_LOCAL_CODE_ADVICE}"
        )


def check_drop_in(parent: LoadedModel, child: LoadedModel, sample: pd.DataFrame) -> None:
    """Refuse a child that would not answer a request as its parent does."""
    if (sample := sample.head(_REQUEST_ROWS)).empty:
        return
    request = parent.request(sample)
    try:
        expected = _form(parent.pyfunc.predict(request))
    except Exception:
        # Only its estimator can be used (LightGBM on categories behind a signature), and so for the child.
        child.answer(sample, check=False)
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
        kind = _KINDS.get(values.dtype.kind, "text")
        return f"{name + ': ' if name else ''}{' x '.join(['n', *map(str, values.shape[1:])])} {kind}"

    return f"{type(output).__name__}({', '.join(describe(*column) for column in columns_of(output).items())})"
