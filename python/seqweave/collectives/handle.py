"""A collective in flight."""

from collections.abc import Callable

import torch
from torch import Tensor

from seqweave_ops import backend


class Handle:
    """What an async collective returns. Its input must not be written before `wait()`.

    It may be waited for twice, or dropped.
    """

    __slots__ = ("_output", "_stream", "_then", "_transfer")

    def __init__(
        self,
        output: Tensor,
        transfer: "backend.Transfer | Several | None" = None,
        then: Callable[[], object] | None = None,
    ) -> None:
        """`output` is whole once `transfer` has arrived and `then` has put it in place."""
        self._output = output
        self._transfer = transfer
        self._then = then
        self._stream: torch.Stream | None = None

    def wait(self) -> Tensor:
        """Give the result, safe to read on the current stream. Gradients flow through it."""
        output = self._output
        if not output.is_cpu and (self._transfer is not None or self._stream is not None):
            current = torch.accelerator.current_stream(output.device)
            output.record_stream(current)
            if self._stream is None:
                self._stream = current
            elif current != self._stream:
                current.wait_stream(self._stream)
        return self._finish()

    def is_completed(self) -> bool:
        """Say, without blocking, whether the data has arrived."""
        return self._transfer is None or self._transfer.is_completed()

    def _finish(self) -> Tensor:
        """`wait` for a caller that has not left the stream on which it started."""
        if self._transfer is not None:
            self._transfer.wait()
            if self._then is not None:
                if self._output.is_inference() and not torch.is_inference_mode_enabled():
                    with torch.inference_mode():  # Only there can the output be written.
                        self._then()
                else:
                    self._then()
            self._transfer = self._then = None
        return self._output


class Several:
    """Transfers that are waited for as one."""

    def __init__(self, transfers: list[backend.Transfer]) -> None:
        self._transfers = transfers

    def wait(self) -> None:
        for transfer in self._transfers:
            transfer.wait()

    def is_completed(self) -> bool:
        return all(transfer.is_completed() for transfer in self._transfers)
