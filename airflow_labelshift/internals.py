"""Every use of a private part of another library. A test of each shows when a release of it moves one."""

from enum import Enum
from typing import Any

# The module that MLflow's PyTorch flavour pickles with, and names in the models that it saves.
TORCH_PICKLER = "mlflow.pytorch.pickle_module"


class Base(str, Enum):
    """Base classes that scikit-learn does not export, by name."""

    BAGGING = "BaseBagging"
    DISCRETE_BAYES = "_BaseDiscreteNB"
    FOREST = "BaseForest"
    SEARCH = "BaseSearchCV"
    SUPPORT_VECTORS = "BaseSVC"
    THRESHOLDED = "BaseThresholdClassifier"
    TREE = "BaseDecisionTree"


class _Echo:
    def predict(self, data: Any, params: Any = None) -> Any:
        return data


def apply_signature(data: Any, metadata: Any) -> Any:
    """What MLflow hands to a model after it has applied the signature. No public function returns that."""
    from mlflow.pyfunc import PyFuncModel

    return PyFuncModel(model_meta=metadata, model_impl=_Echo()).predict(data)


def auth_plugin(name: str) -> Any:
    """What the MLflow auth plugin of that name signs requests with."""
    from mlflow.tracking.request_auth.registry import fetch_auth

    return fetch_auth(name)


def embeds_code(pickled: bytes) -> bool:
    """Whether cloudpickle stored any function by value."""
    return b"_make_function" in pickled


def path_within(filesystem: Any, url: str) -> str:
    """A URL as an fsspec filesystem spells it in its listings."""
    return str(filesystem._strip_protocol(url))
