"""Exact integer arithmetic, as the runtimes' quantised kernels do it."""
