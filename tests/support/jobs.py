"""Access to the connection behind a `rayjob.Job` or `rayjob.Cluster`, which the API hides."""


def get_dashboard(job_or_cluster):
    return job_or_cluster._dashboard


def get_job_record(job):
    return get_dashboard(job).get_job(job.id)
