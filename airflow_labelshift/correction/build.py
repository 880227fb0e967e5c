"""The record of how a candidate was made."""

from dataclasses import dataclass

from airflow_labelshift.stats.classes import Label


@dataclass(frozen=True, kw_only=True)
class Build:
    """How a candidate was made, and what its user should know.

    One with a ``fault`` must not serve. An adjustment predicts the class in ``cut`` from that score up, or
    without one the likeliest.
    """

    method: str
    form: str | None = None
    source: str | None = None
    weights: tuple[float, ...] | None = None
    training_rows: int | None = None
    effective_sample_size: float | None = None
    warnings: tuple[str, ...] = ()
    fault: str | None = None
    cut: tuple[Label, float] | None = None
