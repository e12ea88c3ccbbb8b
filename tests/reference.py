"""Make docs/api.md from the docstrings: `make reference`. It reads the source, and runs none."""

import re
import textwrap
from pathlib import Path

import griffe

import fedahp_plugins

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
INTRODUCTION = """# API reference

Made from the docstrings by `make reference`. [Options](options.md) has the fields of `Config`, and
[Hooks](hooks.md) those of the values that plugins get.
"""


def signature(name, function):
    parts, kinds = [], griffe.ParameterKind
    for parameter in function.parameters:
        if parameter.kind == kinds.keyword_only and not any(p.startswith("*") for p in parts):
            parts.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        default = "" if stars or parameter.default is None else f"={parameter.default}"
        parts.append(f"{stars}{parameter.name}{default}")
    arguments = ", ".join(part for part in parts if part not in ("self", "cls"))
    returns = "" if str(function.returns) == "None" else f" -> {function.returns}"
    return f"{name}({arguments}){returns}"


def paragraphs(found):
    return found.docstring.value if found.docstring else ""


def section(name, found):
    called = found.members.get("__init__") if found.is_class else found
    lines = [f"### `{name}`"]
    if called and called.is_function and "dataclass" not in found.labels:
        indents = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
        lines.append(textwrap.fill(signature(name, called), 100, **indents))
    lines.append(paragraphs(found))
    rows = [
        f"| `{signature(key, member) if member.is_function else key}` | {paragraphs(member)} |"
        for key, member in (found.members.items() if found.is_class else ())
        if not key.startswith("_") and member.docstring  # the others serve our own layers
    ]
    if rows:
        cleaned = [re.sub(r"(?<=\S) \| (?=[^`]*` \|)", r" \\| ", " ".join(r.split())) for r in rows]
        lines.append("\n".join(["| Member | Meaning |", "|---|---|", *cleaned]))
    return "\n\n".join(filter(None, lines))


def page():
    loader, parts = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "adapters"]), [INTRODUCTION]
    for package in "fedahp_plugins", "fedahp_loop", "fedahp_flower", "fedahp_fedml":
        module = loader.load(package)
        names = fedahp_plugins.__all__ if package == "fedahp_plugins" else module.exports
        parts.append(f"## `{package}`\n")
        for name in sorted(map(str, names), key=str.lower):
            parts.append(section(name, module[name].final_target) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
