"""Random tensors, and the table of cases."""

import zlib

import numpy as np

from tests.litert import Model, T

CASES = {}
F, I8, U8, I16 = "float32", "int8", "uint8", "int16"
ALL = F, I8, U8, I16


class Draw:
    def __init__(self, kind, dtype, seed):
        self.kind, self.dtype = kind, dtype
        self.rng = np.random.default_rng([zlib.crc32(f"{kind}{dtype}".encode()), seed])
        self.like = self.encoding(4)

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, *options):
        return options[self.int(0, len(options) - 1)]

    def encoding(self, reach, dtype=None):
        dtype = dtype or self.dtype
        if "int" not in dtype or dtype == "int32":
            return None, 0
        steps = 2 ** (np.iinfo(dtype).bits - 1)
        scale = float(np.float32(reach * self.rng.uniform(0.7, 1.3) / steps))
        return scale, 0 if dtype == I16 else self.int(-20, 20) + 128 * (dtype == U8)

    def x(self, *shape, low=-4, high=4, encoding=None, dtype=None, **flags):
        dtype, (scale, zero) = dtype or self.dtype, encoding or self.like
        values = self.rng.uniform(low, high, shape)
        if scale:
            values = np.clip(
                np.rint(values / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max
            )
        return T(np.array(values > 0 if dtype == "bool" else values, dtype), scale, zero, **flags)

    def y(self, reach=None, dtype=None, encoding=None):
        """An output: in the inputs' encoding, or with a range of its own."""
        own = self.encoding(reach, dtype) if reach or dtype else self.like
        return T(np.zeros((), dtype or self.dtype), *(encoding or own))

    def filter(self, *shape, axis=0, per_channel=None):
        """A kernel, and a bias."""
        count = shape[axis]
        if self.dtype == F:
            return [self.x(*shape, low=-1, high=1, stored=True), self.x(count, stored=True)]
        several = self.dtype != U8 and (self.int(0, 1) if per_channel is None else per_channel)
        scales = np.float32(self.rng.uniform(0.004, 0.01, count if several else 1))
        raw, zero = self.rng.integers(-127, 128, shape), 128 * (self.dtype == U8)
        kernel = T(np.array(raw + zero, U8 if zero else I8), scales, zero, axis, stored=True)
        wide = "int64" if self.dtype == I16 else "int32"
        steps = self.rng.uniform(-4, 4, count) / (scales * self.like[0])
        return [kernel, T(steps.astype(wide), scales * np.float32(self.like[0]), stored=True)]

    def window(self):
        return {"padding": self.int(0, 1), "strideW": self.int(1, 3), "strideH": self.int(1, 2)}

    def fused(self):
        return {"fusedActivationFunction": self.pick(0, 0, 1, 2, 3)}

    def model(self, inputs, outputs=None, options=None, **fields):
        return Model().add(self.kind, inputs, outputs or [self.y()], options, **fields)


def cases(kinds, *dtypes):
    def register(function):
        CASES.update({(kind, dtype): function for kind in kinds.split() for dtype in dtypes})
        return function

    return register


def simple(kinds, dtypes, make):
    cases(kinds, *dtypes)(make)


def draw(kind, dtype, seed):
    return CASES[kind, dtype](Draw(kind, dtype, seed))
