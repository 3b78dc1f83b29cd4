"""Fixed choices of `chunks=`, as they are named in tables and on the command line."""

import argparse
import ast
from dataclasses import fields

from benchmarks.arguments import positive
from seqweave import Pipeline

Choice = int | Pipeline


def label(choice: Choice) -> str:
    if isinstance(choice, int):
        return f"chunks={choice}"
    values = ((f, getattr(choice, f.name)) for f in fields(choice))
    return f"Pipeline({','.join(f'{f.name}={x}' for f, x in values if x != f.default)})"


def parse(text: str) -> Choice:
    """A depth, or a Pipeline's fields with or without the `Pipeline()` that `label` puts round."""
    if text.isdigit():
        return positive(text)
    pairs = text.removeprefix("Pipeline(").removesuffix(")").split(",")
    try:
        given = (pair.partition("=") for pair in pairs if pair)
        return Pipeline(**{name.strip(): ast.literal_eval(value) for name, _, value in given})
    except (SyntaxError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither a depth nor like row_groups=2,chunks=4: {error}"
        ) from None
