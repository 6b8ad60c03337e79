"""The fused scan for Hopper GPUs, in Pallas Mosaic GPU. docs/scan.md explains the design."""
