"""`prune` beside Torch-Pruning, at half the FLOPs of a SqueezeNet that knows Fashion-MNIST.

Every pruned net is recovered by the same steps of `finetune(teacher=...)`, and is measured in ncnn.

Usage: python bench/pruning.py MODEL FOLDER [EPOCHS], after `jaxnn finetune --size 112` on FOLDER.
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import fashion
import numpy as np
import torch
import torch_pruning
from harness import agreement, machine, ncnn_function
from pytorch_peer import LAYERS

import jaxnn
from jaxnn.core import Builder, Node, rewrite
from jaxnn.inspection.timing import race
from jaxnn.net import unpack

SIZE, SHARE, SAMPLES = 112, 0.5, 128


class Twin(torch.nn.Module):
    """The net with its convolutions as modules, which is what Torch-Pruning looks for."""

    def __init__(self, net: jaxnn.Net) -> None:
        super().__init__()
        self.graph, weights = unpack(net)
        self.convolutions = torch.nn.ModuleDict()
        for node in (node for node in self.graph.nodes if node.name in weights):
            op: Any = node.op
            layer = torch.nn.Conv2d(
                op.inputs_per_group, op.num_output, op.window, op.stride, op.pad_left
            )
            kernel, bias = (
                torch.tensor(np.array(weights[node.name][n])) for n in ("weight", "bias")
            )
            layer.load_state_dict({"weight": kernel.permute(3, 2, 0, 1), "bias": bias})
            self.convolutions[node.name] = layer

    def forward(self, xs: Any) -> Any:
        blobs = {self.graph.inputs[0]: xs}
        for node in self.graph.nodes[1:]:
            is_module = node.name in self.convolutions
            layer = self.convolutions[node.name] if is_module else LAYERS[node.op.kind](node.op)
            y = layer(*(blobs[name] for name in node.inputs))
            blobs |= dict.fromkeys(
                node.outputs, y.relu() if getattr(node.op, "activation_type", 0) else y
            )
        return blobs[self.graph.outputs[0]]

    def as_net(self) -> jaxnn.Net:
        def resized(builder: Builder, node: Node) -> Node:
            if node.name not in self.convolutions:
                return node
            kernel, bias = (x.detach().numpy() for x in self.convolutions[node.name].parameters())
            builder.weights[node.name] = {"weight": kernel.transpose(2, 3, 1, 0), "bias": bias}
            op: Any = node.op
            return replace(node, op=op.edited(num_output=len(bias), weight_data_size=kernel.size))

        return jaxnn.Net(*rewrite(self.graph, {}, resized))


def by_torch_pruning(net: jaxnn.Net, xs: np.ndarray, labels: np.ndarray, *, taylor: bool) -> Any:
    """In small steps until the share is reached: globally by gradients, or evenly by magnitudes."""
    twin, batch, kinds = Twin(net), torch.tensor(xs), torch_pruning.importance
    agreement(twin(batch[:1]).detach().numpy()[0], np.asarray(net(xs[0])))
    pruner = torch_pruning.pruner.BasePruner(
        twin,
        batch[:1],
        kinds.GroupTaylorImportance() if taylor else kinds.GroupMagnitudeImportance(),
        global_pruning=taylor,
        pruning_ratio=0.6,
        iterative_steps=60,
        ignored_layers=[list(twin.convolutions.values())[-1]],
    )
    while (twin.as_net().summary().flops or 0) > SHARE * (net.summary().flops or 0):
        if taylor:
            twin.zero_grad()
            torch.nn.functional.cross_entropy(twin(batch), torch.tensor(labels).long()).backward()
        pruner.step()
    return twin.as_net()


if __name__ == "__main__":
    net, (pixels, labels) = jaxnn.load(sys.argv[1]).without_softmax(), fashion.read("train")
    xs, labels = np.stack([fashion.prepared(x, SIZE) for x in pixels[:SAMPLES]]), labels[:SAMPLES]
    pruned = {
        "jaxnn": jaxnn.prune(net, xs, flops=SHARE),
        "Torch-Pruning, Taylor": by_torch_pruning(net, xs, labels, taylor=True),
        "Torch-Pruning, magnitude": by_torch_pruning(net, xs, labels, taylor=False),
    }
    print(f"{machine()}\n{'':26} FLOPs  pruned  recovered  speed-up")
    with TemporaryDirectory() as folder:
        jaxnn.save(net, original := Path(folder, "original.param"))
        for name, small in pruned.items():
            tuned = jaxnn.tasks.finetune(
                small, sys.argv[2], epochs=int([*sys.argv, "1"][3]), teacher=net
            )
            scores = []
            for each in (small, tuned):
                jaxnn.save(each, path := Path(folder, "pruned.param"))
                scores.append(fashion.accuracy_in_ncnn(path, SIZE))
            runs = {str(p): partial(ncnn_function(p), xs[0]) for p in (original, path)}
            slow, fast = race(runs).values()
            share = small.summary().flops / net.summary().flops
            print(
                f"{name:26}{share:6.1%}{scores[0]:8.2%}{scores[1]:11.2%}{slow / fast:10.2f}",
                flush=True,
            )
