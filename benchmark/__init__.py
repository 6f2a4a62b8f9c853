"""The benchmark behind docs/explanation/performance.md. Run it with scripts/benchmark."""
