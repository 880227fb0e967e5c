"""A `Scorer` whose model runs in this process."""

from airflow_labelshift.models.correcting import CorrectableModel
from airflow_labelshift.models.scorer import Scorer


class LocalScorer(CorrectableModel, Scorer):
    pass
