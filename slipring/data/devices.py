"""The array library that works on a device."""

from slipring.data.arrays import HOST, Arrays


def arrays_on(device: str) -> Arrays:
    """The `Arrays` of a device: numpy's for "cpu", and torch's for any other, as "cpu:0"."""
    if device == "cpu":
        return HOST
    from slipring.data.tensor_arrays import TensorArrays

    return TensorArrays(device)
