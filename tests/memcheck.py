"""What compute-sanitizer does on a GPU, for Triton's interpreter: no access may leave the memory of a call."""

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder

from convforge.runtime import launchers


def watch_memory(monkeypatch):
    """Each launch names its buffers first. Returns a list that counts the accesses."""
    buffers, accesses = set(), []
    element_at, arguments = launchers._element_at, launchers._triton_arguments

    def begin(*args):
        buffers.clear()
        return arguments(*args)

    def record(tensor, pointer):
        storage, first = tensor.untyped_storage(), element_at(tensor, pointer)
        assert first.data_ptr() % pointer.alignment == 0, "a pointer is not as aligned as its kernel was told"
        buffers.add((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        return first

    def checked(access, mask_at):
        def run(builder, pointers, *rest):
            addresses, mask = np.broadcast_arrays(pointers.data, rest[mask_at].data)
            addresses = addresses[mask.astype(bool)]
            inside = np.any([(start <= addresses) & (addresses < end) for start, end in buffers], 0)
            assert inside.all(), f"{access.__name__} leaves the call's memory"
            accesses.append(addresses.size)
            return access(builder, pointers, *rest)

        return run

    monkeypatch.setattr(launchers, "_triton_arguments", begin)
    monkeypatch.setattr(launchers, "_element_at", record)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked(InterpreterBuilder.create_masked_load, 0))
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked(InterpreterBuilder.create_masked_store, 1))
    return accesses
