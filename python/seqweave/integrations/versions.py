"""The versions of other libraries that seqweave was tested with. It uses private names of each."""

import sys
import warnings

TESTED = {"diffusers": "0.44", "transformers": "5.27", "trl": "1.21"}


class UntestedVersionWarning(UserWarning):
    """A library's version is not one that seqweave was tested with."""


def warn_if_untested(library: str) -> None:
    version = getattr(sys.modules.get(library), "__version__", None)
    if version is not None and not f"{version}.".startswith(f"{TESTED[library]}."):
        warnings.warn(
            f"seqweave was tested with {library} {TESTED[library]}, but this is {version}. If "
            f'anything fails, run: pip install "{library}=={TESTED[library]}.*"',
            UntestedVersionWarning,
            stacklevel=3,
        )
