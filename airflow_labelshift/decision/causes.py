"""Why the gate acts or does not. A cause is a type with figures, which `wording` puts into words."""

import re
from typing import ClassVar, Literal

from msgspec import Struct

from airflow_labelshift.policy import Verdict
from airflow_labelshift.reasons import Reason
from airflow_labelshift.stats.classes import Label


class Cause(Struct, frozen=True):
    """`verdict` is what it says of the batch, and `calls` how often it calls a person."""

    verdict: ClassVar[Verdict] = Verdict.INCONCLUSIVE
    calls: ClassVar[Literal["never", "once", "once a move", "always"]] = "never"

    @property
    def code(self) -> str:
        """The type's name in snake case. It is stored, so renaming a type takes a migration."""
        return re.sub("(?<=.)(?=[A-Z])", "_", type(self).__name__).lower()


# What a diagnosis finds.


class Stable(Cause, frozen=True):
    verdict = Verdict.STABLE


class OtherShift(Cause, frozen=True):
    verdict, calls = Verdict.OTHER_SHIFT, "always"


class TooFewRows(Cause, frozen=True):
    calls = "always"


class Weakness(Cause, frozen=True):
    """A limit of the model or of the holdout, which is the same on every run."""

    calls = "once"


class NeverPredicted(Weakness, frozen=True):
    unseen: tuple[Label, ...]
    in_batch: tuple[Label, ...]


class NewlyPredicted(NeverPredicted, frozen=True): ...


class Inseparable(Weakness, frozen=True):
    first: Label
    second: Label
    separation: float


class HiddenInPools(Weakness, frozen=True): ...


# Why a candidate is proposed.


class Grounds(Cause, frozen=True):
    verdict = Verdict.LABEL_SHIFT


class MixMoved(Grounds, frozen=True): ...


class MixReturned(Grounds, frozen=True): ...


class Disputed(Grounds, frozen=True): ...


class SourceInDoubt(Grounds, frozen=True): ...


class GivenUp(Grounds, frozen=True):
    verdict = Verdict.OTHER_SHIFT
    batches: int


class Learnt(Grounds, frozen=True):
    batches: int


class Harmful(Grounds, frozen=True):
    batches: int


class Groundless(Grounds, frozen=True): ...


class BorneOut(Grounds, frozen=True):
    name: Reason


class RenewalDue(Cause, frozen=True):
    rows: int


# Why a candidate is not made.


class NotWorthIt(Cause, frozen=True):
    verdict = Verdict.NEGLIGIBLE


class PoorFit(Cause, frozen=True):
    verdict = Verdict.OTHER_SHIFT


class UnseenSource(Cause, frozen=True):
    """The holdout has the share `source` of a class, and the base's probabilities have `calibrated`."""

    calls = "once"
    label: Label
    source: float
    calibrated: float


class ChangedColumn(Cause, frozen=True):
    verdict, calls = Verdict.OTHER_SHIFT, "once a move"
    columns: Reason | None


class ThinClass(Weakness, frozen=True):
    label: Label
    worth: float
    least: int


class MovedInPools(Weakness, frozen=True):
    verdict = Verdict.NEGLIGIBLE
    share: float


class RecentPoorFits(Cause, frozen=True):
    poor: int
    batches: int
    needed: int
    sound: int


class CovariateShift(Cause, frozen=True):
    """Label shift's `lead` over covariate shift is under the `least` needed plus what is still `owed`."""

    lead: float
    least: float
    owed: float


class LabelsCouldTell(CovariateShift, frozen=True):
    """The same, with so much to gain that a person should settle it."""

    calls = "once a move"


class Fleeting(Cause, frozen=True):
    verdict = Verdict.NEGLIGIBLE
    moves: int
    length: int


class LeftToLabels(Cause, frozen=True):
    verdict = Verdict.NEGLIGIBLE


class InDispute(Cause, frozen=True):
    verdict = Verdict.LABEL_SHIFT


class Overruled(Cause, frozen=True):
    verdict = Verdict.LABEL_SHIFT
    regret: float


# What keeps a candidate from being made, whatever its merits.


class Obstacle(Cause, frozen=True):
    """`stops` are the grounds on which it lets no candidate through."""

    stops: ClassVar[tuple[type[Cause], ...]] = (Cause,)


class Owned(Obstacle, frozen=True):
    owner: str


class Old(Obstacle, frozen=True):
    later: str


class Misdated(Obstacle, frozen=True):
    calls = "always"
    later: str
    time: str


class Held(Obstacle, frozen=True):
    name: Reason
    state: str


class Refused(Obstacle, frozen=True):
    """Labels speak for much the same correction as the one that a person refused."""

    calls = "once"
    name: Reason


class NotAnInput(Obstacle, frozen=True):
    stops = (MixMoved,)


class RestFitsPoorly(Obstacle, frozen=True):
    stops = (MixMoved,)


class NoGainOverall(Obstacle, frozen=True): ...


class WouldHarm(Obstacle, frozen=True):
    segment: str
    share: float


# What labels say of a call for a person.


class Decayed(Cause, frozen=True):
    calls = "always"
    loss: float
    expected: float


class Harmless(Cause, frozen=True):
    loss: float
    expected: float


class Standing(Cause, frozen=True):
    loss: float
    expected: float


class LabelsOnly(Cause, frozen=True): ...


class UnrelatedLabels(Cause, frozen=True):
    calls = "always"
    batch_id: str


class LabelsStopped(Cause, frozen=True):
    calls = "always"
    batches: int


# What the segments show.


class NoRest(Stable, frozen=True): ...


class Unexamined(Cause, frozen=True): ...


class UnknownSegments(Cause, frozen=True):
    calls = "once"
    share: float


class UnwatchedSegment(Cause, frozen=True):
    calls = "once"
    segment: str


class SharesMoved(Cause, frozen=True):
    verdict = Verdict.NEGLIGIBLE
    label: Label
    before: float
    now: float


# What the published recipe finds.


class PaperSingular(Cause, frozen=True):
    calls = "always"
    first: Label
    second: Label
    sigma_min: float


class PaperStable(Stable, frozen=True): ...


class PaperShift(Grounds, frozen=True):
    label: Label
    before: float
    now: float
