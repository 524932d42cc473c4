"""What every page shares: its parts, and the file that holds them with their styles and scripts."""

import base64
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from tokenrig.errors import TokenrigError
from tokenrig.record.files import replacing

Chart = dict[str, Any]  # assets/charts.js says what it holds

COLORS = 8
_ASSETS = Path(__file__).with_name("assets")
_END = b"</body>"


@dataclass
class Cell:
    text: str
    note: str = ""
    tone: str = ""  # good, bad or warn


@dataclass
class Table:
    columns: list[tuple[str, str]]  # the heading of a group, and the column's own
    rows: list[list[Cell]]
    words: tuple[int, ...] = (0,)  # columns of text, not of figures
    prose: bool = False  # its text may wrap

    @property
    def groups(self) -> list[tuple[str, int]]:
        """Each heading with its number of columns, if there is any heading."""
        spans = [(name, len(list(columns))) for name, columns in groupby(group for group, _ in self.columns)]
        return spans if any(name for name, _ in spans) else []


@dataclass
class View:
    """Charts that are shown together. Where a section has several views, the reader picks one by its label."""

    charts: list[Chart]
    label: str = ""
    note: str = ""
    opens: bool = False  # shown at first, instead of the first view


@dataclass
class Section:
    title: str
    note: str = ""
    views: list[View] = field(default_factory=list)
    table: Table | None = None
    items: list[tuple[Cell, str]] = field(default_factory=list)  # a tagged statement, and a note under it
    commands: list[tuple[str, str, str]] = field(default_factory=list)  # a label, the command, and a note

    def __bool__(self) -> bool:
        return bool(self.views or (self.table and self.table.rows) or self.items or self.commands)


@dataclass
class Opening:
    kind: str
    subject: str
    verdict: Cell  # its note is whatever follows the first sentence
    flags: list[Cell] = field(default_factory=list)  # SIMULATED and the like, each with its explanation
    figures: list[tuple[str, Cell]] = field(default_factory=list)
    figures_note: str = ""
    remarks: list[tuple[str, str]] = field(default_factory=list)


def color(number: int) -> str:
    return f"c{number % COLORS}"


def numbers(values: Iterable[float | None], digits: int = 5) -> list[float | None]:
    return [None if value is None or value != value else float(f"{value:.{digits}g}") for value in values]


def write_frame(path: Path, opening: Opening, sections: Iterable[Section]) -> None:
    # Plotly stays in bytes and out of the template: as text it would cost several times its 5 MB.
    scripts = [_plotly().read_bytes(), (_ASSETS / "charts.js").read_bytes()]
    hashes = " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(each).digest()).decode()}'" for each in scripts)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data"] = _script_data
    html = environment.get_template("page.html").render(
        opening=opening,
        sections=list(filter(None, sections)),
        script_hashes=hashes,
        style=Markup((_ASSETS / "page.css").read_text("utf-8")),
    )
    body, _, end = html.encode(errors="replace").rpartition(_END)
    with replacing(path) as file:
        file.write(body)
        for script in scripts:
            file.writelines((b"<script>", script, b"</script>\n"))
        file.write(_END + end)


def _script_data(data: Any) -> Markup:
    return Markup(msgspec.json.encode(data).decode().replace("<", "\\u003c"))


def _plotly() -> Path:
    """Found without importing the package, which is slow."""
    spec = find_spec("plotly")
    path = Path(spec.origin).parent / "package_data/plotly.min.js" if spec and spec.origin else None
    if not (path and path.is_file()):
        raise TokenrigError("the page needs plotly.js; run `pip install plotly`, then `tokenrig report` on the run")
    return path
