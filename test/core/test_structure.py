"""The linter that keeps the source's dependencies going one way."""

import subprocess
import sys

import pytest

from harness import CHECKOUT

SOUND = {
    "mqstore.c": '#include "api/top.h"\nint entry(void) { return top(); }',
    "settings.h": "extern int setting;",
    "settings.c": '#include "settings.h"\nint setting;',
    "api/top.h": "extern int top(void);",
    "api/top.c": '#include "api/top.h"\n#include "log/a.h"\nint top(void) { return a(); }',
    "log/a.h": "extern int a(void);",
    "log/a.c": '#include "log/a.h"\n#include "log/b.h"\nint a(void) { return b(); }',
    "log/b.h": "extern int b(void);",
    "log/b.c": '#include "log/b.h"\n#include "log/c.h"\nint b(void) { return c(); }',
    "log/c.h": "extern int c(void);",
    "log/c.c": '#include "log/c.h"\n#include "settings.h"\nint c(void) { return setting; }',
}


@pytest.fixture
def findings(tmp_path):
    """findings({file: text to append}) gives the linter's lines for the sound tree with those changes."""
    def check(additions):
        for name in {*SOUND, *additions}:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"{SOUND.get(name, '')}\n{additions.get(name, '')}\n")
        for source in tmp_path.rglob("*.c"):
            subprocess.run(["cc", "-c", "-I", tmp_path, source], cwd=source.parent, check=True)
        result = subprocess.run([sys.executable, CHECKOUT / "tools/structure.py", tmp_path, tmp_path],
                                capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (1 if result.stdout else 0, "")
        return [line.strip() for line in result.stdout.splitlines()]
    return check


def test_a_sound_tree_passes_whatever_its_comments_macros_and_bodies_name(findings):
    assert findings({"log/b.h": """
        /* extern int a(void); */
        #define CALL_C() \\
            c();
        typedef struct Pair { int a; int (*top)(void); } Pair;
        extern int unrelated(int a, int top);
    """, "log/b.c": 'static int a(void) { const char *text = "}; int top(void);"; return c() + *text; }'}) == []


def test_a_circle_of_calls(findings):
    assert findings({"log/c.c": '#include "log/a.h"\nint again(void) { return a(); }'}) == [
        "a circle:", "log/a.c uses b of log/b.c", "log/b.c uses c of log/c.c", "log/c.c uses a of log/a.c"]


def test_a_circle_that_no_include_shows(findings):
    assert findings({"log/c.c": "int again(void) { extern int b(void); return b(); }"}) == [
        "a circle:", "log/b.c uses c of log/c.c", "log/c.c uses b of log/b.c"]


def test_a_circle_of_includes(findings):
    assert findings({"log/c.h": '#include "types.h"', "log/types.h": '#include "log/b.h"'}) == [
        "a circle:", "log/b.c uses c of log/c.c", "log/c.h includes log/types.h", "log/types.h includes log/b.h"]


def test_an_include_that_points_up(findings):
    assert findings({"store/file.h": '#include "log/a.h"', "fault.h": '#include "api/top.h"'}) == [
        "up the layers: fault.h includes api/top.h", "up the layers: store/file.h includes log/a.h"]


def test_a_folder_must_be_given_its_place(findings):
    assert findings({"extra/x.h": '#include "log/a.h"'}) == [
        "extra/ has no place among the LAYERS of tools/structure.py"]


def test_declarations_in_another_files_header(findings):
    assert findings({"log/a.h": "extern int\nb(void);\nint c(void);\nextern int setting;"}) == [
        "log/a.h declares b, which belongs in log/b.h",
        "log/a.h declares c, which belongs in log/c.h",
        "log/a.h declares setting, which belongs in settings.h"]
