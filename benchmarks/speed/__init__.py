"""Speed and memory on a CPU, beside findsylls 3.3.0. docs/benchmarks.md has the figures."""
