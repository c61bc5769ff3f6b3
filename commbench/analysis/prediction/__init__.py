"""From a cluster's description and measured collectives to the time of a training step."""
