"""The code that runs in each rank. Only this and the benchmarks' workloads import torch."""
