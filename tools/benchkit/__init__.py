"""The benchmark behind tools/bench. See docs/performance.md."""
