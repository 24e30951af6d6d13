"""The benchmarks. Each function under `@case` is one that scripts/bench runs by its name."""
