"""The benchmark classifiers in PyTorch, channels last, with the weights of a jaxnn net."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional

import jaxnn
from jaxnn.net import unpack

Layer = Callable[..., Any]
DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"

torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False  # jaxnn keeps all of float32's precision too.


def _convolution(op: Any, weight: Any, bias: Any = None) -> Layer:
    pads = [before for before, _ in op.pads]
    return lambda x: functional.conv2d(x, weight, bias, op.stride, pads, op.dilation, op.groups)


def _pooling(op: Any) -> Layer:
    if op.global_pooling:
        return lambda x: x.mean((2, 3))
    pool = functional.avg_pool2d if op.pooling_type else functional.max_pool2d
    return lambda x: pool(x, op.window, op.stride, op.pad_left, ceil_mode=not op.pad_mode)


LAYERS: dict[str, Callable[..., Layer]] = {
    "Convolution": _convolution,
    "ConvolutionDepthWise": _convolution,
    "InnerProduct": lambda op, weight, bias: (
        lambda x: functional.linear(x.flatten(1), weight, bias)
    ),
    "Pooling": _pooling,
    "Split": lambda op: lambda x: x,
    "Concat": lambda op: lambda *xs: torch.cat(xs, 1),
    "Eltwise": lambda op: torch.add,
    "BinaryOp": lambda op: torch.add,
    "ReLU": lambda op: torch.relu_,
}


class Peer:
    """Only the modes that those graphs use: the benchmark compares the results."""

    def __init__(self, net: jaxnn.Net) -> None:
        self._graph, weights = unpack(net)
        self.parameters: list[Any] = []
        self._layers = []
        for node in self._graph.nodes[1:]:
            own = {}
            for spec in node.op.weights():
                stored = np.asarray(weights[node.name][spec.name]).transpose(np.argsort(spec.order))
                own[spec.name] = self.tensor(stored).requires_grad_()
            self.parameters += own.values()
            self._layers.append((node, LAYERS[node.op.kind](node.op, **own)))

    def tensor(self, array: np.ndarray) -> Any:
        layout = torch.channels_last if array.ndim == 4 else torch.contiguous_format
        return torch.tensor(array, device=DEVICE).contiguous(memory_format=layout)

    def __call__(self, xs: np.ndarray) -> Any:
        blobs = {self._graph.inputs[0]: self.tensor(xs)}
        for node, layer in self._layers:
            y = layer(*(blobs.pop(name) for name in node.inputs))
            y = y.relu_() if getattr(node.op, "activation_type", 0) else y
            blobs |= dict.fromkeys(node.outputs, y)
        return blobs[self._graph.outputs[0]]

    @torch.inference_mode()
    def predict(self, xs: np.ndarray) -> np.ndarray:
        return self(xs).cpu().numpy()


class Trainer:
    """Steps on one batch."""

    def __init__(self, net: jaxnn.Net, xs: np.ndarray, labels: np.ndarray, rate: float) -> None:
        self.model, self._xs, self._labels = Peer(net), xs, labels
        self._optimizer = torch.optim.Adam(self.model.parameters, rate, fused=True)

    def gradients(self) -> None:
        self._optimizer.zero_grad()
        labels = torch.tensor(self._labels, dtype=torch.long, device=DEVICE)
        functional.cross_entropy(self.model(self._xs), labels).backward()
        torch.get_device_module(DEVICE).synchronize()

    def step(self) -> None:
        self.gradients()
        self._optimizer.step()
        torch.get_device_module(DEVICE).synchronize()
