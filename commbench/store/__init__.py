"""Results on disk: Parquet files, and the journals of runs that have not ended."""
