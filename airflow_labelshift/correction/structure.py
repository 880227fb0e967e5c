"""What a fitted estimator is made of, and what that says about its behaviour."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from itertools import islice
from types import ModuleType
from typing import Any

from airflow_labelshift.errors import ModelError
from airflow_labelshift.internals import Base

_KNOWN_LIBRARIES = ("sklearn", "imblearn", "lightgbm", "xgboost", "catboost")
_NOT_CLASSIFYING = ("regression", "huber", "poisson", "quantile", "tweedie", "lambdarank", "reg:sq", "rank:")
# A vocabulary or a forest holds nothing new after its first entries.
_MOST_ITEMS, _MOST_PARTS = 100, 10_000
# Their `predict` is not, or not always, the likeliest class of `predict_proba`.
_OWN_DECISION = (
    Base.SUPPORT_VECTORS,
    Base.THRESHOLDED,
    "DummyClassifier",
    "OneVsRestClassifier",
    "RadiusNeighborsClassifier",
    "SGDClassifier",
)


def is_a(model: Any, *class_names: str) -> bool:
    """`isinstance` by name, for libraries that need not be installed and for private base classes."""
    return any(parent.__name__ in class_names for parent in type(model).__mro__)


def library_of(model: Any) -> str:
    """The top-level package that defines the model's class."""
    return type(model).__module__.partition(".")[0]


def is_foreign(model: Any) -> bool:
    """Whether the class comes from a library whose ways we do not know."""
    return library_of(model) not in _KNOWN_LIBRARIES


def is_pipeline(model: Any) -> bool:
    """Of scikit-learn's kind. A transformers pipeline has the same class name."""
    return is_a(model, "Pipeline") and hasattr(model, "steps")


def is_network(model: Any) -> bool:
    """Whether it is a PyTorch module. A user's is of the user's class, so only its ancestry shows that."""
    return is_a(model, "Module") and hasattr(model, "state_dict")


def parts_of(model: Any) -> list[Any]:
    """The model and every object inside it.

    It reads their fields and calls nothing, since an estimator that another version saved may lack what its
    methods need.
    """
    found: dict[int, Any] = {}
    waiting = deque([model])
    while waiting:
        part = waiting.popleft()
        if isinstance(part, (list, tuple, dict)):
            inside = islice(part.values() if isinstance(part, dict) else part, _MOST_ITEMS)
        elif hasattr(part, "__dict__") and not isinstance(part, (type, ModuleType)):
            inside = islice(vars(part).values(), None)
        else:
            continue
        if id(part) not in found and len(found) < _MOST_PARTS:
            found[id(part)] = part
            waiting += inside
    return [part for part in found.values() if not isinstance(part, (list, tuple, dict))]


def layers(model: Any) -> Iterator[Any]:
    """The model, then each estimator that it hands its predictions to, outermost first."""
    yield model
    if is_pipeline(model):
        yield from layers(model.steps[-1][1])
    elif is_a(model, "FrozenEstimator", "PriorAdjustedClassifier"):
        yield from layers(vars(model)["_base" if "_base" in vars(model) else "estimator"])
    elif is_a(model, Base.THRESHOLDED):
        yield from layers(getattr(model, "estimator_", model.estimator))
    else:
        for attribute in ("best_estimator_", "final_estimator_"):
            if attribute in getattr(model, "__dict__", {}):
                yield from layers(getattr(model, attribute))


def booster_in(estimator: Any) -> Any:
    """The library's own object that holds a fitted booster's trees. None for any other model."""
    if is_a(estimator, "LGBMModel", "XGBModel"):
        if not estimator.__sklearn_is_fitted__():
            return None
        return estimator.booster_ if is_a(estimator, "LGBMModel") else estimator.get_booster()
    return estimator if is_a(estimator, "Booster", "CatBoost") else None


def predicts_likeliest(model: Any) -> bool:
    """Whether `predict` is known to be the argmax of `predict_proba`."""
    for layer in layers(model):
        if is_foreign(layer) or is_a(layer, *_OWN_DECISION):
            return False
        if is_a(layer, "CatBoostClassifier") and len(layer.classes_) == 2:
            return bool(layer.get_probability_threshold() == 0.5)
    return True


def categorical_positions(model: Any) -> list[int]:
    """Which input columns a booster was given as pandas categories, which no signature can record."""
    return sorted({position for reader in first_readers(model) for position in _categories_of(reader)})


def remembers_categories(model: Any) -> bool:
    """Whether a booster anywhere in the model was given categories, and so can tell them by their names."""
    return any(_categories_of(part, lenient=True) for part in parts_of(model))


def known_gaps(model: Any) -> list[Any]:
    """None, NaN or both: the spellings of missing text that the model's encoders have as a category."""
    tables = (vars(part).get("categories_") for part in parts_of(model))
    found = [
        value for table in tables if isinstance(table, list) for each in table for value in list(each[-2:])
    ]
    return [None] * any(value is None for value in found) + [float("nan")] * any(
        value != value for value in found
    )


