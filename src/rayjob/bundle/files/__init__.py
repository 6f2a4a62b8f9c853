"""Selects, filters and packs the files of the job's working directory."""
