"""python -m benchmarks NAME [ARGUMENTS], which is also python -m benchmarks.NAME [ARGUMENTS]."""

import ast
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).parent


def summaries() -> dict[str, str]:
    """The first line of each benchmark's docstring. They are not imported: some need extras."""
    found = {}
    for path in sorted([*HERE.glob("[a-z]*.py"), *HERE.glob("*/__main__.py")]):
        if '__name__ == "__main__"' in (source := path.read_text(encoding="utf-8")):
            name = path.stem if path.parent == HERE else path.parent.name
            found[name] = (ast.get_docstring(ast.parse(source)) or "").splitlines()[0]
    return found


if __name__ == "__main__":
    known = summaries()
    if len(sys.argv) < 2 or sys.argv[1] not in known:
        print(__doc__, "", *(f"{name:16}{text}" for name, text in known.items()), sep="\n")
        sys.exit(0 if sys.argv[1:] in ([], ["-h"], ["--help"]) else 2)
    runpy.run_module(f"benchmarks.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)
