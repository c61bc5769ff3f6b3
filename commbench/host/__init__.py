"""What a machine has, and how a job's ranks share it. Nothing here imports torch."""
