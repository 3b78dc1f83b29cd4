"""Optimiser steps on 2 data x 2 sequence ranks give one process's weights."""

import pytest
import torch

from examples import train


def weight_error(group, wrap):
    return train.weight_error(group, torch.device("cpu"), wrap)


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_three_steps_with_uneven_shards_and_masked_labels(ranks, wrap):
    assert all(error < 1e-12 for error in ranks(4).run(weight_error, wrap))
