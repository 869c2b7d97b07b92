"""A format of three ops, which the package knows nothing of. Its images are `(h, w, c)`."""

import math
from dataclasses import dataclass, replace

import jax

import jaxnn
from jaxnn import layers
from jaxnn.core import Builder, Dialect, Graph, Op, WeightSpec, forms
from jaxnn.errors import require
from jaxnn.passes.initialize import initialize

RELU = forms.Activation("relu")


@dataclass(frozen=True, kw_only=True)
class Project(Op):
    """A convolution, or a dense layer if its kernel has no window."""

    kernel: tuple[int, ...]
    rectifies: bool = False

    def weights(self):
        yield WeightSpec("weight", self.kernel, fan_in=math.prod(self.kernel[:-1]))
        yield WeightSpec("bias", self.kernel[-1:])

    def __call__(self, weights, x):
        product = layers.convolution if len(self.kernel) > 2 else layers.dense
        y = product(x, weights["weight"], weights["bias"])
        return jax.nn.relu(y) if self.rectifies else y


class Rectify(Op):
    def __call__(self, weights, x):
        return jax.nn.relu(x)


class Average(Op):
    def __call__(self, weights, x):
        return x.mean((0, 1))


class ToyDialect(Dialect):
    name = "toy"

    def form(self, op, *shapes):
        match op:
            case Project():
                activation = RELU if op.rectifies else None
                return forms.Linear(op.kernel, axis=-1, has_bias=True, activation=activation)
            case Rectify():
                return RELU
            case Average():
                return forms.Reduce((0, 1))
        return forms.Form()

    def with_form(self, op, new):
        can_fuse = isinstance(op, Project) and new.activation == RELU
        require(can_fuse or not new.activation, "cannot have that activation")
        return replace(op, kernel=new.kernel, rectifies=can_fuse) if isinstance(op, Project) else op


TOY = ToyDialect()


def classifier(classes=2, size=8, seed=0):
    """A net with random weights, from an image "x" of `(size, size, 3)` to "logits"."""
    builder = Builder(Graph("toy", TOY, inputs=("x",), input_shapes=((size, size, 3),)))
    y = ("x",)
    for name, op in {
        "stem": Project(kernel=(3, 3, 3, 32)),
        "stem_relu": Rectify(),
        "body": Project(kernel=(3, 3, 32, 48)),
        "body_relu": Rectify(),
        "pool": Average(),
        "logits": Project(kernel=(48, classes)),
    }.items():
        y = builder.add(op, *y, name=name)
    graph, _ = builder.finish(outputs=y)
    return jaxnn.Net(graph, initialize(graph, seed))
