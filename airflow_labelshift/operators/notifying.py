"""Notifiers and asset events: who is told what has become of a gate."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias
from urllib.parse import quote

from airflow_labelshift.compat import Asset, AssetAlias, Context
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.operators.base import MlflowOperator

if TYPE_CHECKING:
    from airflow_labelshift.report.messages import Notice
    from airflow_labelshift.steps.open_run import OpenRun
    from airflow_labelshift.steps.record import StatusAndSnapshot

Notifier: TypeAlias = Callable[[Any], object]
Notifiers: TypeAlias = Mapping[str, Notifier | Sequence[Notifier]]

EVENTS = ("investigate", "challenger", "promoted", "withdrawn", "contradicted")
# What goes into a notifier's field that was left empty. Its own default would speak of the task's state.
_FILLERS = {
    "subject": "subject",
    "title": "subject",
    "html_content": "html",
    "body": "text",
    "message": "text",
}
AssetEvent = Literal["investigate", "promoted", "challenger", "contradicted"]
# The fields of the gate's value that an asset event carries.
_SHARED = (
    "gate_id",
    "batch_id",
    "model_uri",
    "model_version",
    "new_version",
    "run_id",
    "verdict",
    "reason",
    "todo",
)


class NotifyingOperator(MlflowOperator):
    """
    A task that tells what is new of its gate, once in each episode.

    :param notifiers: Airflow notifiers or functions of the context, by event: ``investigate``,
        ``challenger``, ``promoted``, ``withdrawn`` and ``contradicted``. The message is ``labelshift`` there.
    """

    tells: ClassVar[Sequence[str]] = EVENTS
    emits: ClassVar[Sequence[AssetEvent]] = ()

    def __init__(self, *, notifiers: Notifiers | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.notifiers_by_event = _checked(notifiers or {})
        for event in self.emits:
            declare_asset(self, event)

    def tell(
        self, run: OpenRun, status: StatusAndSnapshot, context: Context, gate: Mapping[str, Any]
    ) -> None:
        """Notify and emit what is new. `gate` is the task's result."""
        from airflow_labelshift.steps.snapshot import tell

        def listeners(notice: Notice) -> dict[str, Callable[[], None]]:
            return dict(self._listeners(notice, context, gate))

        tell(run.session, run, status, listeners, with_news="promoted" in self.tells)

    def _listeners(
        self, notice: Notice, context: Context, gate: Mapping[str, Any]
    ) -> Iterator[tuple[str, Callable[[], None]]]:
        from airflow_labelshift.tracking.batch_run import digest

        for event in set(self.emits) & set(notice.events):
            yield "assets", partial(emit_asset, context, event, {**gate, "reason": notice.reason})
        wanted = {
            id(notifier): (notifier, event, position)
            for event in notice.events
            for position, notifier in enumerate(
                self.notifiers_by_event.get(event, ()) if event in self.tells else ()
            )
        }
        for notifier, *place in wanted.values():
            fields = {
                name: getattr(notifier, name, None) for name in getattr(notifier, "template_fields", ())
            }
            settings = json.dumps(fields, default=lambda value: type(value).__name__, skipkeys=True)
            name = getattr(notifier, "__name__", type(notifier).__name__)
            yield f"{name} {digest(*place, settings)[:8]}", partial(_notify, notifier, context, notice)


def _notify(notifier: Notifier, context: Context, notice: Notice) -> None:
    # Calling a notifier renders it in place, and adds its fields to the context.
    notifier, values = copy(notifier), dict[str, Any](labelshift=notice.for_templates())
    for name in _FILLERS.keys() & set(getattr(notifier, "template_fields", ())):
        if getattr(notifier, name) is None:
            setattr(notifier, name, f"{{{{ labelshift.{_FILLERS[name]} }}}}")
    own: Any = copy(context)
    own.update(values)
    notifier(own)


def _checked(notifiers: object) -> dict[str, list[Notifier]]:
    if not isinstance(notifiers, Mapping) or not set(notifiers) <= set(EVENTS):
        found = f"has the events {list(notifiers)}" if isinstance(notifiers, Mapping) else f"is {notifiers!r}"
        raise ConfigurationError(
            f"notifiers {found}, but must map some of {', '.join(EVENTS)} to notifiers, as in "
            "{'investigate': [SmtpNotifier(...)]}."
        )
    listed = {
        event: list(given) if isinstance(given, list | tuple) else [given]
        for event, given in notifiers.items()
    }
    for event, given in listed.items():
        if not all(callable(each) and not isinstance(each, type) for each in given):
            raise ConfigurationError(
                f"notifiers[{event!r}] is {notifiers[event]!r}, but must hold notifiers, such as "
                "SmtpNotifier(...), or functions of the context."
            )
    return listed


def declare_asset(operator: Any, event: AssetEvent) -> None:
    """Add an outlet. It is an alias: a plain one emits on every success, and a name may be a template."""
    operator.outlets = [*operator.outlets, AssetAlias(f"labelshift-{event}")]


def emit_asset(context: Context, event: AssetEvent, gate: Mapping[str, Any]) -> None:
    if gate.get("dry_run"):
        return
    asset = Asset(f"labelshift://{event}/{quote(gate['model_name'], safe='')}")
    extra = {key: gate[key] for key in _SHARED if key in gate}
    context["outlet_events"][AssetAlias(f"labelshift-{event}")].add(asset, extra=extra)
