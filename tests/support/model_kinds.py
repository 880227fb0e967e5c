"""The kinds of model that people register. docs/models.md shows this table, and a test keeps it true."""

from collections.abc import Callable
from dataclasses import dataclass

import lightgbm
import mlflow.catboost
import mlflow.lightgbm
import mlflow.sklearn
import mlflow.xgboost
import skops.io
import xgboost
from catboost import CatBoostClassifier
from mlflow.models import infer_signature
from sklearn import config_context
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import (
    BaggingClassifier,
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import ComplementNB, GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from tests.support.classifiers import REQUIREMENTS, python_model


@dataclass(frozen=True)
class Kind:
    """``retrain`` and ``adjust`` are the method and form expected, or "refused: <words of the message>"."""

    name: str
    fit: Callable
    retrain: str = "sample_weight"
    adjust: str = "estimator"
    format: str = "cloudpickle"
    calibrated: bool = True
    text: bool = False
    n_classes: int = 2
    is_slow: bool = False

    def save(self, model, path, X):
        options = {"path": str(path), "pip_requirements": REQUIREMENTS, "signature": infer_signature(X)}
        if self.format == "pyfunc":
            mlflow.pyfunc.save_model(python_model=model, **options)
        elif self.format == "code":
            script = path.with_name("model_code.py")
            script.write_text(model)
            mlflow.pyfunc.save_model(python_model=str(script), **options)
        elif self.format in ("onnx", "pytorch"):
            options |= {"serialization_format": "pickle"} if self.format == "pytorch" else {"signature": None}
            getattr(mlflow, self.format).save_model(model, **options)
        elif self.format in ("lightgbm", "xgboost", "catboost"):
            getattr(mlflow, self.format).save_model(model, **options)
        else:
            if self.format == "skops":
                options["skops_trusted_types"] = skops.io.get_untrusted_types(data=skops.io.dumps(model))
            mlflow.sklearn.save_model(model, serialization_format=self.format, **options)


def scaled(estimator=None):
    return make_pipeline(StandardScaler(), LogisticRegression() if estimator is None else estimator)


def forest(**options):
    return RandomForestClassifier(**{"n_estimators": 12, "min_samples_leaf": 15, "random_state": 0} | options)


def nested_pipeline(X, y):
    columns = ColumnTransformer(
        [
            ("numbers", make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector("^[ab]$")),
            ("text", OneHotEncoder(handle_unknown="ignore"), ["shop"]),
        ]
    )
    return make_pipeline(columns, scaled()).fit(X, y)


def routed(X, y):
    with config_context(enable_metadata_routing=True):
        steps = (
            StandardScaler().set_fit_request(sample_weight=False),
            LogisticRegression().set_fit_request(sample_weight=True),
        )
        return make_pipeline(*steps).fit(X, y)


def calibrated_afterwards(X, y):
    frozen = FrozenEstimator(GaussianNB().fit(X[:1000], y[:1000]))
    return CalibratedClassifierCV(frozen).fit(X[1000:], y[1000:])


def lightgbm_classifier(**options):
    return lightgbm.LGBMClassifier(
        **{"n_estimators": 40, "num_leaves": 4, "verbose": -1, "n_jobs": 1} | options
    )


def lightgbm_stopped(X, y):
    model = lightgbm_classifier(n_estimators=500, learning_rate=0.2)
    stop = lightgbm.early_stopping(3, verbose=False)
    return model.fit(X[500:], y[500:], eval_set=[(X[:500], y[:500])], callbacks=[stop])


def lightgbm_booster(X, y):
    settings = {"objective": "binary", "num_leaves": 4, "verbose": -1, "num_threads": 1}
    return lightgbm.train(settings, lightgbm.Dataset(X, y), 40)


def xgboost_classifier(**options):
    return xgboost.XGBClassifier(
        **{"n_estimators": 30, "max_depth": 2, "learning_rate": 0.2, "n_jobs": 1} | options
    )


def xgboost_stopped(X, y):
    model = xgboost_classifier(n_estimators=500, early_stopping_rounds=3)
    return model.fit(X[500:], y[500:], eval_set=[(X[:500], y[:500])], verbose=False)


def catboost_classifier(**options):
    settings = {"iterations": 30, "depth": 2, "learning_rate": 0.3, "verbose": False, "thread_count": 1}
    return CatBoostClassifier(**settings | options, allow_writing_files=False)


def catboost_stopped(X, y):
    model = catboost_classifier(iterations=300, early_stopping_rounds=3)
    return model.fit(X[500:], y[500:], cat_features=["shop"], eval_set=(X[:500], y[:500]))


def custom_pyfunc(X, y):
    return python_model(LogisticRegression().fit(X, y).predict_proba)


def from_code(X, y):
    fitted = LogisticRegression().fit(X, y)
    return f"""
import mlflow.pyfunc
from scipy.special import expit

class Linear(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return expit(model_input.to_numpy() @ {fitted.coef_[0].tolist()} + {fitted.intercept_[0]})

mlflow.models.set_model(Linear())
"""


def onnx_graph(**options):
    def convert(X, y):
        from skl2onnx import to_onnx

        return to_onnx(LogisticRegression().fit(X.to_numpy(), y), X.to_numpy("float32")[:1], **options)

    return convert


def network(X, y):
    import torch

    fitted, layer = LogisticRegression().fit(X, y), torch.nn.Linear(2, 3)
    layer.load_state_dict({"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)})
    return torch.nn.Sequential(layer, torch.nn.Softmax(dim=1))


def oversampled(X, y):
    from imblearn.over_sampling import SMOTE
    from imblearn.pipeline import make_pipeline

    return make_pipeline(StandardScaler(), SMOTE(random_state=0), LogisticRegression()).fit(X, y)


OWN_TRAINING = {"retrain": "refused: Pass train_fn", "adjust": "pyfunc"}
NETWORK = OWN_TRAINING | {"adjust": "intercepts"}
MEMBERS = [("linear", scaled()), ("bayes", GaussianNB())]
KINDS = [
    Kind("LogisticRegression", LogisticRegression().fit, format="skops", adjust="intercepts"),
    Kind(
        "Nested Pipeline with ColumnTransformer",
        nested_pipeline,
        format="skops",
        text=True,
        n_classes=3,
        adjust="intercepts",
    ),
    Kind("Pipeline with a lambda", make_pipeline(FunctionTransformer(lambda X: X * 2), GaussianNB()).fit),
    Kind("Pipeline with metadata routing", routed, adjust="intercepts"),
    Kind(
        "GridSearchCV over a Pipeline",
        GridSearchCV(scaled(), {"logisticregression__C": [0.1, 1]}, cv=2).fit,
        adjust="intercepts",
    ),
    Kind("CalibratedClassifierCV over a Pipeline", CalibratedClassifierCV(scaled(LinearSVC()), cv=3).fit),
    Kind("CalibratedClassifierCV over a FrozenEstimator", calibrated_afterwards),
    Kind("VotingClassifier with a Pipeline", VotingClassifier(MEMBERS, voting="soft").fit, n_classes=3),
    Kind("StackingClassifier with a Pipeline", StackingClassifier(MEMBERS, cv=2).fit, adjust="intercepts"),
    Kind("OneVsRestClassifier", OneVsRestClassifier(scaled()).fit, n_classes=3),
    Kind("BaggingClassifier", BaggingClassifier(GaussianNB(), n_estimators=4, random_state=0).fit),
    Kind(
        "TunedThresholdClassifierCV",
        TunedThresholdClassifierCV(scaled(), cv=2, thresholds=20).fit,
        adjust="intercepts",
    ),
    Kind(
        "FixedThresholdClassifier", FixedThresholdClassifier(scaled(), threshold=0.3).fit, adjust="intercepts"
    ),
    Kind(
        'class_weight="balanced"',
        scaled(LogisticRegression(class_weight="balanced")).fit,
        calibrated=False,
        adjust="intercepts",
    ),
    Kind(
        'class_weight="balanced_subsample"', forest(class_weight="balanced_subsample").fit, calibrated=False
    ),
    Kind(
        "class_weight as a dict",
        LogisticRegression(class_weight={0: 1, 1: 2}).fit,
        calibrated=False,
        adjust="intercepts",
    ),
    Kind("RandomForestClassifier", forest().fit, format="skops"),
    Kind(
        "ExtraTreesClassifier", ExtraTreesClassifier(12, random_state=0).fit, "resampling", calibrated=False
    ),
    Kind(
        "DecisionTreeClassifier",
        DecisionTreeClassifier(max_depth=3, min_samples_leaf=100).fit,
        format="pickle",
    ),
    Kind("GradientBoostingClassifier", GradientBoostingClassifier(n_estimators=25, max_depth=2).fit),
    Kind(
        "HistGradientBoostingClassifier",
        HistGradientBoostingClassifier(max_iter=30, max_depth=2, early_stopping=True, random_state=0).fit,
    ),
    Kind("MLPClassifier", MLPClassifier((4,), solver="lbfgs", tol=1e-2, random_state=0).fit),
    Kind("KNeighborsClassifier", KNeighborsClassifier(40).fit, "resampling", calibrated=False),
    Kind("SVC(probability=True)", SVC(kernel="linear", probability=True, random_state=0).fit, "resampling"),
    Kind(
        "LinearDiscriminantAnalysis",
        LinearDiscriminantAnalysis().fit,
        "priors",
        n_classes=3,
        adjust="intercepts",
    ),
    Kind("GaussianNB with fixed priors", GaussianNB(priors=[0.8, 0.2]).fit, "priors"),
    Kind(
        "ComplementNB",
        make_pipeline(MinMaxScaler(clip=True), ComplementNB()).fit,
        "refused: weights cannot move its odds",
        calibrated=False,
    ),
    Kind("LinearSVC (labels only)", LinearSVC().fit, adjust="refused: only labels", calibrated=False),
    Kind("LGBMClassifier, stopped early", lightgbm_stopped, adjust="intercepts", format="lightgbm"),
    Kind("LGBMClassifier in a Pipeline", scaled(lightgbm_classifier()).fit, n_classes=3, adjust="intercepts"),
    Kind("LightGBM Booster", lightgbm_booster, adjust="intercepts", format="lightgbm"),
    Kind("XGBClassifier, stopped early", xgboost_stopped, adjust="intercepts"),
    Kind("XGBClassifier", xgboost_classifier().fit, adjust="intercepts", format="xgboost", n_classes=3),
    Kind(
        "XGBoost Booster",
        lambda X, y: xgboost_classifier().fit(X, y).get_booster(),
        adjust="intercepts",
        format="xgboost",
    ),
    Kind(
        "XGBClassifier, linear",
        xgboost.XGBClassifier(booster="gblinear", n_jobs=1).fit,
        "refused: does not store the training settings",
        "intercepts",
        format="xgboost",
    ),
    Kind(
        "CatBoostClassifier, stopped early",
        catboost_stopped,
        adjust="intercepts",
        format="catboost",
        text=True,
    ),
    Kind(
        "CatBoostClassifier, auto_class_weights",
        catboost_classifier(auto_class_weights="Balanced").fit,
        adjust="intercepts",
        format="catboost",
        calibrated=False,
        n_classes=3,
    ),
    Kind(
        "imbalanced-learn Pipeline with SMOTE",
        oversampled,
        calibrated=False,
        is_slow=True,
        adjust="intercepts",
    ),
    Kind("Custom PythonModel", custom_pyfunc, **OWN_TRAINING, format="pyfunc"),
    Kind("Model from code", from_code, **OWN_TRAINING, format="code"),
    Kind("ONNX, with a map of probabilities", onnx_graph(), **NETWORK, format="onnx", is_slow=True),
    Kind(
        "ONNX, with a matrix of them",
        onnx_graph(options={"zipmap": False}),
        **NETWORK,
        format="onnx",
        n_classes=3,
        is_slow=True,
    ),
    Kind("PyTorch network", network, **NETWORK, format="pytorch", n_classes=3, is_slow=True),
]
