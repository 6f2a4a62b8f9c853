"""The lifecycle of a job: planning, uploading, starting, following and controlling it."""
