"""Text recognisers that score each character, or a blank, at each step along a line.

That is connectionist temporal classification, or CTC (Graves et al., 2006).
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import scipy

from jaxnn import image
from jaxnn.errors import Error
from jaxnn.tasks.card import written
from jaxnn.tasks.preprocessing import SIGNED
from jaxnn.tasks.readings.reading import Evidence, Reading, Size, are_probabilities

_FEWEST_STEPS, _LONGEST_STEP = 8, 16
_PADDING = 128
"""PaddleOCR pads with zeros, after it has centred the pixels."""
_BLANK = re.compile(r"|[\W_]*(ctc.?)?(blank|blk)[\W_]*", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Line(Reading):
    characters: int
    """How many classes there are besides the blank."""
    blank: int
    """The first class, or as in Keras the last."""

    def fit(self, photo: np.ndarray, size: Size) -> tuple[Any, image.Placement]:
        """At the left and at the full height. A line that is too wide is squeezed."""
        resized = size[0], min(width_at(size[0], photo.shape), size[1])
        margins = (0, 0), (0, size[1] - resized[1]), (0, 0)
        padded = np.pad(image.resize(photo, resized), margins, constant_values=_PADDING)
        return padded, image.Placement(photo.shape[:2], resized, (0, 0))

    def alphabet(self, dictionary: Sequence[str]) -> list[str]:
        """The text of each class. A dictionary may leave out the blank, and a space at its end."""
        names, count = list(dictionary), self.characters
        if names and _BLANK.fullmatch(names[end := -1 if self.blank else 0]):
            del names[end]
        if not names:
            raise Error(
                f"reads text, and needs its dictionary of {count} or {count - 1} characters, one "
                "on each line: give `describe(labels=...)`"
            )
        if len(names) not in (count, count - 1):
            raise Error(
                f"has {count} characters besides its blank, of which the last may be a space, but "
                f"its dictionary has {len(names)}: give its own with `describe(labels=...)`"
            )
        # An editor that trims lines leaves an empty one of a space.
        names = [name or " " for name in names] + [" "] * (count - len(names))
        return [*names, ""] if self.blank else ["", *names]


def width_at(height: int, shape: Sequence[int]) -> int:
    return -(-height * shape[1] // shape[0])


def steps_of(shapes: Sequence[Sequence[int]], width: int) -> int:
    """How many steps outputs of these shapes take along an input, or 0 if they are no line's."""
    sizes = [n for n in shapes[0] if n != 1]
    is_line = len(shapes) == 1 and len(sizes) == 2 and width / _LONGEST_STEP <= sizes[0] <= width
    return sizes[0] if is_line and sizes[0] >= _FEWEST_STEPS else 0


def readings(evidence: Evidence) -> Iterator[Reading]:
    if not (steps := steps_of([y.shape for y in evidence.outputs], evidence.size[1])):
        return
    y = evidence.outputs[0].reshape(steps, -1)
    count = y.shape[1] - 1
    blank = count if np.mean(y.argmax(1) == count) > 0.5 else 0
    is_shown = _follows_the_text(evidence, steps, blank)
    if is_shown or ("task", "text") in evidence.graph.metadata:
        why = f"it scores {count} characters and a blank at each step of a line"
        takes = SIGNED.in_order("bgr") if is_shown and not blank else None
        yield Line("text", why, takes=takes, characters=count, blank=blank)


def _follows_the_text(evidence: Evidence, steps: int, blank: int) -> bool:
    """Whether it gives characters just where there are some, as one with attention does not."""
    height, width = evidence.size
    if not evidence.run or width < 2 * height:
        return False
    picture = written(evidence.size, "2057" * 8, [(width // 2, height // 2)], height * 3 // 4)
    is_character = evidence.run(picture)[0].reshape(steps, -1).argmax(1) != blank
    return bool(
        is_character[steps // 2 :].any() and not is_character[steps // 8 : steps // 3].any()
    )


def probabilities(y: np.ndarray) -> np.ndarray:
    """`(steps, classes)`, from those or their logits."""
    return y.squeeze() if are_probabilities(y) else scipy.special.softmax(y.squeeze(), 1)


def joined(windows: Sequence[np.ndarray], hop: int, blank: int) -> np.ndarray:
    """The probabilities along a whole line, from those of windows that are `hop` steps apart.

    Two windows may see a character a step apart, so they are joined at one on which they agree.
    """
    parts, start = [], 0
    for left, right in pairwise(windows):
        shared = np.arange(hop // 4, len(left) - hop - hop // 4)  # Edges cut characters in two.
        seam = shared[np.delete(left[hop + shared] * right[shared], blank, 1).sum(1).argmax()]
        parts.append(left[start : hop + seam])
        start = seam
    return np.concatenate([*parts, windows[-1][start:]])


def decoded(y: np.ndarray, alphabet: Sequence[str]) -> tuple[str, float]:
    """The likeliest class of each step, without repeats and blanks, and their mean probability.

    >>> decoded(np.eye(3)[[1, 1, 0, 1, 2, 2]], ["", "a", "b"])
    ('aab', 1.0)
    """
    classes = y.argmax(1)
    kept = (classes != alphabet.index("")) & (np.diff(classes, prepend=-1) != 0)
    text = "".join(alphabet[n] for n in classes[kept])
    return text, float(y[kept].max(1).mean()) if text else 0.0
