"""The search: solve, bound, rerank, simulate."""
