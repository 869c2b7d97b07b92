"""The result of `verify`, as data, as text and as HTML."""

import html
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxnn.core import Shape
from jaxnn.errors import printable, quoted
from jaxnn.inspection import tables

HALF_MAX = 65504
_SHOWN = 5
_HEADER = ("blob", "layer", "type", "shape", "own error", "end to end", "")
_WIDEST = 32


def described(blob: str, layer: str, kind: str) -> str:
    """A blob for a message. In TFLite, a layer has its output's name, which can fill a line."""
    subject = "the output" if blob == layer else f"blob {blob!r}"
    return f"{subject} of layer {layer!r} ({printable(kind)})"


@dataclass(frozen=True)
class Comparison:
    """One blob. Errors are the largest difference, as a fraction of the largest magnitude."""

    blob: str
    layer: str
    kind: str
    shape: Shape
    error: float
    """With its layer run on the reference's blobs. This decides."""
    end_to_end: float
    """With the net run from its inputs."""
    problem: str | None
    is_output: bool

    def cells(self) -> tuple[str, ...]:
        errors = (f"{x:.1e}" if x else "0" for x in (self.error, self.end_to_end))
        names = map(printable, (self.blob, self.layer, self.kind, self.shape))
        return *names, *errors, "DIFFERS" if self.problem else ""


@dataclass(frozen=True)
class Rounding:
    """A blob or a weight in half precision."""

    subject: str
    peak: float
    """Its largest magnitude in float32."""
    loss: float

    @property
    def overflows(self) -> bool:
        return self.peak > HALF_MAX


@dataclass(frozen=True, repr=False)
class Verification:
    """What `jaxnn.verify` found. It is true if the net passed.

    Attributes:
        blobs: Those that were compared, in the order in which the layers run.
        not_compared: The blobs that the reference does not have.
        failure: How the runtime refused the model or crashed.
        fp16: Every float blob and weight in the order of the layers, if that was asked for.
    """

    source: str
    reference: str
    tolerance: float
    blobs: tuple[Comparison, ...]
    not_compared: tuple[str, ...]
    notes: tuple[str, ...]
    failure: str | None
    fp16: tuple[Rounding, ...] | None

    @property
    def differences(self) -> tuple[Comparison, ...]:
        return tuple(blob for blob in self.blobs if blob.problem)

    @property
    def first_difference(self) -> Comparison | None:
        return next(iter(self.differences), None)

    @property
    def overflows(self) -> tuple[Rounding, ...]:
        return tuple(each for each in self.fp16 or () if each.overflows)

    @property
    def passed(self) -> bool:
        return bool(self.blobs) and not (self.failure or self.differences or self.overflows)

    def __bool__(self) -> bool:
        return self.passed

    def text(self, *, every_blob: bool = False) -> str:
        """The findings, and a table of every blob or of the outputs and the worst."""
        rows = [_HEADER, *(blob.cells() for blob in (self.blobs if every_blob else self._notable))]
        rows = rows if every_blob else [tuple(map(_shortened, row)) for row in rows]
        table = [f"  {line}" for line in tables.as_text(rows).splitlines()]
        parts = [self._findings(), table if self.blobs else (), self._half(), [self._verdict]]
        return "\n\n".join(filter(None, ("\n".join(map(printable, part)) for part in parts)))

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        lines = "<br>".join(map(_escaped, [*self._findings(), *self._half()]))
        every = f"<details><summary>Every blob</summary>{_table(self.blobs)}</details>"
        listed = _table(self._notable) + every if self.blobs else ""
        # The classes keep MathJax from reading a name with dollar signs as a formula.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>{_escaped(self._verdict)}</b></p><p>{lines}</p>{listed}</div>"
        )

    @property
    def _notable(self) -> list[Comparison]:
        worst = sorted((blob for blob in self.blobs if blob.error), key=lambda blob: -blob.error)
        outputs = [blob for blob in self.blobs if blob.is_output]
        chosen = {*(self.differences or worst)[:_SHOWN], *outputs[: 2 * _SHOWN]}
        return [blob for blob in self.blobs if blob in chosen]

    @property
    def _verdict(self) -> str:
        if first := self.first_difference:
            where = described(first.blob, first.layer, first.kind)
            return f"FAILED: the first to differ is {where}: {first.problem}"
        if self.failure:
            return f"FAILED: {self.failure}"
        if self.overflows:
            return f"FAILED: the first to pass {HALF_MAX:,} is {self.overflows[0].subject}"
        if not self.blobs:
            return "FAILED: nothing was compared"
        return f"PASSED: every compared blob agrees with {self.reference}"

    def _findings(self) -> Iterator[str]:
        total = len(self.blobs) + len(self.not_compared)
        yield (
            f"{self.source} against {self.reference}: {len(self.blobs)} of {total} blobs compared, "
            f"{len(self.differences)} different, with a tolerance of {self.tolerance:g}."
        )
        if self.failure and self.differences:
            yield self.failure
        if self.not_compared and self.blobs:
            yield f"Not compared: {quoted(self.not_compared, _SHOWN)}."
            if self.differences and not self.failure:
                yield "So a fault may lie in a layer before the blob where it shows."
        yield from self.notes
        drift = max((blob.end_to_end for blob in self.blobs if blob.is_output), default=0)
        if drift > self.tolerance and not self.differences:
            yield f"Each layer agrees, but the difference grows to {drift:.1e} at the outputs."

    def _half(self) -> Iterator[str]:
        if self.fp16 is None:
            return
        if not self.fp16:
            yield "In half precision, nothing changes: the net has no floats."
            return
        if self.overflows:
            yield f"In half precision, {len(self.overflows)} blobs or weights overflow:"
            yield from (f"  {each.peak:8.3g}  {each.subject}" for each in self.overflows[:_SHOWN])
        else:
            largest = max(self.fp16, key=lambda each: each.peak)
            yield (
                f"In half precision, nothing overflows. The largest value is {largest.peak:,.5g}, "
                f"in {largest.subject}."
            )
        # An infinite loss only follows from an overflow, or from one detection more or less.
        losses = (each for each in self.fp16 if 0 < each.loss < math.inf)
        if worst := sorted(losses, key=lambda each: -each.loss)[:_SHOWN]:
            yield "These lose most, as a fraction of their largest value:"
            yield from (f"  {each.loss:8.1e}  {each.subject}" for each in worst)


def _shortened(text: str) -> str:
    half = _WIDEST // 2
    return text if len(text) <= _WIDEST else f"{text[: half - 1]}...{text[2 - half :]}"


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _table(blobs: Sequence[Comparison]) -> str:
    return tables.as_html((blob.cells() for blob in blobs), header=_HEADER)
