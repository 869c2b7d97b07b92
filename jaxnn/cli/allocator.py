"""Huge pages for a command's process.

XLA maps new scratch memory for each call, and faulting that in 4 KiB at a time takes up to a third
of a training step. glibc asks for huge pages only if its environment says so at the start.
"""

import os
import sys
from pathlib import Path

_VARIABLE, _TUNABLE = "GLIBC_TUNABLES", "glibc.malloc.hugetlb"


def restart_with_huge_pages() -> None:
    """It returns if the user has chosen, or if the process is a program that calls the command."""
    chosen = os.environ.get(_VARIABLE, "")
    script, *arguments = sys.orig_argv[-len(sys.argv) :]
    is_own = Path(script).name == "jaxnn" and arguments == sys.argv[1:]
    if sys.platform == "linux" and is_own and _TUNABLE not in chosen:
        tunables = ":".join(filter(None, (chosen, f"{_TUNABLE}=1")))
        command = sys.executable, *sys.orig_argv[1:]
        os.execve(sys.executable, command, os.environ | {_VARIABLE: tunables})
