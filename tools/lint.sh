#!/bin/bash
# Usage: lint.sh [LINTER...]
#
# Runs those linters, or all, also after one has failed. Called by `make lint`.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

pg_config=${PG_CONFIG:-pg_config}
flags=(-Isrc -isystem "$("$pg_config" --includedir-server)" -isystem "$("$pg_config" --includedir)"
    -idirafter tools/include -D_GNU_SOURCE "-DMQ_VERSION=\"$MQ_VERSION\"")
checked=(-DUSE_ASSERT_CHECKING -DMQ_FAULT_POINTS)
failed=()

files() {
    git ls-files -z --cached --others --exclude-standard -- "$@"
}

# Optimised, since some warnings come from the optimiser.
compile() {
    files 'src/*.c' | xargs -0 -r -n 1 -P "$(nproc)" cc -c -o /dev/null -O2 -fno-strict-aliasing -fwrapv \
        -Wall -Wextra -Werror -Wmissing-prototypes -Wvla "${flags[@]}" "$@"
}

lint_compiler() {
    compile && compile "${checked[@]}"
}

# Not optimised, so that no reference is lost.
lint_structure() (
    objects=$(mktemp -d)
    trap 'rm -rf "$objects"' EXIT
    find src -type d -printf "$objects/%p\0" | xargs -0 mkdir -p
    files 'src/*.c' | sed -z 's/\.c$//' |
        xargs -0 -r -I{} -P "$(nproc)" cc -c -o "$objects/{}.o" "${flags[@]}" "${checked[@]}" {}.c &&
        python3 tools/structure.py src "$objects/src"
)

lint_clang_format() {
    files '*.c' '*.h' | xargs -0 -r clang-format --dry-run --Werror
}

lint_clang_tidy() {
    files '*.c' | xargs -0 -r -I{} -P "$(nproc)" \
        clang-tidy --quiet --warnings-as-errors='*' {} -- -fno-caret-diagnostics "${flags[@]}" "${checked[@]}"
}

lint_flake8() {
    files '*.py' | xargs -0 -r flake8
}

lint_mypy() {
    mypy --strict --cache-dir=build/mypy contrib/console/mqstore_console
}

lint_shellcheck() {
    files '*.sh' .ci/run | xargs -0 -r shellcheck
}

git rev-parse --git-dir >/dev/null || exit
[ $# -gt 0 ] || set -- clang_format flake8 mypy shellcheck structure compiler clang_tidy
for linter in "$@"; do
    echo "lint: $linter"
    "lint_$linter" || failed+=("$linter")
done
if [ ${#failed[@]} -gt 0 ]; then
    echo "lint failed: ${failed[*]}" >&2
    exit 1
fi
