"""The solver that stops by itself."""

import numpy as np
import pytest

from examples import conjugate_gradient as cg


def rounds_in_numpy(matrix, b, tolerance):
    r, p, rounds = b, b, 0
    while r @ r > tolerance**2 * (b @ b):
        q = matrix @ p
        r, old = r - (r @ r) / (p @ q) * q, r @ r
        p, rounds = r + (r @ r) / old * p, rounds + 1
    return rounds


def test_it_stops_at_its_tolerance_after_as_many_rounds_as_numpy(gpus):
    line = 2 * np.eye(5) - np.eye(5, k=1) - np.eye(5, k=-1)
    matrix, b = np.kron(line, np.eye(5)) + np.kron(np.eye(5), line), np.random.default_rng(1).normal(size=(5, 5))
    bs = [gpus[0].array(b[:3]), gpus[1].array(b[3:])]
    for tolerance in (2.0, 0.1, 1e-9):
        xs, rounds, again = cg.solve(bs, tolerance, 15)
        assert (rounds.numpy(), again.numpy()) == (rounds_in_numpy(matrix, b.ravel(), tolerance), 0)
    x = np.concatenate([each.numpy() for each in xs])
    np.testing.assert_allclose(x.ravel(), np.linalg.solve(matrix, b.ravel()), atol=1e-8)


@pytest.mark.mock
@pytest.mark.slow
def test_the_program_tells_how_it_ended(capsys):
    options = ["--devices", "mock:gfx1100*2", "--size", "3"]
    assert cg.main(options) == 0 and "Converged in 5 rounds" in capsys.readouterr().out
    assert cg.main([*options, "--at-most", "2"]) == 1 and "bound of 2 rounds" in capsys.readouterr().out
    for mistake, message in [(["--devices", "mock:gfx1100"], "two GPUs"), ([*options, "--at-most", "-1"], "at_most")]:
        assert cg.main(mistake) == 1 and message in capsys.readouterr().err
