"""The steps of a user's own job, as a profiler traced them: a row per rank."""
