"""Any MLflow classifier, loaded in this process and asked for labels and probabilities in one way."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
import pandas as pd

from airflow_labelshift.correction import structure
from airflow_labelshift.correction.structure import is_a, library_of
from airflow_labelshift.errors import DataError, LabelShiftError, ModelError
from airflow_labelshift.models import inputs
from airflow_labelshift.models.outputs import Answer, are_many, differences, read_output
from airflow_labelshift.models.versions import version_advice
from airflow_labelshift.models.wrapper import choose, default_params

log = logging.getLogger(__name__)
_CHECKED_ROWS, _FEWEST_ROWS = 500, 20
_TEXT_ADVICE = (
    ". If that column holds yes and no, declare it as boolean in the model's signature or, for files, in the "
    "reader option types."
)


class LoadedModel:
    """A classifier loaded from a local MLflow model folder.

    ``inner`` is the object that the flavour loaded, if it exposes one. ``raw`` is that object if it is an
    estimator or a booster, and ``text_classifier`` if it is a transformers pipeline.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = Path(directory)
        try:
            self._open()
        except LabelShiftError:
            raise
        except Exception as error:
            raise ModelError(
                f"The model cannot be loaded as an MLflow pyfunc model: {type(error).__name__}: {error}."
                f"{version_advice(self.directory, is_missing=isinstance(error, ImportError))}"
            ) from error
        self._is_checked = False

    def _open(self) -> None:
        self.pyfunc = pyfunc = mlflow.pyfunc.load_model(str(self.directory), suppress_warnings=True)
        self.inner = inner = _model_in(pyfunc)
        self.raw = _estimator_in(inner)
        self.text_classifier = (
            inner if is_a(inner, "TextClassificationPipeline", "_AdjustedTextClassifier") else None
        )
        self.classes = _classes_of(self.raw)
        self._schema = schema = pyfunc.metadata.get_input_schema()
        self._names = inputs.input_columns(schema, self._estimator)
        self.input_names = self._names or []
        # LightGBM records "unit price" as "unit_price", so its names cannot say which columns to read.
        respelled = schema is None and inputs.respells_names(self._estimator)
        self.columns = None if respelled and any("_" in name for name in self._names or ()) else self._names
        self.default_params = default_params(pyfunc)
        self._gaps = structure.known_gaps(self.raw)
        declared, known = inputs.input_types(schema), structure.known_categories(self.raw, self.input_names)
        self._categories = {name: each for name, each in known.items() if name not in declared}
        # Read as text, "007" keeps its zeros.
        texts = [name for name, each in self._categories.items() if any(isinstance(one, str) for one in each)]
        hashed = structure.hashed_categories(structure.first_readers(self.raw)) if self.columns else ()
        self.types = dict.fromkeys(hashed, "category") | declared
        self.types |= dict.fromkeys(texts if self.columns else (), "text")
        self._has_hashes = schema is None and bool(structure.hashed_categories(structure.parts_of(self.raw)))
        specs = schema.inputs if schema is not None and schema.has_input_names() else ()
        self.optional_columns = [str(spec.name) for spec in specs if inputs.is_optional(spec)]

    @property
    def _estimator(self) -> Any:
        """The raw model without any prior adjustments around it."""
        return next(
            layer for layer in structure.layers(self.raw) if not is_a(layer, "PriorAdjustedClassifier")
        )

    def request(self, frame: pd.DataFrame) -> Any:
        """``frame`` as a model server would pass it to MLflow."""
        if self._schema is not None:
            return inputs.cast(self._stored(frame), self._schema)
        if self.raw is not None:
            return self.features(frame)
        graph = getattr(self.inner, "unadjusted", self.inner)  # Earlier releases wrapped ONNX graphs.
        return inputs.as_graph_input(frame, graph) if is_a(graph, "InferenceSession") else frame

    def features(self, frame: pd.DataFrame) -> Any:
        """``frame`` as the estimator inside takes it."""
        forms = list(self._forms(frame))
        if len(forms) == 1:
            return forms[0]
        return self._first_accepted(iter(forms), lambda data: ask_estimator(self.raw, data), len(frame))[0]

    def answer(self, frame: pd.DataFrame, scored: bool | None = None, check: bool = True) -> Answer:
        """Score the rows. ``scored`` says whether the model is already known to give probabilities.

        With ``check``, the first rows that it ever gets also show whether it is fed rightly.
        """
        if check and not self._is_checked and len(frame) >= _FEWEST_ROWS:
            self._check(frame.head(_CHECKED_ROWS))
        if self.raw is not None:
            forms, ask = self._forms(frame), lambda data: ask_estimator(self.raw, data, scored)
        else:
            forms, ask = self._requests(frame), lambda data: self._ask_pyfunc(data, scored)
        return self._first_accepted(forms, ask, len(frame))[1]

    def _first_accepted(
        self, forms: Iterator[Any], ask: Callable[[Any], Answer], rows: int
    ) -> tuple[Any, Answer]:
        """The first form of the input for which the model has an answer, and that answer."""
        failure: Exception | None = None
        for data in forms:
            try:
                return data, _one_for_each(ask(data), rows)
            except (MemoryError, ConnectionError, TimeoutError):
                raise
            except Exception as error:
                failure, columns = error, list(self._names or getattr(data, "columns", []))
        assert failure is not None
        if isinstance(failure, LabelShiftError):
            raise failure
        cause = inputs.cause_of(failure)
        raise ModelError(
            f"The model failed on data with the columns {columns[:20]}: {type(failure).__name__}: {cause}"
            f"{_TEXT_ADVICE if 'could not convert string' in cause else ''}{version_advice(self.directory)}"
        ) from (failure if cause == str(failure) else None)

    def _stored(self, frame: pd.DataFrame) -> pd.DataFrame:
        frame = inputs.select(frame, self._names, self.optional_columns)
        return self.respelled(inputs.as_known_categories(frame, self._categories))

    def respelled(self, frame: pd.DataFrame) -> pd.DataFrame:
        """``frame`` with its flags and codes as a CatBoost in the model learnt them."""

        def ask(rows: pd.DataFrame) -> Any:
            rows = inputs.as_known_categories(inputs.select(rows, self._names, []), self._categories)
            return ask_estimator(self.raw, self._as_in_training(rows), True).scores

        for name in frame.columns if self._has_hashes else ():
            if name not in self._categories:
                frame = inputs.in_known_spelling(frame, name, ask)
        return frame

    def _forms(self, frame: pd.DataFrame) -> Iterator[Any]:
        """What the estimator may have been trained on, the likeliest first.

        A signature has no words for zones, categories or a bare column of documents. So the rows go as they
        are stored, and only if the estimator fails on those, as a server would cast them.
        """
        if self._schema is not None and inputs.already_fits(frame, self._schema):
            yield self._as_in_training(frame)  # MLflow's checks would cost as much as a linear model.
            return
        data = stored = self._stored(frame)
        if self._schema is not None:
            data = inputs.enforce(inputs.cast(stored, self._schema), self.pyfunc.metadata)
        if not isinstance(data, pd.DataFrame):
            yield data
            return
        if inputs.may_be_documents(data, self._estimator):
            yield data.iloc[:, 0]
        zoned, categories = inputs.lossy_columns(stored) if self._schema is not None else ([], [])
        for kept in _distinct(zoned + categories, zoned, categories, []):
            yield self._as_in_training(inputs.with_stored(data, stored, kept))
        texts = [name for name, dtype in data.dtypes.items() if dtype.kind == "O"]
        if texts and structure.remembers_categories(self._estimator):
            yield inputs.with_stored(data, stored, zoned).astype(dict.fromkeys(texts, "category"))

    def _requests(self, frame: pd.DataFrame) -> Iterator[Any]:
        """The same for a model's own code, which was written for a server's text, and not for categories."""
        data = self.request(frame)
        if self._schema is None or not isinstance(data, pd.DataFrame):
            yield data
            return
        zoned, categories = inputs.lossy_columns(stored := self._stored(frame))
        for kept in _distinct(zoned, [], zoned + categories):
            yield (
                inputs.with_stored(inputs.enforce(data, self.pyfunc.metadata), stored, kept) if kept else data
            )

    def _as_in_training(self, data: pd.DataFrame) -> Any:
        positions = structure.categorical_positions(self._estimator)
        names = [data.columns[position] for position in positions if position < data.shape[1]]
        data = data.astype(dict.fromkeys(names, "category")) if names else data
        return inputs.as_fitted(inputs.with_known_gaps(data, self._gaps), self._estimator)

    def _ask_pyfunc(self, data: Any, scored: bool | None) -> Answer:
        if self.text_classifier is not None:
            return self._ask_text_classifier(data, scored)
        signature = self.pyfunc.metadata.signature
        if self._schema is None or not isinstance(data, pd.DataFrame) or not any(inputs.lossy_columns(data)):
            return read_output(self.pyfunc.predict(data), scored=scored)
        signature.inputs = None  # They have been applied, and would refuse the columns that were put back.
        try:
            return read_output(self.pyfunc.predict(data), scored=scored)
        finally:
            signature.inputs = self._schema

    def _ask_text_classifier(self, data: Any, scored: bool | None) -> Answer:
        inner: Any = self.text_classifier
        is_adjusted = is_a(inner, "_AdjustedTextClassifier")  # As earlier releases saved it.
        pipeline = inner.pipeline if is_adjusted else inner
        # MLflow asks only for the likeliest class.
        config = {**(self.pyfunc.model_config or {}), **self.default_params, "top_k": None}
        if is_adjusted:
            ranked = inner.predict(data, config).to_numpy()
        elif isinstance(data, pd.DataFrame) and data.shape[1] > 1:
            ranked = pipeline(data.to_dict("records"), **config)
        else:
            ranked = pipeline(np.asarray(data, dtype=object).ravel().tolist(), **config)
        classes = tuple(name for _, name in sorted(pipeline.model.config.id2label.items()))
        found = [{each["label"]: each["score"] for each in row} for row in ranked]
        scores = np.array([[row[name] for name in classes] for row in found])
        if len(classes) == 1:
            return Answer(None, scores[:, 0])
        return Answer(np.array(classes)[scores.argmax(axis=1)], None if scored is False else scores, classes)

    def _check(self, frame: pd.DataFrame) -> None:
        """Compare our way of feeding the estimator with MLflow's, or else with no cast at all."""
        stored = inputs.with_known_gaps(self._stored(frame), self._gaps)

        def as_served() -> Answer:
            return read_output(self.pyfunc.predict(stored.copy()), scored=None)

        def as_stored() -> Answer:
            fed = self.request(frame) if self._schema is not None else stored
            # Text that became numbers, or the reverse, is what the signature is for.
            if [dtype.kind for dtype in fed.dtypes] != [dtype.kind for dtype in stored.dtypes]:
                raise TypeError
            return ask_estimator(self.raw, inputs.as_fitted(stored.copy(), self._estimator))

        def ours() -> Answer:
            return self.answer(frame.copy(), check=False)

        # Given a table, a vectoriser reads the names of its columns, so MLflow's answer is no reference.
        if self.raw is not None and not inputs.may_be_documents(stored, self._estimator):
            _check_agreement(ours, [as_served, as_stored])
        if self.raw is not None and structure.remembers_categories(self._estimator):
            self._check_codes(stored, ours)
        if zoned := inputs.lossy_columns(stored)[0] if self._schema is not None else []:
            in_utc = stored.assign(**{name: stored[name].dt.tz_convert("UTC") for name in zoned})
            if _differ(ours, lambda: self.answer(in_utc, check=False)):
                log.warning(
                    "The model's answers depend on the zone of %s, which it is given as in the holdout. "
                    "If it was trained on UTC, store the holdout's times in UTC.",
                    zoned,
                )
        self._is_checked = True

    def _check_codes(self, stored: pd.DataFrame, ours: Callable[[], Answer]) -> None:
        """Refuse text that we would have to make categories of, if the order that we gave them matters."""
        backwards = {
            str(name): pd.Categorical(column, sorted(column.dropna().unique(), reverse=True))
            for name, column in stored.items()
            if pd.api.types.infer_dtype(column) == "string" and self.types.get(str(name)) != "clock"
        }
        if backwards and _differ(ours, lambda: self.answer(stored.assign(**backwards), check=False)):
            raise DataError(
                f"The model's answers depend on the order of the categories in some of {list(backwards)}, "
                "which are plain text here and have none. Store them in Parquet, as categories with the list "
                "that they had in training."
            )


