"""Writes reference.md from the docstrings: python docs/reference.py"""

import importlib
import inspect
import re
from pathlib import Path

MODULES = (
    "seqweave",
    "seqweave.recurrent",
    "seqweave.integrations.diffusers",
    "seqweave.integrations.transformers",
)
PAGE = Path(__file__).with_suffix(".md")


def _call(name: str, function: object) -> str:
    """Without annotations, which name private aliases."""
    signature = inspect.signature(function)
    kept = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return name + str(signature.replace(parameters=kept, return_annotation=signature.empty))


def _entry(name: str, value: object) -> str:
    has_arguments = inspect.isfunction(value) or not issubclass(value, Exception)
    lines = [_call(name, value) if has_arguments else name, "", inspect.getdoc(value)]
    for member, method in vars(value).items() if inspect.isclass(value) else ():
        if inspect.isfunction(method) and method.__doc__ and not member.startswith("_"):
            lines += ["", _call(f"{name}.{member}", method), f"    {inspect.getdoc(method)}"]
    text = re.sub(r"<factory>", "...", "\n".join(lines))
    return f"### {name}\n\n```text\n{text}\n```\n"


def render() -> str:
    parts = ["# API reference\n\nMade from the docstrings by `python docs/reference.py`.\n"]
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## {module.__name__}\n")
        values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        parts += [_entry(name, x) for name, x in values.items() if callable(x) and x.__doc__]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
