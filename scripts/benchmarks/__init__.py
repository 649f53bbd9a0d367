"""The benchmarks. Each module without a leading underscore defines the `command` of that name."""
