"""The library's messages name its arguments, and the commands show their flags instead."""

import re

from jaxnn.errors import printable

_NAMES = (
    "against|anchors|epochs|front_end|io_type|labels|max_bytes|max_drop|max_ms|max_ram|mean|"
    "minutes|norm|sample_rate|size|task|val"
)
_ARGUMENT = re.compile(rf"`(?:describe\()?({_NAMES})=[(\[]?([\w/,.+ -]*)\W*?`")


def with_flags(message: object) -> str:
    """The message, safe to print.

    >>> print(with_flags("give `describe(sample_rate=...)`, or `describe(norm=1/255)`"))
    give --sample-rate, or --norm 1/255
    >>> print(with_flags("as in `size=(224, 224)`, and `describe(order='bgr')`"))
    as in --size 224x224, and --bgr
    """

    def flag(match: re.Match[str]) -> str:
        value = match[2].replace("...", "").replace(", ", "x")
        return f"--{match[1].replace('_', '-')} {value}".rstrip()

    return _ARGUMENT.sub(flag, printable(message)).replace("`describe(order='bgr')`", "--bgr")
