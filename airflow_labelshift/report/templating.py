"""The templates of the pages. Everything that is put into one is escaped."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from airflow_labelshift.reasons import METRIC_NAMES
from airflow_labelshift.report import formats


@dataclass(frozen=True)
class Banner:
    """The top of a page. `tone` is the verdict whose colours it has."""

    sign: str
    title: str
    tone: str


def render(template: str, **values: object) -> str:
    """Fill a template. A page also takes `links` and `about`: addresses, and its model and data, by name."""
    return _environment().get_template(template).render(values, now=datetime.now(UTC))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=formats.percent,
        whole_percents=formats.whole_percents,
        number=formats.number,
        counted=formats.counted,
        p_equals=lambda value: formats.p_equals(value).replace(" ", "\N{NO-BREAK SPACE}"),
        plain=formats.plain,
        in_words=formats.in_words,
        batch_name=formats.batch_name,
        source_name=formats.source_name,
        tested=formats.tested,
        moment=formats.moment,
        tick=lambda share: f"{100 * share:g}%",
    )
    environment.globals.update(span=formats.span, metric_names=METRIC_NAMES)
    return environment
