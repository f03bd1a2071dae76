"""Usage: structure.py SOURCES OBJECTS

Checks that the source's dependencies go one way. OBJECTS holds x.o for each x.c under SOURCES.

A unit is a source file with the header of the same name. Units may form no circle, by their includes
or by the symbols that they use; none may depend on a layer above its own; and what a unit defines is
declared by that unit alone.
"""

import collections
import re
import subprocess
import sys
from pathlib import Path
from typing import Iterator, NamedTuple, Optional

# The top-level folders, from the top layer. One that does not exist is ignored.
LAYERS = ["handler", "api", "dump", "schema", "datum", "backend",
          "worker", "pending", "log", "shared", "group", "shmem", "store"]

# Outside the folders, this unit is above them all. The others there stand beside the lowest.
ENTRY = "mqstore"

COMMENT_OR_LITERAL = re.compile(r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.S)
DIRECTIVE = re.compile(r"^\s*#(?:.*\\\n)*.*", re.M)
INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.M)
INNERMOST_BRACES = re.compile(r"\{[^{}]*\}")
DECLARED_NAME = re.compile(r"(\w+)\s*(?:[(\[=]|$)")


class Dependency(NamedTuple):
    user: str
    used: str
    reason: str


def unit_of(file: Path) -> str:
    return str(file.with_suffix(""))


def depth(unit: str) -> Optional[int]:
    """Larger is lower. None for a folder that LAYERS lacks."""
    folder, slash, _ = unit.partition("/")
    if not slash:
        return -1 if unit == ENTRY else len(LAYERS) - 1
    return LAYERS.index(folder) if folder in LAYERS else None


def symbols(object_file: Path, kind: str) -> list[str]:
    return subprocess.check_output(["nm", "--extern-only", "--just-symbols", kind, object_file], text=True).split()


def declared_names(text: str) -> Iterator[str]:
    """What a file declares or defines at its top level, with external linkage."""
    text = DIRECTIVE.sub("", COMMENT_OR_LITERAL.sub(" ", text))
    removed = 1
    while removed:
        text, removed = INNERMOST_BRACES.subn(";", text)
    for statement in text.split(";"):
        words = statement.split()
        name = DECLARED_NAME.search(re.sub(r"\bpg_attribute_\w+\([^()]*\)", "", statement).strip())
        if name and len(words) > 1 and words[0] not in ("static", "typedef", "struct", "enum", "union"):
            yield name[1]


class Tree:
    def __init__(self, sources: Path, objects: Path):
        self.texts = {path.relative_to(sources): path.read_text() for path in sorted(sources.rglob("*.[ch]"))}
        self.objects = {file: objects / file.with_suffix(".o") for file in self.texts if file.suffix == ".c"}
        self.definers = {symbol: file for file, path in self.objects.items()
                         for symbol in symbols(path, "--defined-only")}

    def includes(self) -> Iterator[Dependency]:
        for file, text in self.texts.items():
            for name in INCLUDE.findall(text):
                for header in {file.parent / name, Path(name)} & self.texts.keys():
                    yield Dependency(unit_of(file), unit_of(header), f"{file} includes {header}")

    def references(self) -> Iterator[Dependency]:
        for file, path in self.objects.items():
            for symbol in symbols(path, "--undefined-only"):
                if definer := self.definers.get(symbol):
                    yield Dependency(unit_of(file), unit_of(definer), f"{file} uses {symbol} of {definer}")

    def dependencies(self) -> list[Dependency]:
        """One for each pair of units."""
        pairs: dict[tuple[str, str], Dependency] = {}
        for dependency in [*self.references(), *self.includes()]:
            if dependency.user != dependency.used:
                pairs.setdefault((dependency.user, dependency.used), dependency)
        return list(pairs.values())


def shortest_circle(start: str, uses: dict[str, list[Dependency]]) -> list[Dependency]:
    ways = collections.deque([dependency] for dependency in uses[start])
    seen = set()
    while ways:
        way = ways.popleft()
        end = way[-1].used
        if end == start:
            return way
        if end not in seen:
            seen.add(end)
            ways.extend([*way, dependency] for dependency in uses[end])
    return []


def circles(dependencies: list[Dependency]) -> Iterator[str]:
    """Enough circles to name every unit that is in one, the shortest first."""
    uses = collections.defaultdict(list)
    for dependency in dependencies:
        uses[dependency.user].append(dependency)
    named: set[str] = set()
    for circle in sorted((shortest_circle(unit, uses) for unit in sorted(uses)), key=len):
        if circle and circle[0].user not in named:
            named.update(step.user for step in circle)
            yield "a circle:" + "".join(f"\n    {step.reason}" for step in circle)


def upward(dependencies: list[Dependency]) -> Iterator[str]:
    for user, used, reason in dependencies:
        lower, upper = depth(user), depth(used)
        if lower is not None and upper is not None and upper < lower:
            yield f"up the layers: {reason}"


def unknown_folders(tree: Tree) -> Iterator[str]:
    for folder in sorted({file.parts[0] for file in tree.texts if depth(unit_of(file)) is None}):
        yield f"{folder}/ has no place among the LAYERS of tools/structure.py"


def strays(tree: Tree) -> Iterator[str]:
    for file, text in tree.texts.items():
        for name in declared_names(text):
            definer = tree.definers.get(name)
            if definer and unit_of(definer) != unit_of(file):
                yield f"{file} declares {name}, which belongs in {definer.with_suffix('.h')}"


def main(sources: str, objects: str) -> int:
    tree = Tree(Path(sources), Path(objects))
    dependencies = tree.dependencies()
    findings = [*unknown_folders(tree), *upward(dependencies), *strays(tree), *circles(dependencies)]
    for finding in findings:
        print(finding)
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