def ask_estimator(model: Any, data: Any, scored: bool | None = None) -> Answer:
    """The answer of an estimator or booster, for data in the form that it was trained on."""
    if is_a(model, "Booster"):
        answer = read_output(_ask_booster(model, data), scored=scored)
        if answer.scores is None or answer.scores.ndim == 2:
            return answer
        # A booster's one score is that of the label 1, whichever class the user calls positive.
        return replace(answer, scores=np.column_stack([1 - answer.scores, answer.scores]))
    known = np.asarray(model.classes_)
    classes = tuple(known.tolist())
    if not hasattr(model, "predict_proba"):
        return Answer(np.asarray(model.predict(data)).ravel(), None, classes)
    if np.shape(data)[:1] == (0,):
        return Answer(known[:0], np.empty((0, len(known))), classes)
    scores = np.asarray(model.predict_proba(data), dtype=np.float64)
    if is_a(model, "PriorAdjustedClassifier"):
        labels = known[choose(scores, model.cut)]
    elif structure.predicts_likeliest(model):
        # A caller that expects scores finds the likeliest itself, at a third of the cost of matching labels.
        labels = None if scored else known[scores.argmax(axis=1)]
    else:
        labels = np.asarray(model.predict(data)).ravel()
    return Answer(labels, scores, classes)


