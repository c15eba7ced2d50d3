"""Programs in the styles of common tutorials give Keras's results under `patch()`, and none falls back."""

import pytest

import safetrain
from tests.libraries import tutorials
from tests.zoo import assert_close, reseed


@pytest.mark.parametrize("program", tutorials.PROGRAMS, ids=lambda program: program.__name__)
def test_a_program_gives_the_results_of_keras(program, capsys):
    reseed()
    with safetrain.patch():
        ours = program(1)
    assert "own loop" not in capsys.readouterr().err
    reseed()
    assert_close(ours, program(1), tolerance=1e-3)
