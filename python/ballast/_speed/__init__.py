"""Times Ballast beside its peer, DDP, for `ballast selftest --speed` and the benchmarks."""
