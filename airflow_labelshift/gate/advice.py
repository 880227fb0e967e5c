"""Whether to adopt the gate: settings are chosen on the first half of a history, and judged on the second."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from airflow_labelshift.gate.backtest import Backtest, PeriodResult
from airflow_labelshift.reasons import because

# A correction serves from the next period, so each half needs two to show any effect.
_LEAST_PERIODS = 4
# A smaller saving over the whole history does not repay a model that changes by itself.
_WORTH_ADOPTING = 0.005
# Five times the default, which stops the small corrections that noise and jitter suggest.
_CAUTIOUS_GAIN = 0.05


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The task group's `promote` and `renew`, and the policy's `min_gain`."""

    promote: bool | str
    min_gain: float
    renew: bool = False


@dataclass(frozen=True, kw_only=True)
class Advice:
    """`earlier` and `later` are the changes in loss that the chosen settings make, against never acting."""

    adopt: bool
    settings: Settings
    reason: str
    earlier: float | None = None
    later: float | None = None


def advise(result: Backtest, given: Settings, replay_with: Callable[[Settings], Backtest]) -> Advice:
    """Advise on `result`, which has the `given` settings. If those do harm early on, try cautious ones."""
    judged = [at for at, period in enumerate(result.periods) if period.loss]
    watching = replace(given, promote=False, renew=False)
    if len(judged) < _LEAST_PERIODS:
        reason = because("too_short", periods=len(judged), least=_LEAST_PERIODS)
        return Advice(adopt=False, settings=watching, reason=str(reason))
    split, tried = judged[len(judged) // 2], {given: result}
    if _change(result, result.periods[:split]) > 0:
        cautious = [replace(given, min_gain=max(given.min_gain, _CAUTIOUS_GAIN)), replace(given, renew=False)]
        cautious += [replace(given, promote="confirmed")] if result.labelling else []
        tried |= {each: replay_with(each) for each in cautious if each != given}
    settings, chosen = min(tried.items(), key=lambda pair: _change(pair[1], pair[1].periods[:split]))
    earlier, later = _change(chosen, chosen.periods[:split]), _change(chosen, chosen.periods[split:])
    adopt = later <= 0 and chosen.change() <= -_WORTH_ADOPTING
    reason = because(
        "adopt" if adopt else "monitor_only",
        doubt=None if _is_steady(chosen) else because("unsteady"),
        instead=because("more_cautious") if settings != given else None,
        chosen=because("chosen", period=result.periods[split].name, metric=result.metric, change=earlier),
        judged=because("judged", change=later),
        hint=None if result.labelling else because("try_labels"),
    )
    return Advice(
        adopt=adopt,
        settings=settings if adopt else watching,
        reason=str(reason),
        earlier=earlier,
        later=later,
    )


def _is_steady(result: Backtest) -> bool:
    """Tell whether the mean saving of the periods that a correction served is surely above zero.

    A period counts once, since all its rows share its luck. Adoption does not need this, since one clean
    shift of a month would fail it by the period in which the mix returns.
    """
    saved = np.array(
        [each.rows * (each.loss["never"] - each.loss["gate"]) for each in result.periods if each.loss]
    )
    saved = saved[~np.isclose(saved, 0)]
    count = len(saved)
    return count > 1 and bool(saved.mean() > stdtrit(count - 1, 0.95) * saved.std(ddof=1) / np.sqrt(count))


def _change(result: Backtest, periods: Sequence[PeriodResult]) -> float:
    return replace(result, periods=tuple(periods)).change()
