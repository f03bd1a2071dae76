"""The benchmark behind `make bench`; benchmark.md describes its method."""
