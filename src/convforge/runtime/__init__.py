"""Devices, compiling, launching and timing: all that depends on the driver or on Triton's version."""
