import pytest

import jaxnn
from jaxnn.ops.ncnn import expressions
from tests.oracle import normal, run_ncnn, write_model

OF_ONE = (
    "acos asin atan atanh cos cosh erf exp log log10 reciprocal rsqrt sin sinh sqrt tan tanh asinh"
)
OF_TWO = "+ - * / // max min atan2 fmod pow remainder logaddexp"
FORMULAS = [
    *(f"*({name}(/(0h,0w)),9)" for name in OF_ONE.split()),
    *(f"*({name}({a},0h),3)" for name in OF_TWO.split() for a in ("0w", "neg(0w)", "-7.5")),
    *(f"{name}(0w,2)" for name in ["and", "or", "xor", "lshift", "rshift"]),
    *(f"{name}(-2.5)" for name in ["abs", "sign", "square", "trunc", "ceil", "floor", "round"]),
    "acosh(0w)",
    "+(0c,0d)",
]


def test_every_function_gives_what_ncnn_gives(tmp_path):
    for formula in FORMULAS:
        size = f"+({formula},1500)"
        path = write_model(tmp_path, "Input x 0 1 x", f'Interp i 1 1 x y 0=1 9="{size},1"')
        (y,) = run_ncnn(path, {"x": normal(2, 3, 7)}, ["y"])
        assert expressions.evaluate(size, [{"c": 2, "d": 1, "h": 3, "w": 7}]) == [y.shape[-1]], size


@pytest.mark.parametrize("formula", ["//(0w,0)", "/(0w,0)", "log(-1)", "1w"])
def test_an_expression_without_a_value_is_an_error(tmp_path, formula):
    net = jaxnn.load(write_model(tmp_path, "Input x 0 1 x", f'Reshape r 1 1 x y 6="{formula}"'))
    with pytest.raises(jaxnn.Error, match=r"layer 'r'.*(cannot evaluate|too few inputs)"):
        net(normal(4))
