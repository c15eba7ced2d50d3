"""The reader gives the same on each Python release."""

import pytest

from safetrain.introspection import bytecode


def code_of(body):
    namespace = {}
    exec(f"def function(self, x):\n    {body}", namespace)
    return namespace["function"].__code__


def spelled(load):
    return load.root + "".join(f".{key}" if kind == "attribute" else f"[{key!r}]" for kind, key in load.links)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return self.encoder(x)", ["self.encoder", "x"]),
        ("return config['loss'].terms[0]", ["config['loss'].terms[0]"]),
        ("return b + a + b", ["b", "a"]),
        ("return table[x].rate", ["table", "x"]),
        ("return rates[990:], rates[1:5:2]", ["rates"]),
        ("y = self.a; return x, y.b", ["self.a", "x", "y.b"]),
        ("return first, lambda own: own.a + self.b + last", ["first", "self.b", "last"]),
        ("return tf.numpy_function(world.move, [x], dtype)", ["tf.numpy_function", "x", "dtype"]),
    ],
)
def test_loads_come_in_order_with_their_constant_links(body, expected):
    # From Python 3.13 on, making a closure loads its variables by their bare names too.
    loads = [spelled(load) for load in bytecode.loads_in(code_of(body))]
    assert [each for each in loads if each != "self"] == expected


@pytest.mark.parametrize(
    ("body", "names", "global_names"),
    [
        ("return np.sum(self.rate)", {"np", "sum", "rate"}, {"np"}),
        ("global count; count = x", {"count"}, {"count"}),
        ("return [scale * each.size for each in x]", {"scale", "size"}, {"scale"}),
        ("return lambda: lambda: deep.down", {"deep", "down"}, {"deep"}),
    ],
)
def test_names_include_those_of_inner_code(body, names, global_names):
    assert set(bytecode.names_in(code := code_of(body))) == names
    assert set(bytecode.globals_in(code)) == global_names


@pytest.mark.parametrize("body", ["return x[3:]", "return x[::2]", "return x[1], self.a(x, k=2)", "return self, x"])
def test_the_effects_on_the_stack_leave_one_value_to_return(body):
    *before, last = bytecode.instructions(code_of(body))
    assert (last.name, sum(op.effect for op in before)) == ("RETURN_VALUE", 1)
