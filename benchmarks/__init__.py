"""Benchmarks of nbmilter and of other filters. See docs/performance.md."""
