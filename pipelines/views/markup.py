"""HTML from parts. Everything is escaped unless it is `Markup`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib.resources import files

from markupsafe import Markup, escape

from dask_strata.pipelines.views.text import printable, shown


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An element. In an attribute's name, `_` stands for `-`, and a last one is dropped."""
    opening = name + "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    inside = Markup().join(c if isinstance(c, Markup) else printable(c) for c in children)
    return Markup(f"<{opening}>{inside}</{name}>")


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], more: int = 0, hint: str = ""
) -> Markup:
    """A table whose first cells name their rows. `more` rows are left out, and it says so."""
    body = [
        tag("tr", tag("th", _cell(name), scope="row"), *(tag("td", _cell(cell)) for cell in cells))
        for name, *cells in rows
    ]
    if more > 0:
        note = f"and {more:,} more{hint}"
        body.append(tag("tr", tag("td", note, colspan=len(header), class_="more")))
    head = tag("tr", *(tag("th", title, scope="col") for title in header))
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="scroll")


def facts(items: Mapping[str, object]) -> Markup:
    """A row of headline figures."""
    pairs = (tag("div", tag("dt", name), tag("dd", _cell(value))) for name, value in items.items())
    return tag("dl", *pairs)


def card(title: str, *parts: Markup) -> Markup:
    """One object's view, for a notebook."""
    return tag("div", _style(), tag("h4", title), *parts, class_="strata")


def page(title: str, *parts: Markup) -> str:
    """A whole page that loads nothing and runs nothing."""
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="color-scheme" content="light dark"><link rel="icon" href="data:,">'
    )
    body = tag("body", tag("h1", title), *parts, class_="strata page")
    whole = tag("html", tag("head", head, tag("title", title), _style()), body, lang="en")
    return f"<!doctype html>\n{whole}\n"


def _cell(value: object) -> str:
    return value if isinstance(value, Markup) else shown(value)


@cache
def _style() -> Markup:
    return tag("style", Markup(files(__package__).joinpath("style.css").read_text("utf-8")))