def _one_for_each(answer: Answer, rows: int) -> Answer:
    for values in (answer.labels, answer.scores):
        if values is not None and len(values) != rows:
            raise ModelError(
                f"The model returned {len(values)} predictions for {rows} rows. "
                "It must return one for each row, in order."
            )
    return answer


def _distinct(*choices: list[Any]) -> list[list[Any]]:
    return [list(choice) for choice in dict.fromkeys(map(tuple, choices))]


def _model_in(pyfunc: Any) -> Any:
    """The estimator, booster or pipeline inside a loaded model, or None."""
    if hasattr(pyfunc, "get_raw_model"):
        try:
            return pyfunc.get_raw_model()
        except NotImplementedError:
            return None
    # MLflow's releases from before that method can no longer change their private names.
    inner = pyfunc._model_impl
    if hasattr(inner, "get_raw_model"):
        return inner.get_raw_model()
    names = ("sklearn_model", "lgb_model", "xgb_model", "cb_model", "pipeline")
    return next((vars(inner)[name] for name in names if name in getattr(inner, "__dict__", {})), inner)


def _estimator_in(inner: Any) -> Any:
    if kind := structure.non_classifier_kind(inner):
        raise ModelError(f"The model is a {kind} ({type(inner).__name__}). Label shift needs a classifier.")
    is_booster = is_a(inner, "Booster") and library_of(inner) in ("lightgbm", "xgboost")
    return inner if is_booster or getattr(inner, "classes_", None) is not None else None


