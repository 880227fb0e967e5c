"""The simulated payments and chargebacks of the DAG `chargebacks`, in PostgreSQL."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sqlalchemy import create_engine, inspect

FEATURES = ["amount", "velocity"]
FIRST_RUN, DAYS_BEFORE, DAYS = date(2026, 1, 1), 10, 7
USUAL_FRAUD, SHIFTED_FRAUD = 0.1, 0.3
PAYMENTS_A_DAY = 3000
BLOCKED_FROM, LET_THROUGH = 0.7, 0.1
# Each day brings half of the chargebacks still to come. A few are of good payments, and are reversed.
REPORTED_DAILY, LONGEST_DELAY, DISPUTED = 0.5, 6, 0.003

SIMULATE_UNTIL = """
CREATE PROCEDURE simulate_until(last_day date) LANGUAGE sql AS $$
    INSERT INTO payments
    SELECT * FROM simulated_payments WHERE day <= last_day EXCEPT SELECT * FROM payments;
    INSERT INTO chargebacks
    SELECT * FROM simulated_chargebacks WHERE reported_at < last_day + 1 EXCEPT SELECT * FROM chargebacks;
$$
"""


def draw(share: float, rows: int, rng: np.random.Generator) -> pd.DataFrame:
    is_fraud = rng.binomial(1, share, rows)
    return pd.DataFrame(
        {"amount": rng.normal(1.2 * is_fraud), "velocity": rng.normal(0.9 * is_fraud), "is_fraud": is_fraud}
    )


def train_model() -> tuple[LogisticRegression, pd.DataFrame]:
    """Return the model, and the features that it was trained on."""
    rows = draw(USUAL_FRAUD, 5000, np.random.default_rng(0))
    return LogisticRegression().fit(rows[FEATURES], rows["is_fraud"]), rows[FEATURES]


def simulate(model: LogisticRegression, rng: np.random.Generator) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return every payment, and every line that will ever be written about one."""
    days = [FIRST_RUN + timedelta(days=offset) for offset in range(-DAYS_BEFORE, DAYS)]
    shares = [USUAL_FRAUD if day < FIRST_RUN else SHIFTED_FRAUD for day in days]
    payments = pd.concat(
        [draw(share, PAYMENTS_A_DAY, rng).assign(day=day) for day, share in zip(days, shares, strict=True)],
        ignore_index=True,
    )
    size = len(payments)
    is_risky = model.predict_proba(payments[FEATURES])[:, 1] >= BLOCKED_FROM
    payments["payment_id"] = [f"pay_{number:06}" for number in range(size)]
    payments["chance"] = np.where(is_risky, LET_THROUGH * (rng.random(size) < LET_THROUGH), 1)

    delays = np.minimum(rng.geometric(REPORTED_DAILY, size), LONGEST_DELAY) - rng.random(size)
    lines = payments.assign(
        reported_at=pd.to_datetime(payments["day"]) + pd.to_timedelta(delays, "D").round("s")
    )
    lines = lines[(lines["chance"] > 0) & ((lines["is_fraud"] == 1) | (rng.random(size) < DISPUTED))]
    won = lines[lines["is_fraud"] == 0]
    lines = pd.concat(
        [lines.assign(is_fraud=1), won.assign(reported_at=won["reported_at"] + timedelta(days=1))]
    )
    return payments.drop(columns="is_fraud"), lines[["payment_id", "reported_at", "is_fraud"]]


def fill_warehouse(url: str, model: LogisticRegression) -> None:
    """Create the tables in the database at this SQLAlchemy `url`, unless they are there."""
    engine, rng = create_engine(url), np.random.default_rng(1)
    with engine.begin() as connection:
        if not inspect(connection).has_table("payments"):
            draw(USUAL_FRAUD, 5000, rng).to_sql("holdout", connection, index=False)
            for name, rows in zip(("payments", "chargebacks"), simulate(model, rng), strict=True):
                rows.to_sql(f"simulated_{name}", connection, index=False)
                connection.exec_driver_sql(f"CREATE TABLE {name} (LIKE simulated_{name})")
            connection.exec_driver_sql(SIMULATE_UNTIL)
    engine.dispose()
