"""A model round the decoder whose head is not a language model's."""

from functools import partial
from typing import Any

from seqweave.integrations.patching import holding
from seqweave.integrations.transformers.decoder import Decoder
from seqweave.integrations.transformers.origin import origins_of_head
from seqweave.integrations.transformers.padding import Read, read_by_classifier
from seqweave.integrations.transformers.patch import Inputs, Whole
from seqweave.torch_private import uncompiled


class Classifier(Whole):
    """Tells the decoder which tokens it reads. Any other caller may read them all."""

    def __init__(self, module: Any, decoder: Decoder) -> None:
        super().__init__(module, decoder.split)
        self._decoder = decoder
        decoder.read_by_caller = partial(_these, None)

    def run(self, inputs: Inputs) -> Any:
        with holding(self._decoder, "read_by_caller", partial(_these, self._read(inputs))):
            return super().run(inputs)

    @uncompiled
    def _read(self, inputs: Inputs) -> Read:
        head = origins_of_head(self.module, self.original, self._decoder.module)
        return read_by_classifier(self.module, head, inputs)


def _these(read: Read, _: Inputs) -> Read:
    return read
