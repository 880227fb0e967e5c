"""An estimator that a scikit-learn wrapper may clone and fit, while the real fit is ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sklearn.base import BaseEstimator, ClassifierMixin

_ANSWERS = ("predict", "predict_proba", "predict_log_proba", "decision_function")


class StandIn(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Fitted, it answers as the model that ``fit_model(X, y, weights)`` returned; until then, as ``like()``.

    Both are functions, since `clone` passes a function on untouched.
    """

    def __init__(self, like: Callable[[], Any], fit_model: Callable[[Any, Any, Any], Any]) -> None:
        self.like = like
        self.fit_model = fit_model

    def __sklearn_tags__(self) -> Any:
        return self.like().__sklearn_tags__()

    def _more_tags(self) -> dict[str, bool]:
        return {"allow_nan": True}

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> StandIn:
        self.fitted_ = self.fit_model(X, y, sample_weight)
        return self

    def __getattr__(self, name: str) -> Any:
        if "fitted_" in vars(self) and (name in _ANSWERS or (name[-1] == "_" and name[0] != "_")):
            return getattr(self.fitted_, name)
        if name in _ANSWERS:
            return getattr(self.like(), name)
        raise AttributeError(name)

    @staticmethod
    def unwrap(member: Any) -> Any:
        return member.fitted_ if isinstance(member, StandIn) else member
