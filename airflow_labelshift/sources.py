"""Descriptions of where data lives. Building one reads nothing, so they are safe in a DAG file.

Airflow renders the attributes named in ``template_fields`` in place, which is why these classes are
mutable and why their values are checked only when a task opens them. Airflow also stores and shows their
``repr``, so that holds no secret and no memory address.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from datetime import timedelta
from os import PathLike
from pathlib import PosixPath, WindowsPath
from typing import Any, ClassVar, TypeAlias

from airflow_labelshift.errors import ConfigurationError

Location: TypeAlias = str | PathLike[str]


@dataclass(eq=False, repr=False)
class Files:
    """Parquet, CSV or JSON Lines files. A bare path is short for ``Files(path)``.

    :param path: A file, folder or glob, or a list of them; local, a URL such as ``s3://bucket/key``, or
        ``runs:/<run id>/<path>`` in the gate's MLflow.
    :param conn_id: The Airflow connection of the object store.
    :param format: ``"parquet"``, ``"csv"`` or ``"jsonl"``, where the files' names do not tell.
    :param options: Reader options, such as ``{"encoding": "cp1252", "decimal_separator": ","}``.
    """

    template_fields: ClassVar[Sequence[str]] = ("path", "conn_id", "format", "options")

    path: Location | Sequence[Location]
    _: KW_ONLY
    conn_id: str | None = None
    format: str | None = None
    options: Mapping[str, Any] | None = None

    def __repr__(self) -> str:
        paths = self.path if isinstance(self.path, list | tuple) else [self.path]
        return f"Files({', '.join(hide_credentials(str(path)) for path in paths)})"


@dataclass(eq=False, repr=False)
class Sql:
    """The rows of a query, fetched in chunks.

    :param query: One statement that returns rows, with ``:name`` for each parameter; or a ``.sql`` file.
    :param conn_id: An Airflow connection to a database.
    :param parameters: Values that the driver binds. Put templates here, not in the query.
    """

    template_fields: ClassVar[Sequence[str]] = ("query", "conn_id", "parameters")

    query: str
    _: KW_ONLY
    conn_id: str
    parameters: Mapping[str, Any] | Sequence[Any] | None = None

    def __repr__(self) -> str:
        return f"Sql(conn_id={self.conn_id!r})"


@dataclass(eq=False, repr=False)
class DeltaTable:
    """A Delta table, read without Spark.

    :param path: The table's folder: local, or a URL such as ``s3://bucket/key``.
    :param filters: Keeps the rows where each named column equals the value, or is in the list.
    :param where: A further condition in SQL, such as ``"amount > 0"``. Put templates in ``filters``.
    :param version: The version to read. By default the latest when the task starts to read.
    :param conn_id: The Airflow connection of S3.
    :param options: deltalake's storage options.
    """

    template_fields: ClassVar[Sequence[str]] = ("path", "filters", "where", "version", "conn_id", "options")

    path: Location
    _: KW_ONLY
    filters: Mapping[str, Any] | None = None
    where: str | None = None
    version: int | str | None = None
    conn_id: str | None = None
    options: Mapping[str, Any] | None = None

    def __repr__(self) -> str:
        return f"DeltaTable({hide_credentials(str(self.path))!r})"


@dataclass(eq=False, repr=False)
class IcebergTable:
    """An Iceberg table, read without Spark.

    :param table: Its name in the catalog, such as ``"risk.payments"``.
    :param catalog: The catalog's name, under which pyiceberg's own configuration may describe it.
    :param filters: Keeps the rows where each named column equals the value, or is in the list.
    :param where: A further row filter of pyiceberg's, such as ``"amount > 0"``. Put templates in ``filters``.
    :param snapshot_id: The snapshot to read. By default the latest when the task starts to read.
    :param conn_id: An Airflow connection with the catalog's address and credentials.
    :param options: The catalog's properties, as pyiceberg names them.
    """

    template_fields: ClassVar[Sequence[str]] = (
        "table",
        "catalog",
        "filters",
        "where",
        "snapshot_id",
        "conn_id",
        "options",
    )

    table: str
    _: KW_ONLY
    catalog: str = "default"
    filters: Mapping[str, Any] | None = None
    where: str | None = None
    snapshot_id: int | str | None = None
    conn_id: str | None = None
    options: Mapping[str, Any] | None = None

    def __repr__(self) -> str:
        return f"IcebergTable({hide_credentials(str(self.table))!r})"


@dataclass(eq=False, repr=False)
class SparkTable:
    """A Spark table. As a target, it is scored and summarised on the executors.

    :param table: The table's name in the session's catalog.
    :param filters: Keeps the rows where each named column equals the value, or is in the list.
    :param config: Settings of the Spark session, such as ``spark.master``.
    """

    template_fields: ClassVar[Sequence[str]] = ("table", "filters", "config")

    table: str
    _: KW_ONLY
    filters: Mapping[str, Any] | None = None
    config: Mapping[str, Any] | None = None

    def __repr__(self) -> str:
        return f"SparkTable({hide_credentials(str(self.table))!r})"


@dataclass(eq=False, repr=False)
class LoggedPredictions:
    """Predictions that serving has already logged, so that the model need not run again.

    :param source: Where the log lives: any other source.
    :param scores: The probability columns in the order of the classes, or ``{class: column}``, or one
        column that holds the positive class's probability or a list of all of them.
    :param prediction: The column of predicted labels.
    :param model_version: The registry version that made them, or the column that holds each row's. Required
        while a correction serves: an adjusted version's weights are then taken back out of its scores.
    """

    template_fields: ClassVar[Sequence[str]] = ("source", "scores", "prediction", "model_version")

    source: Source
    _: KW_ONLY
    scores: str | Sequence[str] | Mapping[Any, str] | None = None
    prediction: str | None = None
    model_version: str | int | None = None

    def __post_init__(self) -> None:
        if self.scores is None and self.prediction is None:
            raise ConfigurationError(
                "LoggedPredictions names no column. Pass scores= for probabilities, or prediction= for "
                "labels."
            )
        if isinstance(self.source, LoggedPredictions):
            raise ConfigurationError("LoggedPredictions holds another. Pass it the files, query or callable.")
        self.source = for_rendering(self.source)

    def __repr__(self) -> str:
        return (
            f"LoggedPredictions({_shown(self.source)}, scores={self.scores!r}, "
            f"prediction={self.prediction!r}, model_version={self.model_version!r})"
        )


@dataclass(eq=False, repr=False)
class LateLabels:
    """All the labels so far. Each run takes in those that are new or revised.

    :param source: With `id`, the outcomes: an id and a label each. Without it, rows that already have their
        batch, their features or logged scores, and the label. A row without a label is pending.
    :param id: The column that the outcomes and `rows` share.
    :param rows: Every scored row, with its id, its batch, and its features or logged scores.
    :param batch: The column with each row's batch id. Dates and times match as instants.
    :param known_at: The column of `source` with the time at which each label became known.
    :param default_label: The label that a row comes to have if no outcome ever arrives.
    :param settled_after: The age of a batch after which no more labels are expected.
    :param sampling_probability: The column with each row's chance of ever being labelled, if chances differ.
        It is 0 for a row that cannot be.
    """

    template_fields: ClassVar[Sequence[str]] = (
        "source",
        "id",
        "rows",
        "batch",
        "known_at",
        "sampling_probability",
    )

    source: Source
    _: KW_ONLY
    id: str | None = None
    rows: Source | None = None
    batch: str
    known_at: str | None = None
    default_label: str | int | bool | None = None
    settled_after: timedelta | None = None
    sampling_probability: str | None = None

    def __post_init__(self) -> None:
        wait = self.settled_after
        if wait is not None and (not isinstance(wait, timedelta) or wait < timedelta(0)):
            raise ConfigurationError(f"settled_after is {wait!r}, but must be like timedelta(days=30).")
        if (self.id is None) != (self.rows is None):
            raise ConfigurationError(
                "LateLabels needs id= and rows= together: the column to join by, and the scored rows to join "
                "the outcomes to. Leave out both if the source already has the rows with their labels."
            )
        if self.rows is not None and isinstance(self.source, LoggedPredictions):
            raise ConfigurationError(
                "The outcomes of LateLabels are LoggedPredictions. Pass those as rows=, and first the table "
                "of ids and labels."
            )
        self.source, self.rows = for_rendering(self.source), for_rendering(self.rows)

    def __repr__(self) -> str:
        joined = "" if self.rows is None else f", id={self.id!r}, rows={_shown(self.rows)}"
        return f"LateLabels({_shown(self.source)}{joined}, batch={self.batch!r})"


@dataclass(frozen=True, repr=False)
class Deferred:
    """Holds a data callable, which Airflow would call while rendering if it stood in a template field."""

    function: Callable[..., Any]

    def __repr__(self) -> str:
        function = getattr(self.function, "func", self.function)  # a partial's arguments may be secret
        return f"{getattr(function, '__name__', type(function).__name__)}()"


Source: TypeAlias = (
    Location
    | Sequence[Location]
    | Files
    | Sql
    | DeltaTable
    | IcebergTable
    | SparkTable
    | LoggedPredictions
    | Deferred
    | Callable[..., Any]
)


def for_rendering(source: Any) -> Any:
    """Return the source in a form that Airflow can render without changing the original or calling it."""
    if isinstance(source, LoggedPredictions | LateLabels):
        duplicate = copy.copy(source)
        duplicate.source = for_rendering(source.source)
        if isinstance(duplicate, LateLabels):
            duplicate.rows = for_rendering(duplicate.rows)
        return duplicate
    if isinstance(source, Sql) and isinstance(source.query, str) and re.fullmatch(r"\S+\.sql", source.query):
        # As `template_ext` would, without loading every other argument that ends so.
        return replace(source, query=f"{{% include {source.query!r} %}}")
    if isinstance(source, Files | DeltaTable):
        return replace(source, path=_without_paths(source.path))
    if isinstance(source, Sql | IcebergTable | SparkTable):
        return copy.copy(source)
    return Deferred(source) if callable(source) else _without_paths(source)


def _without_paths(value: Any) -> Any:
    """Airflow 3.0 calls `resolve` on whatever has that method, which fails on a `Path` to nothing."""
    if type(value) in (list, tuple):
        return type(value)(map(_without_paths, value))
    return str(value) if type(value) in (PosixPath, WindowsPath) else value


def checked_labels(labels: LateLabels | None, *, renew: bool = False) -> LateLabels | None:
    """An operator's `labels`, ready for rendering."""
    if not isinstance(labels, LateLabels | None):
        raise ConfigurationError(
            f"labels is a {type(labels).__name__}, but must be LateLabels(source, batch=<column>)."
        )
    if renew and labels is None:
        raise ConfigurationError("renew=True needs labelled rows. Pass labels=LateLabels(...).")
    return labels and for_rendering(labels)


def _shown(source: Source) -> str:
    return repr(Files(source) if isinstance(source, str | PathLike | list | tuple) else source)


def hide_credentials(text: str) -> str:
    """Mask the password and the signed query of every URL in the text."""
    text = re.sub(r"(://)[^/\s:@]*:\S*@", r"\1***@", text)
    return re.sub(r"(://[^\s?]*\?)[^\s=/]+=\S*", r"\1***", text)
