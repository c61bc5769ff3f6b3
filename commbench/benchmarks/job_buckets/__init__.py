"""The bucket sizes of a user's own DDP job: predicted from its traces, or timed inside it."""
