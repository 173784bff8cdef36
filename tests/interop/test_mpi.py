import os
import subprocess
import sys
from pathlib import Path

import pytest

MPIEXEC = Path(sys.executable).with_name("mpiexec")
LOCAL = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "MPIEXEC_TIMEOUT": "100"}


@pytest.mark.skipif(not MPIEXEC.exists(), reason="it needs the mpich and mpi4py packages of the dev extra")
@pytest.mark.slow
def test_two_processes_with_two_gpus_each():
    program = [sys.executable, "-m", "mpi4py", "-m", "tests.interop.mpi_program"]
    result = subprocess.run(
        [MPIEXEC, "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", "2", *program],
        cwd=Path(__file__).parents[2],
        env=os.environ | LOCAL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "finished: [0, 1]" in result.stdout
