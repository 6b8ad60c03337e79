"""Kernels for CPUs, as vector code that LLVM compiles. docs/scan.md explains the design."""
