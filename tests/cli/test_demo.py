import re
import subprocess
import sys

from jaxnn.cli.demo import FILES


def test_the_demo_fails_on_moved_digits_until_it_is_tuned(tmp_path):
    command = [sys.executable, "-m", "jaxnn", "demo"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    clean, moved, tuned, in_ncnn = map(float, re.findall(r"(\d+\.\d)%", output))
    assert min(clean, tuned) > 95
    assert moved < 30
    assert in_ncnn == tuned
    assert not list(tmp_path.iterdir())


def test_the_embedded_files_are_small():
    assert sum(path.stat().st_size for path in FILES.iterdir()) < 300_000
