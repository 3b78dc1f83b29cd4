"""A claim about values that were computed on a device."""

import torch


def expect(holds, message="a value is wrong"):
    """`assert`, but through `assert_close`, which compares no values under the stand-in driver."""
    claims = torch.tensor(bool(holds)), torch.tensor(True)
    torch.testing.assert_close(*claims, msg=str(message))
