"""The checksum and the search for bytes give the same in every form that this processor has."""

import os
import random
import subprocess

from harness import CHECKOUT, server_config


def test_vector_forms_equal_the_portable_ones(tmp_path):
    seed = int(os.environ.get("MQSTORE_SEED", random.randrange(2**31)))
    print(f"seed {seed}")
    subprocess.run(["cc", "-O2", "-fno-strict-aliasing", "-D_GNU_SOURCE", f"-I{CHECKOUT}/src",
                    "-isystem", server_config("--includedir-server"), "-idirafter", CHECKOUT / "tools/include",
                    CHECKOUT / "test/core/vector_forms.c", f"-L{server_config('--pkglibdir')}",
                    f"-L{server_config('--libdir')}", "-lpgport", "-o", tmp_path / "forms"], check=True)

    wrong_crcs, wrong_finds, percent_found = map(int, subprocess.check_output([tmp_path / "forms", str(seed)]).split())

    assert (wrong_crcs, wrong_finds) == (0, 0)
    assert 20 < percent_found < 90
