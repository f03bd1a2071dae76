"""The checksum and the search for bytes give the same in every form that this processor has."""

import os
import random
import subprocess

from harness import CHECKOUT


def pg_config(option):
    return subprocess.check_output([os.environ.get("PG_CONFIG", "pg_config"), option], text=True).strip()


def test_vector_forms_equal_the_portable_ones(tmp_path):
    seed = int(os.environ.get("MQSTORE_SEED", random.randrange(2**31)))
    print(f"seed {seed}")
    subprocess.run(["cc", "-O2", "-fno-strict-aliasing", "-D_GNU_SOURCE", f"-I{CHECKOUT}/src",
                    "-isystem", pg_config("--includedir-server"), "-idirafter", CHECKOUT / "tools/include",
                    CHECKOUT / "test/core/vector_forms.c", f"-L{pg_config('--pkglibdir')}",
                    f"-L{pg_config('--libdir')}", "-lpgport", "-o", tmp_path / "forms"], check=True)

    wrong_crcs, wrong_finds, percent_found = map(int, subprocess.check_output([tmp_path / "forms", str(seed)]).split())

    assert (wrong_crcs, wrong_finds) == (0, 0)
    assert 20 < percent_found < 90
