"""A census reads the variables of running functions, and leaves them as they were."""

import weakref

from safetrain.leaks.census import take_census
from safetrain.leaks.sites import LineTracer


def census():
    take_census(None, (), None, skip=())


def test_a_programs_own_locals_dict_keeps_its_items():
    def train(rate):
        config = locals()
        census()
        return config["rate"]

    assert train(0.1) == 0.1


def test_a_census_that_interrupts_the_line_tracer_unbinds_no_variable():
    class Interrupted(LineTracer):
        def _attribute_change(self):  # the doctor's signal handler can run anywhere, also here
            census()

    def step(rate):
        return rate

    tracer = Interrupted()
    tracer.start(outside_heap=False)
    try:
        result = step(0.1)
    finally:
        tracer.stop()
    assert result == 0.1


def test_a_census_keeps_no_variable_of_a_running_function_alive():
    def train():
        batch = set()
        alive = weakref.ref(batch)
        census()
        del batch
        return alive()

    assert train() is None
