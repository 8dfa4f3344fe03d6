"""The HTML report: one self-contained file that makes no network requests."""

import base64
import hashlib
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from importlib.resources import files

from gpuad import __version__
from gpuad.reporting.section import Section
from gpuad.storage.outputs import PathLike, write_atomically
from gpuad.values import escape_undecodable


def write_page(
    path: PathLike,
    title: str,
    metadata: dict[str, str],
    sections: Sequence[Section],
    overview: Sequence[Sequence[str]] = (),
    glossary: Mapping[str, str] | None = None,
) -> None:
    """Render a report, and write it to `path` atomically.

    Args:
        path: The output HTML file.
        title: The page title.
        metadata: Names and values to list under the title. The current time is appended.
        sections: The results to display.
        overview: A table to display above the sections, header row first.
        glossary: The definition of each term in `overview`.
    """
    import jinja2

    script = _read_resource("page.js")
    template = jinja2.Template(
        _read_resource("page.html"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    html = template.render(
        title=title,
        metadata=metadata | {"made": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"},
        sections=sections,
        overview=overview,
        version=__version__,
        glossary=glossary,
        report_id=uuid.uuid4().hex,
        style=_read_resource("page.css"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(escape_undecodable(html).encode())


def _read_resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
