"""`jaxnn.from_jax`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax

from jaxnn import formats
from jaxnn.convert import symbolic
from jaxnn.convert.trace import FreeSizeError, Trace, traced
from jaxnn.convert.tracing.emitter import InexpressibleError
from jaxnn.core import Dialect, Graph, Model
from jaxnn.errors import Error, located, quoted, require
from jaxnn.net import Net


def from_jax(
    function: Callable[..., Any] | Mapping[str, Sequence[Any]],
    *examples: Any,
    format: Literal["ncnn", "tflite", "onnx"] = "ncnn",
    channels_first: bool = False,
    check: bool = True,
) -> Net:
    """A net that computes what a JAX function or a Flax module does, with its current weights.

    Args:
        function: Takes arrays, and returns an array, a tuple or a dict. A net of the same format
            that it calls keeps its own layers. For a TFLite file of several signatures, it is a
            dict that has, for each name, a function and its examples.
        examples: An array or a `jax.ShapeDtypeStruct` for each argument, whose symbolic sizes stay
            free. The keys of dicts name inputs and outputs; the others are `in0`, `out0` and so on.
        format: That of the file that the net can be saved to.
        channels_first: The net takes and gives `(c, h, w)` where the function has `(1, h, w, c)`,
            as ncnn's applications do. Other arrays only lose their leading 1. For ONNX, it
            is `(n, c, h, w)` for `(n, h, w, c)`, and other arrays stay as they are.
        check: Whether to compare the net with the function, on the examples and on fresh inputs.

    >>> net = from_jax(lambda x: jax.nn.softmax(x @ np.ones((3, 2))), np.zeros(3))
    >>> [layer.type for layer in net.summary().layers]
    ['Input', 'InnerProduct', 'Softmax']
    """
    dialects = {dialect.name: dialect for dialect in formats.dialects()}
    if format not in dialects:
        raise Error(f"the format must be one of {quoted(dialects)}, not {format!r}")

    def exported(function: Any, *examples: Any) -> Model:
        if not callable(function):
            raise Error(f"can only export a function or a module, not {type(function).__name__}")
        name = getattr(function, "__name__", type(function).__name__).strip("<>")
        with located(name):
            try:
                empty = Graph(name, dialects[format])
                return traced(function, examples, empty, channels_first=channels_first, check=check)
            except FreeSizeError as error:
                advice = "give it as a number or, for strided layers, as a multiple such as '32*h'"
                raise Error(f"{error}: {advice}") from None
            except InexpressibleError as error:
                others = [each for each in dialects.values() if each.name != format]
                raise Error(_with_alternatives(error, function, examples, others)) from None

    if isinstance(function, Mapping):
        is_whole = all(isinstance(each, tuple | list) and each for each in function.values())
        require(
            function and is_whole and not examples,
            "each signature needs a tuple of its function and its examples",
        )
        graph, weights = dialects[format].joined(
            {str(n): exported(*x) for n, x in function.items()}
        )
    else:
        graph, weights = exported(function, *examples)
    # With buffers of its own, so that donating them in training leaves the function's whole.
    return Net(graph, jax.device_put(weights, may_alias=False))


def _with_alternatives(
    error: InexpressibleError,
    function: Callable[..., Any],
    examples: Sequence[Any],
    others: Sequence[Dialect],
) -> str:
    """The message, with the formats that can express each thing."""
    lacking: dict[str, set[str]] = {}
    examples = symbolic.instances(examples)[0][0] if symbolic.has_symbols(examples) else examples
    for dialect in others:
        try:
            Trace(function, examples, dialect).model(Graph("", dialect), only_tried=True)
            lacking[dialect.name] = set()
        except InexpressibleError as own:
            if all(own.problems.values()):  # One at an input would hide those after it.
                lacking[dialect.name] = set(own.problems.values())
        except Error:
            continue
    lines = [str(error).splitlines()[0]]
    for problem, where in error.problems.items():
        able = " and ".join(name for name, places in lacking.items() if where not in places)
        lines.append(f"  {problem}" + (f": {able} can express it" if able else ""))
    return "\n".join(lines)
