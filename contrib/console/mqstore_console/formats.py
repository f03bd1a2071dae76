"""Values as people read them. Everything here returns plain text, which the templates escape."""

import json
import re
from datetime import datetime, timedelta
from typing import Optional

NOTHING = "–"
MAX_INDENT = 20
JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[][{},:]|[^][{},:\s]+')


def number(value: Optional[int]) -> str:
    return NOTHING if value is None else f"{value:,}"


def count(value: int, noun: str) -> str:
    return f"{value:,} {noun}{'' if value == 1 else 's'}"


def size(value: Optional[float]) -> str:
    if value is None:
        return NOTHING
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if value < 1024 or unit == "TB":
            break
        value /= 1024
    return f"{value:.1f} {unit}" if value < 10 and unit != "B" else f"{value:,.0f} {unit}"


def duration(value: Optional[timedelta]) -> str:
    """Rounded to a unit of which there are at least two."""
    if value is None:
        return NOTHING
    seconds = max(value.total_seconds(), 0)
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds // 1:.0f} s"


def moment(value: Optional[datetime], timespec: str = "seconds") -> str:
    return NOTHING if value is None else value.replace(tzinfo=None).isoformat(" ", timespec)


def relative(value: Optional[datetime], now: datetime) -> str:
    if value is None:
        return NOTHING
    if abs(value - now) < timedelta(seconds=1):
        return "now"
    return f"in {duration(value - now)}" if value > now else f"{duration(now - value)} ago"


def setting(value: object) -> str:
    """Exact, unlike duration()."""
    if isinstance(value, list):
        return ", ".join(map(setting, value)) or NOTHING
    if isinstance(value, timedelta):
        for unit, length in (("d", timedelta(days=1)), ("h", timedelta(hours=1)), ("min", timedelta(minutes=1))):
            if value and not value % length:
                return f"{value // length}\xa0{unit}"
        return f"{value.total_seconds():.15g}\xa0s"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return NOTHING if value is None else str(value)


def text(content: Optional[bytes]) -> str:
    return (content or b"").decode(errors="replace")


def hex_dump(content: bytes) -> str:
    lines = []
    for start in range(0, len(content), 16):
        line = content[start:start + 16]
        letters = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in line)
        lines.append(f"{start:06x}  {line.hex(' '):47}  {letters}")
    return "\n".join(lines)


def json_tokens(source: str) -> Optional[list[tuple[str, str]]]:
    """Indented JSON as pairs of a kind and a text, or None if it is not JSON.

    Only white space changes. Parsing it and writing it again would round numbers and drop repeated keys.
    """
    try:
        json.loads(source, parse_int=str, parse_float=str, parse_constant=int)
    except (ValueError, RecursionError):
        return None
    tokens = JSON_TOKEN.findall(source)
    result = []
    depth = 0
    for token, following in zip(tokens, [*tokens[1:], ""]):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        newline = "\n" + "  " * min(depth, MAX_INDENT)
        if token in ("{", "[", ","):
            result.append(("", token + newline))
        elif token in ("}", "]"):
            result.append(("", newline + token))
        elif token == ":":
            result.append(("", ": "))
        elif token[0] in "{[":
            result.append(("", token[0] + token[-1]))
        elif token[0] == '"':
            result.append(("name" if following == ":" else "string", token))
        else:
            result.append(("literal", token))
    return result
