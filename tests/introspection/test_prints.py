"""A function's listing leaves out its prints, and nothing else."""

import pytest

from safetrain.introspection.bytecode import listing, without_prints


def of(body, **options):
    exec("def hook(self, epoch, logs):\n    " + body.replace("\n", "\n    "), namespace := {})
    return listing(without_prints(namespace["hook"].__code__, **options))


PLAIN = "rate = self.rate * 2\nself.set(rate)"


@pytest.mark.parametrize(
    "body",
    [
        "print(epoch)\nrate = self.rate * 2\nself.set(rate)",
        "doubled = self.rate * 2\nlog.info('%s', float(doubled))\nself.set(doubled)",
        f"{PLAIN}\nif self.verbose > 0 and epoch % 2:\n    print(f'{{logs.get(0):.2f}}', end='')",
        f"if self.verbose:\n    print(1)\nelse:\n    tf.print(2)\n{PLAIN}",
    ],
)
def test_prints_and_the_names_of_locals_leave_no_mark(body):
    assert of(body) == of(PLAIN)


@pytest.mark.parametrize(
    "body",
    [
        f"print(self.step())\n{PLAIN}",
        f"print(epoch, file=self.log)\n{PLAIN}",
        f"if epoch:\n    return\n{PLAIN}",
        f"if self.step():\n    print(1)\n{PLAIN}",
        f"if epoch:\n    raise Stop()\n{PLAIN}",
        "rate = self.rate * 2\nif rate:\n    self.set(rate)",
        "rate = self.rate * 2\nself.set(epoch)",
        "rate = self.rate * 2\nself.set(to=rate)",
    ],
)
def test_all_else_does(body):
    assert of(body) != of(PLAIN)


def test_a_check_that_only_ends_the_run_goes_on_request():
    checked = (
        f"assert epoch < 9\nif logs['loss'] > 1:\n    os.kill(os.getpid(), 9)\n{PLAIN}\nif epoch:\n    raise Stop(1)"
    )
    assert of(checked, and_exits=True) == of(PLAIN)
