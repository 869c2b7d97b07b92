"""Recordings: reading their files a block at a time, resampling them and cutting them up."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy
import soundfile

from jaxnn.errors import Error, located, require

_UNREAD_SUFFIXES = ".m4a", ".aac", ".wma", ".amr"
SUFFIXES = (
    *(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au"),
    *(".snd", ".caf", ".w64", ".rf64", ".voc", ".nist", ".sph", *_UNREAD_SUFFIXES),
)
RATES = range(1000, 768_001)
SILENCE = 1.5 / 2**15
"""Up to the last bit of 16, which dither sets."""
_BLOCK = 2**18
_LEAD = 2**13
"""An MP3 frame needs those before it."""
_TAPS = 10
"""How far SciPy's filter for resampling reaches to each side, in samples at the lower rate."""
_STATED_SIZE = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
_UNKNOWN_SIZE = 2**31 - 2**16
"""A program that writes to a pipe states a size above this."""

Blocks = Iterable[np.ndarray]


class Sound(NamedTuple):
    """A recording in memory.

    Attributes:
        samples: `(n,)` or `(n, channels)`. Floats from -1 to 1, or integers such as int16.
        rate: In Hz.

    >>> Sound(np.int16([[0, 16384]]), 8000).part(0, 1)
    Sound(samples=array([0.25], dtype=float32), rate=8000)
    """

    samples: Any
    rate: int

    @property
    def length(self) -> int:
        """The number of samples in each channel."""
        return len(self.samples)

    def part(self, start: int, count: int) -> "Sound":
        """At most so many samples, in one channel of floats."""
        x = np.asarray(self.samples)
        require(self.rate in RATES, f"{self.rate!r} Hz is no sample rate")
        is_sound = x.ndim in (1, 2) and x.size and x.dtype.kind in "iuf"
        require(is_sound, f"a sound needs samples, (n,) or (n, channels), not {x.dtype} {x.shape}")
        y = x[start : start + count].reshape(-1, x[0].size).mean(1, np.float32)
        if x.dtype.kind != "f":
            y = y / 2 ** (8 * x.itemsize - 1) - (x.dtype.kind == "u")
        require(np.isfinite(y).all(), "has samples that are not finite")
        return Sound(y, self.rate)

    def blocks(self) -> Blocks:
        """One channel of floats, a part at a time."""
        return (self.part(start, _BLOCK).samples for start in range(0, self.length or 1, _BLOCK))


class Recording(NamedTuple):
    """A `Sound` that stays in its file."""

    path: Path
    rate: int
    length: int

    def part(self, start: int, count: int) -> Sound:
        with located(self.path), _opened(self.path) as file:
            lead = start - file.seek(max(start - _LEAD, 0)) if start else 0
            return Sound(file.read(lead + count, "float32"), self.rate).part(lead, count)

    def blocks(self) -> Blocks:
        count = 0
        with _opened(self.path) as file:
            while len(x := file.read(_BLOCK, "float32")):
                count += len(x)
                yield from Sound(x, self.rate).blocks()
        # The length of an MP3 without a header is an estimate.
        require(count > 0.98 * self.length, f"is cut off after {count / self.rate:.2f} s")


def holds_sound(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def open_sound(path: Path) -> Recording:
    """It reads only the header."""
    with located(path):
        require(path.stat().st_size, "is empty")
        with _opened(path) as file:
            require(file.frames, "holds no sound")
            require(file.samplerate in RATES, f"has a rate of {file.samplerate} Hz")
            # libsndfile reads what is left of such files, and says so only in its log.
            sizes = (map(int, each) for each in _STATED_SIZE.findall(file.extra_info))
            is_short = any(found + 8 < stated < _UNKNOWN_SIZE for stated, found in sizes)
            require(not is_short and "lacks an end-of-stream" not in file.extra_info, "is cut off")
            return Recording(path, file.samplerate, file.frames)


def read_sound(path: Path) -> Sound:
    """All of it, with its channels averaged."""
    recording = open_sound(path)
    return recording.part(0, recording.length)


def check(path: Path) -> None:
    recording = open_sound(path)
    with located(path):
        require(not is_silent(path, max(abs(x).max() for x in recording.blocks())), "is silent")


def is_silent(path: Path, peak: float) -> bool:
    """Unless it is meant to be, as in a class of silence."""
    return peak <= SILENCE and "silen" not in path.parent.name.lower()


class _File(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Otherwise it seeks after each read, at which an MP3 loses its place."""
        return False


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        with path.open("rb") as stream, _File(stream.fileno(), closefd=False) as file:
            yield file
    except soundfile.LibsndfileError as error:
        require(
            path.suffix.lower() not in _UNREAD_SUFFIXES, "is not read: convert it to WAV or FLAC"
        )
        problem = error.error_string.removeprefix("Error : ").rstrip(".")
        raise Error(f"is cut off, damaged or no recording ({problem})") from None


def windows(blocks: Blocks, length: int, stride: int) -> Iterator[np.ndarray]:
    """Up to the first that reaches the end, which may be shorter.

    >>> [x.tolist() for x in windows([np.arange(4), np.arange(4, 6)], 3, 2)]
    [[0.0, 1.0, 2.0], [2.0, 3.0, 4.0], [4.0, 5.0]]
    """
    rest = np.zeros(0, np.float32)
    for block in blocks:
        rest = np.concatenate([rest, block])
        while len(rest) > length:
            yield rest[:length]
            rest = rest[stride:]
    yield rest


def resampled(sound: Sound | Recording, rate: int) -> Blocks:
    """The blocks of what SciPy's `resample_poly` gives for the whole."""
    if rate == sound.rate:
        yield from sound.blocks()
        return
    up, down = Fraction(rate, sound.rate).as_integer_ratio()
    # In units of `down` samples, which become `up` samples.
    margin, step = _TAPS // min(up, down) + 1, _BLOCK // max(up, down) + 1
    zeros = [np.zeros(margin * down, np.float32)]
    for x in windows(chain(zeros, sound.blocks(), zeros), (step + 2 * margin) * down, step * down):
        yield scipy.signal.resample_poly(x, up, down)[margin * up : -margin * up]
