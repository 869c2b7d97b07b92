import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only glibc has the setting")

# It stands for the installed script, and ends where the command would begin its work.
SCRIPT = """
import os, sys
print(os.environ.get("GLIBC_TUNABLES"), flush=True)
sys.modules["jax"] = None
from jaxnn.cli import main
main()
"""
HUGE, OTHER = "glibc.malloc.hugetlb=1", "glibc.malloc.arena_max=4"


@pytest.mark.parametrize(
    ("name", "line", "given", "starts"),
    [
        ("jaxnn", "eval . data", None, ["None", HUGE]),
        ("jaxnn", "eval . data", OTHER, [OTHER, f"{OTHER}:{HUGE}"]),
        ("jaxnn", "eval . data", "glibc.malloc.hugetlb=0", ["glibc.malloc.hugetlb=0"]),
        ("jaxnn", "inspect .", None, ["None"]),
        ("jaxnn", "bench .", None, ["None"]),
        ("own.py", "eval . data", None, ["None"]),
    ],
)
def test_only_a_long_command_in_its_own_process_starts_again(tmp_path, name, line, given, starts):
    (tmp_path / name).write_text(SCRIPT)
    environment = {key: x for key, x in os.environ.items() if key != "GLIBC_TUNABLES"}
    environment |= {"GLIBC_TUNABLES": given} if given else {}
    command = [sys.executable, tmp_path / name, *line.split()]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout.split() == starts
    assert result.stderr.count("loading ....") == (not line.startswith("inspect"))
