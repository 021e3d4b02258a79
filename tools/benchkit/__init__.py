"""The benchmark behind tools/bench. See docs/dev/benchmark.md."""