def _classes_of(raw: Any) -> tuple[Any, ...] | None:
    if getattr(raw, "classes_", None) is None:
        return None
    *_, last = structure.layers(raw)
    is_multilabel = getattr(last, "multilabel_", False) or (
        getattr(last, "out_activation_", None) == "logistic" and last.n_outputs_ > 1
    )
    if is_multilabel or any(np.ndim(label) for label in raw.classes_):
        raise ModelError(
            f"The model ({type(last).__name__}) is multi-label: it predicts several targets for each row. "
            "Label shift needs one label per row; register one model for each target."
        )
    return tuple(np.asarray(raw.classes_).tolist())


def _ask_booster(booster: Any, data: Any) -> Any:
    if library_of(booster) == "lightgbm":
        return booster.predict(data)
    import xgboost

    return booster.predict(xgboost.DMatrix(data, enable_categorical=True))


def _check_agreement(ours: Callable[[], Answer], references: Iterable[Callable[[], Answer]]) -> None:
    """Refuse unless our answer is that of the first reference which has one."""
    found = ours()
    for reference in references:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                differs = differences(found, reference())
        except Exception:
            continue
        if differs is None:
            continue
        # A model that answers at random agrees with nothing, not even with itself.
        if are_many(differs) and not np.any(differences(found, ours())):
            raise ModelError(
                f"As the gate would feed it, the model predicts otherwise for {differs.sum()} of "
                f"{len(differs)} rows than it does when given those rows directly, so any measurement would "
                "mislead. Check that its signature has the types that it was trained on and no params that "
                "change its output."
            )
        return


def _differ(first: Callable[[], Answer], second: Callable[[], Answer]) -> bool:
    """Whether two answers differ in any row. False if either fails."""
    try:
        return bool(np.any(differences(first(), second())))
    except ModelError:
        return False
