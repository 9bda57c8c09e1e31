"""Seeded random calls, and the trial of one. `convforge selftest` and the tests share these."""
