"""Tables for a terminal and for a notebook. Whatever a cell holds, it stays text in both."""

import html
from collections.abc import Collection, Iterable, Sequence

from jaxnn.errors import printable

Row = Sequence[str]

_CELL = "padding:2px 8px;text-align:{};white-space:{}"


def as_text(rows: Iterable[Row], right: Collection[int] = ()) -> str:
    """Aligned columns. A long cell in the last one lengthens only its own line."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    aligned = [str.rjust if index in right else str.ljust for index in range(len(widths))]
    lines = ("  ".join(pad(x, n) for pad, x, n in zip(aligned, row, widths)) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def as_html(rows: Iterable[Row], right: Collection[int] = (), header: Row = ()) -> str:
    """Without a header, the first column heads the rows. A long table scrolls."""

    def line(row: Row, headings: int) -> str:
        cells = []
        for index, text in enumerate(row):
            tag = "th" if index < headings else "td"
            wraps = index == len(row) - 1
            style = _CELL.format(
                "right" if index in right else "left", "normal" if wraps else "pre"
            )
            cells.append(f'<{tag} style="{style}">{html.escape(printable(text))}</{tag}>')
        return f"<tr>{''.join(cells)}</tr>"

    head = f"<thead>{line(header, len(header))}</thead>" if header else ""
    body = "\n".join(line(row, not header) for row in rows)
    # The classes keep MathJax from typesetting a name with dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="max-height:36em;overflow:auto">'
        f'<table style="margin:0 0 1em;table-layout:auto">{head}<tbody>{body}</tbody></table></div>'
    )