def known_categories(model: Any, names: list[str]) -> dict[str, list[Any]]:
    """The categories that the model learnt for each of its input columns ``names``, where it records them."""
    if is_pipeline(model) and is_a(model.steps[0][1], "SimpleImputer") and len(model.steps) > 1:
        return known_categories(model[1:], names)  # It only fills gaps.
    found: dict[str, list[Any]] = {}
    for reader in first_readers(model):
        booster, columns, tables = booster_in(reader), names, list[Any]()
        if is_a(reader, "ColumnTransformer", "FeatureUnion", "HistGradientBoostingClassifier"):
            for part in _column_readers(reader):
                found |= known_categories(part, list(getattr(part, "feature_names_in_", ())))
        elif library_of(booster) == "lightgbm":
            columns = [name for at, name in enumerate(names) if at in _categories_of(booster)]
            tables = booster.pandas_categorical or []
        elif library_of(booster) == "xgboost" and _categories_of(booster, lenient=True):
            with suppress(ImportError):  # XGBoost lists them only through pyarrow.
                listed = booster.get_categories(export_to_arrow=True).to_arrow()
                tables = [[] if each is None else each.to_pylist() for _, each in listed]
        elif is_a(reader, "OneHotEncoder", "OrdinalEncoder", "TargetEncoder"):
            tables = [each.tolist() for each in getattr(reader, "categories_", ())]
        found |= dict(zip(columns, tables)) if len(columns) == len(tables) else {}
    return found


def hashed_categories(parts: Iterable[Any]) -> list[str]:
    """The columns that any CatBoost among ``parts`` takes as categories, of which it keeps only hashes."""
    boosters = (part for part in parts if is_a(part, "CatBoost") and part.is_fitted())
    return [each.feature_names_[at] for each in boosters for at in each.get_cat_feature_indices()]


def _column_readers(model: Any) -> list[Any]:
    if is_a(model, "HistGradientBoostingClassifier"):
        return [part for part in parts_of(model) if is_a(part, "OrdinalEncoder")]
    return [each[1] for each in getattr(model, "transformers_", None) or model.transformer_list]


def first_readers(model: Any) -> Iterator[Any]:
    """The fitted estimators that get the model's input as it is."""
    if is_a(model, "StackingClassifier", "VotingClassifier", "OneVsRestClassifier"):
        inner = model.estimators_
    elif is_a(model, "CalibratedClassifierCV"):
        inner = [getattr(fold, "estimator", None) for fold in model.calibrated_classifiers_[:1]]
    elif is_pipeline(model):
        inner = [step for _, step in model.steps if step not in (None, "passthrough")][:1]
    else:
        inner = list(layers(model))[1:2]
    if not inner:
        yield model
    for each in inner:
        yield from first_readers(each)


def _categories_of(part: Any, *, lenient: bool = False) -> list[int]:
    part = booster_in(part) if is_a(part, "LGBMModel", "XGBModel") else part
    if is_a(part, "Booster") and library_of(part) == "lightgbm":
        declared = part.params.get("categorical_column") or part.params.get("categorical_feature")
        return [int(position) for position in declared or []] if part.pandas_categorical else []
    if is_a(part, "Booster") and library_of(part) == "xgboost":
        return [] if lenient and not hasattr(part, "get_categories") else _xgboost_categories(part)
    if is_a(part, "HistGradientBoostingClassifier") and getattr(part, "is_categorical_", None) is not None:
        from_dtype = isinstance(part.categorical_features, str)
        return [position for position, flag in enumerate(part.is_categorical_) if flag and from_dtype]
    return []


def _xgboost_categories(booster: Any) -> list[int]:
    positions = [position for position, kind in enumerate(booster.feature_types or []) if kind == "c"]
    if positions and not hasattr(booster, "get_categories"):
        raise ModelError(
            "Before version 3.1, XGBoost does not remember the categories it was trained on, so it would "
            "misread this data. Upgrade it, or encode the categories in a Pipeline."
        )
    return positions


def non_classifier_kind(model: Any) -> str | None:
    """What the model is, such as "regressor", if it says that it is no classifier."""
    *_, last = layers(model)
    if is_a(last, "CatBoostRegressor", "CatBoostRanker"):
        return "regressor"
    if is_a(last, "Booster"):
        return "regressor" if _objective(last).startswith(_NOT_CLASSIFYING) else None
    kind = None
    if is_a(last, "BaseEstimator"):
        # scikit-learn 1.6 moved the kind into the tags.
        tags_of = getattr(import_module("sklearn.utils"), "get_tags", None)
        kind = tags_of(last).estimator_type if tags_of else getattr(last, "_estimator_type", None)
    return None if kind in (None, "classifier") else str(kind).replace("_", " ")


def _objective(booster: Any) -> str:
    if library_of(booster) == "lightgbm":
        return str(booster.params.get("objective"))
    return str(json.loads(booster.save_config())["learner"]["objective"]["name"])
