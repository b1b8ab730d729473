"""The pieces of a notebook's HTML. All text is escaped unless it is `Markup`.

There are no style sheets, which notebooks may drop, and ink is the page's own `currentColor`.
"""

from collections.abc import Iterable, Mapping, Sequence

from markupsafe import Markup

from hybridsched.runtime.display.text import shortened

_MOST_CHARACTERS = 300
_LEFT = "text-align:left;padding:2px 8px"


def tag(name: str, /, *content: object, **attributes: object) -> Markup:
    """In an attribute's name, `_` stands for `-` or ends a keyword."""
    said = Markup().join(
        Markup(' {}="{}"').format(key.rstrip("_").replace("_", "-"), _shown(value))
        for key, value in attributes.items()
    )
    return Markup("<{0}{1}>{2}</{0}>").format(name, said, Markup().join(map(_shown, content)))


def page(title: str, *parts: Markup) -> str:
    # Or else MathJax would read what lies between two dollar signs in a name.
    plain = "hybridsched tex2jax_ignore mathjax_ignore"
    return str(tag("div", tag("div", tag("strong", title)), *parts, class_=plain))


def note(*content: object) -> Markup:
    return tag("div", *content, style="margin:4px 0;overflow-wrap:anywhere")


def link(url: str) -> Markup:
    is_web = url.startswith(("http://", "https://"))
    return tag("a", url, href=url, target="_blank", rel="noopener") if is_web else tag("span", url)


def section(title: str, *parts: Markup, is_open: bool = True) -> Markup:
    summary = tag("summary", title, style="cursor:pointer;margin:6px 0 2px;display:list-item")
    return tag("details", summary, *parts, **({"open": ""} if is_open else {}))


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    top = tag("tr", *(tag("th", each, style=_LEFT) for each in head))
    body = (tag("tr", *(tag("td", each, style=_LEFT) for each in row)) for row in rows)
    whole = tag("table", tag("thead", top), tag("tbody", *body), style="margin:4px 0")
    return tag("div", whole, style="overflow-x:auto")


def facts(values: Mapping[str, object]) -> Markup:
    return table(list(values), [list(values.values())])


def keyed(name: str, colour: str) -> Markup:
    """A name beside its colour."""
    dot = tag("span", "● ", style=f"color:{colour};text-shadow:0 0 1px #888")
    return tag("span", dot, shortened(name, 60), style="white-space:nowrap;margin-right:1em")


def _shown(value: object) -> str:
    if isinstance(value, Markup):
        return value
    return f"{value:.4g}" if isinstance(value, float) else shortened(str(value), _MOST_CHARACTERS)
