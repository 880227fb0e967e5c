"""The shapes in which custom pyfunc models answer, each made from the probability of "dog"."""

import numpy as np
import pandas as pd
from scipy.special import expit

CLASSES = ("cat", "dog")


def chance_of_dog(frame):
    """The true probability for balanced rows from `draw`."""
    return expit(1.2 * (frame["a"] + frame["b"]).to_numpy() - 1.44)


def name(p, cut=0.5):
    return np.where(p >= cut, "dog", "cat")


SCORED = {
    "matrix": lambda p: np.c_[1 - p, p].astype("float32"),
    "one score": lambda p: p,
    "one column": lambda p: p[:, None],
    "list": lambda p: p.tolist(),
    "series": lambda p: pd.Series(p, name="risk"),
    "columns named by class": lambda p: pd.DataFrame({"dog": p, "cat": 1 - p}),
    "columns with a prefix": lambda p: pd.DataFrame(
        {"id": range(len(p)), "proba_dog": p, "proba_cat": 1 - p}
    ),
    "the first class's score": lambda p: pd.DataFrame({"p_cat": 1 - p}),
    "label and score": lambda p: pd.DataFrame({"prediction": name(p, 0.8), "score": p, "limit": 0.8}),
    "label and vector": lambda p: pd.DataFrame({"label": name(p), "probabilities": np.c_[1 - p, p].tolist()}),
    "dict of arrays": lambda p: {"label": name(p), "probabilities": np.c_[1 - p, p]},
    "records": lambda p: pd.DataFrame({"label": name(p), "probability": p}).to_dict("records"),
    "label and its own confidence": lambda p: pd.DataFrame({"label": name(p), "score": np.maximum(p, 1 - p)}),
    "column of dicts": lambda p: pd.DataFrame(
        {"output_label": name(p), "output_probability": [{"dog": each, "cat": 1 - each} for each in p]}
    ),
}
LABEL_ONLY = {
    "array": name,
    "list": lambda p: name(p).tolist(),
    "frame": lambda p: pd.DataFrame({"animal": name(p)}),
}
