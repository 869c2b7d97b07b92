"""Greedy generation beside ncnn: the tokens, the compilations, and tokens a second.

Usage: JAXNN_LANGUAGE_MODEL=FOLDER python bench/language_model.py
examples/export_language_model.py writes that folder.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import ncnn
import numpy as np
from harness import machine
from tokenizers import Tokenizer

import jaxnn
from jaxnn.cli.process import cores

PROMPT = "<|im_start|>user\nTell me a story about a fox.<|im_end|>\n<|im_start|>assistant\n"
STEPS, CAPACITY = 50, 128
Step = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From new tokens and their positions to their logits."""


def causal(count: int, past: int = 0) -> np.ndarray:
    return np.triu(np.full((count, past + count), -np.inf, np.float32), past + 1)


def in_jaxnn(net: jaxnn.Net) -> Step:
    state = net.initial_state(capacity=CAPACITY)

    def step(tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        nonlocal state
        state, logits = net.step(state, tokens, positions, causal(len(tokens)))
        return np.asarray(logits)

    return step


def in_ncnn(net: Any) -> Step:
    caches: dict[str, Any] = {}

    def step(tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        feeds = tokens, positions, causal(len(tokens), positions[0])
        with net.create_extractor() as extractor:
            for index, x in enumerate(feeds):
                extractor.input(f"in{index}", ncnn.Mat(x).clone())
            for name in list(caches):
                extractor.input(name, caches.pop(name))
            for name in net.output_names():
                if name.startswith("out_"):  # Type 1 leaves a cache in ncnn's own layout.
                    caches[name.removeprefix("out_")] = extractor.extract(name, 1)[1]
            return np.array(extractor.extract("out0")[1])

    return step


def generate(step: Step, prompt: list[int]) -> tuple[list[int], float]:
    """The new tokens, and how many a second follow the first."""
    tokens, new, times = list(prompt), prompt, []
    for _ in range(STEPS):
        positions = np.arange(len(tokens) - len(new), len(tokens), dtype=np.int32)
        tokens += (new := [int(step(np.array(new, np.int32), positions)[-1].argmax())])
        times.append(time.perf_counter())
    return tokens[len(prompt) :], (STEPS - 1) / (times[-1] - times[0])


def tokens_a_second() -> float:
    """jaxnn's rate over ncnn's, so that more is better."""
    if "JAXNN_LANGUAGE_MODEL" not in os.environ:
        raise SystemExit("Set JAXNN_LANGUAGE_MODEL to a folder from export_language_model.py.")
    folder, events = Path(os.environ["JAXNN_LANGUAGE_MODEL"]), list[str]()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt, ours, theirs = tokenizer.encode(PROMPT).ids, jaxnn.load(folder), ncnn.Net()
    theirs.opt.num_threads = cores()
    theirs.opt.use_fp16_packed = theirs.opt.use_fp16_storage = False
    theirs.opt.use_fp16_arithmetic = theirs.opt.use_bf16_storage = False
    theirs.load_param(str(folder / "decoder.param"))
    theirs.load_model(str(folder / "decoder.bin"))
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    runs = [
        generate(make(net), prompt)
        for _ in range(3)
        for make, net in [(in_jaxnn, ours), (in_ncnn, theirs)]
    ]
    if any(tokens != runs[0][0] for tokens, _ in runs):
        raise SystemExit("The tokens differ.")
    print(machine(), tokenizer.decode(runs[0][0]), sep="\n")
    print(f"compilations: {sum(event.endswith('backend_compile_duration') for event in events)}")
    a, b = (max(speed for _, speed in own) for own in (runs[::2], runs[1::2]))
    print(f"tokens a second: {a:.1f} in jaxnn, {b:.1f} in ncnn")
    return a / b


if __name__ == "__main__":
    tokens_a_second()
