"""Verifies a bundle and renders its page, in the same pass over the same bytes."""

import shlex

import jinja2
from markupsafe import Markup

from miraged import __version__
from miraged.errors import MiragedError
from miraged.evidence import clock, describe, verdict
from miraged.evidence.verify import Bundle
from miraged.report import controls, plot, policies, summary
from miraged.text import printable

MAX_POLICY_LINES = 2000


def _as_text(value: object) -> object:
    """Escaping stops markup; this stops invisible characters, such as those that reverse text."""
    return value if isinstance(value, Markup) else printable(str(value))


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("miraged.report"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        counted=describe.counted,
        describe=describe.describe,
        destination=summary.destination,
        duration=verdict.duration,
        lines=policies.lines,
        number="{:,}".format,
        sentence=lambda text: text[:1].upper() + text[1:].removesuffix(".") + ".",
        shell=shlex.join,
        shown=clock.shown,
        size=describe.size,
        subject=describe.subject,
    )
    return environment.get_template("report.html")


def render(bundle: Bundle) -> str | None:
    """None for a tampered bundle, of which nothing can be shown. See `bundle.result`."""
    seen = summary.Summary(lambda: bundle.policy)
    for batch in bundle.batches():
        for record in batch:
            seen.add(record)
    if (result := bundle.result).tampered:
        return None
    if result.kind != "run" or not (start := result.runs[0].start):
        raise MiragedError("a report needs the bundle of one run, in a format that it can read")
    try:
        return _template().render(
            result=result,
            run=result.runs[0],
            start=start,
            seen=seen,
            controls=controls.controls(seen, result, start),
            plot=plot,
            frameworks=controls.FRAMEWORKS,
            first_policy=bundle.policy,
            max_policy_lines=MAX_POLICY_LINES,
            version=__version__,
        )
    except (ValueError, OverflowError, RecursionError) as error:
        # Anyone can sign a bundle, so a good signature does not make its values sane.
        raise MiragedError(f"the bundle holds a value that miraged never writes: {error}") from None
