"""A tiny random language model, with the layers that `export_language_model.py` gives."""

import jaxnn
from tests.oracle import write_model

TOKENS = 260


def dense(name, source, inputs, outputs):
    return f"Gemm {name} 1 1 {source} {name} 10=-1 3=1 5=1 6=1 8={outputs} 9={inputs}"


def heads(name, source, count):
    return [
        dense(name, source, 32, 8 * count),
        f"Reshape {name}_split 1 1 {name} {name}_split 0=8 1={count} 2=-1",
        f"Permute {name}_heads 1 1 {name}_split {name}_heads 0=2",
    ]


LINES = [
    "Input caches 0 2 cache_k0 cache_v0",
    *(f"Input in{n} 0 1 in{n}" for n in range(3)),
    f"Embed embed 1 1 in0 x 0=32 1={TOKENS} 3={32 * TOKENS}",
    "Split places 1 4 in1 p0 p1 p2 p3",
    *(f"Embed table{n} 1 1 p{n} table{n} 0=4 1=512 3=2048" for n in range(4)),
    "Split copies 1 4 x x0 x1 x2 x3",
    *heads("gemm_0", "x0", 4),
    *heads("gemm_1", "x1", 2),
    *heads("gemm_2", "x2", 2),
    "RotaryEmbed q 3 1 gemm_0_heads table0 table1 q",
    "RotaryEmbed k 3 1 gemm_1_heads table2 table3 k",
    "SDPA sdpa 6 3 q k gemm_2_heads in2 cache_k0 cache_v0 y out_cache_k0 out_cache_v0 5=1 7=1",
    "Permute rows 1 1 y rows 0=2",
    "Reshape joined 1 1 rows joined 0=32 1=-1",
    dense("gemm_3", "joined", 32, 32),
    "BinaryOp sum 2 1 x3 gemm_3 sum",
    "RMSNorm norm 1 1 sum norm 0=32",
    dense("out0", "norm", 32, TOKENS),
]


def write_language_model(folder):
    path = write_model(folder, *LINES, name="decoder")
    jaxnn.save(jaxnn.load(path, seed=0), path)
    return path
