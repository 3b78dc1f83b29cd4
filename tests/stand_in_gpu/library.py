"""The preloaded library's own functions."""

import contextlib
import ctypes

import torch

_process = ctypes.CDLL(None)


def is_loaded():
    return hasattr(_process, "stand_in_start")


def start_recording():
    _process.stand_in_start()


def stop_recording():
    _process.stand_in_stop.restype = ctypes.c_char_p
    return _process.stand_in_stop().decode()


def launch(name):
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    _process.stand_in_launch(name.encode(), stream)


@contextlib.contextmanager
def reading_as(byte):
    """Every byte that the host reads from the device is `byte`, where otherwise it is 0."""
    _process.stand_in_read_as(byte)
    try:
        yield
    finally:
        _process.stand_in_read_as(0)
