"""Has mkdocs show the docstrings' examples as code."""

import re
from typing import Any

import griffe


class Fenced(griffe.Extension):
    def on_instance(self, *, obj: Any, **_: Any) -> None:
        if obj.docstring:
            example = r"^>>> .*(\n.+)*"
            obj.docstring.value = re.sub(
                example, r"```pycon\n\g<0>\n```", obj.docstring.value, flags=re.M
            )
