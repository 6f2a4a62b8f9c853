"""Resolves `inputs` to particular runs, and checks them before anything is uploaded."""

import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from rayjob import progress
from rayjob.bundle.model import Bundle
from rayjob.cluster.dashboard import Dashboard, JobNotFoundError
from rayjob.config.loader import Config, Request, load_config
from rayjob.errors import ConfigError
from rayjob.job.control import JobFilter, match_partial_id, resolve_jobs
from rayjob.job.plan import Plan, replace_spec
from rayjob.job.pull.listings import select_attempt
from rayjob.job.records import StoredRun, list_all_jobs
from rayjob.job.runs import find_results, find_submitted_job, list_started_runs, read_run_record
from rayjob.progress import escape_unprintable, log
from rayjob.protocol import input_files
from rayjob.protocol.events import Failure
from rayjob.protocol.inputs import InputSpec, RunReference
from rayjob.protocol.job_record import TAG_PREFIX, JobRecord
from rayjob.protocol.queue import QueueSpec
from rayjob.protocol.results import OUTSIDE_PROJECT_PREFIX
from rayjob.protocol.spec import Spec
from rayjob.protocol.uploads import FILES_PREFIX

_MAX_TAG_LENGTH = 5000


@dataclass(frozen=True)
class InputResolver:
    """Finds the jobs that the `inputs` of one submission name."""

    config: Config
    cluster: Dashboard
    bundle: Bundle
    after: Sequence[JobRecord]
    list_recorded_jobs: Callable[[], Iterable[JobRecord]]
    """Lists the history's jobs for this cluster, newest first."""
    original: Spec | None = None
    """For a rerun, the spec of the original, whose inputs it must get."""

    def add_start_files(self, plan: Plan, secret_files: Collection[str]) -> Plan:
        """Return `plan` with its inputs and resumed runs, and a tag that describes them."""
        spec = replace(plan.spec, inputs=self._resolve_inputs(secret_files))
        if self.original:
            point_runs = self.original.queue.resumed_runs if self.original.queue else {}
            queue = QueueSpec(resumed_runs=point_runs) if point_runs else None
            spec = replace(spec, resumed_runs=self.original.resumed_runs, queue=queue)
        lines = [describe_input(each) for each in spec.inputs]
        lines += [f"the results of {run.job_id}" for run in spec.resumed_runs[-1:]]
        description = "\n".join(map(escape_unprintable, lines))[:_MAX_TAG_LENGTH]
        tags = {f"{TAG_PREFIX}inputs": description} if description else {}
        return replace_spec(replace(plan, metadata={**plan.metadata, **tags}), spec)

    def _resolve_inputs(self, secret_files: Collection[str]) -> tuple[InputSpec, ...]:
        """Return the inputs. Those of finished jobs have their run IDs and digests."""
        requested_inputs = list_requested_inputs(self.config)
        if not requested_inputs:
            return ()
        if self.config.settings.uv_run_runtime_env:
            raise ConfigError(
                "`inputs` cannot reach the workers that Ray's uv hook sets up",
                "remove `uv-run-runtime-env`",
            )
        prefix = self.bundle.manifest.workdir
        files = (path for path in self.bundle.entries if path.startswith(FILES_PREFIX))
        existing_paths = {path.removeprefix(FILES_PREFIX) for path in files}
        existing_paths.update(self.bundle.manifest.symlinks)
        for path in [*self.config.settings.links, *secret_files]:
            existing_paths.add(posixpath.normpath(prefix + path))

        inputs = []
        for requested_input in requested_inputs:
            spec, paths = self._check_content(self._resolve_source(requested_input))
            # Without the listing, only a parent of the input's files is known.
            checked_paths = [prefix + path for path in paths or [f"{spec.target.rstrip('/')}/"]]
            _raise_failure(input_files.check_collisions(spec, checked_paths, existing_paths))
            existing_paths.update(prefix + path for path in paths)
            inputs.append(spec)
        return tuple(inputs)

    def _resolve_source(self, spec: InputSpec) -> InputSpec:
        original = self._find_original_input(spec)
        if original and original.source.run_id:
            return original
        job = next((job for job in self.after[::-1] if job.get_tag("job") == spec.query), None)
        if not job and original:
            job = self._find_awaited_job(original)
        source = _refer_to_job(self.cluster, job) if job else self._find_named_run(spec.query)
        return replace(spec, source=source or self._find_by_id(spec.query))

    def _find_original_input(self, spec: InputSpec) -> InputSpec | None:
        """Return the original's version of `spec`, unless the rerun's own flags give it."""
        flag_inputs = map(parse_input, self.config.request.flags.get("inputs", ()))
        if not self.original or spec in flag_inputs:
            return None
        key = (spec.query, spec.path, spec.target)
        inputs = self.original.inputs
        return next((each for each in inputs if (each.query, each.path, each.target) == key), None)

    def _find_awaited_job(self, spec: InputSpec) -> JobRecord:
        """Return the job that the original waited for, and got no files from."""
        job_id = spec.source.job_id
        queue = self.original.queue if self.original else None
        nonces = {each.job_id: each.nonce for each in queue.dependencies} if queue else {}
        job = find_submitted_job(self.cluster, job_id, nonces.get(job_id) or "")
        if job and (job.status == "SUCCEEDED" or not job.is_finished):
            return job
        outcome = f"ended as {job.display_status}" if job else "is not on this cluster"
        raise ConfigError(
            f"the original was to get {spec.label}, but {job_id} {outcome}",
            f"name another job: --input JOB:{spec.path}:{spec.target}",
        )

    def _find_named_run(self, name: str) -> RunReference | None:
        """Return the user's latest usable run of the job `name`. None means no such job."""
        is_defined = name in self.config.sources.jobs or name in self.bundle.settings.jobs
        project = self._get_project_name(name)
        skipped_job = None
        for jobs, is_on_cluster in self._iter_job_lists(name):
            for job in reversed(JobFilter(mine=True).apply(jobs)):
                if job.get_tag("job") != name or job.get_tag("project") != project:
                    continue
                is_defined = True
                if job.status != "SUCCEEDED" and (job.is_finished or not is_on_cluster):
                    skipped_job = skipped_job or job
                    continue
                if skipped_job:
                    message = "an input comes from %s, since the newer run %s did not succeed"
                    log.warning(message, job.id, skipped_job.id)
                if is_on_cluster or job.is_sweep:
                    return _refer_to_job(self.cluster, job)
                label = job.id if job.is_controller else f"{job.id}@{job.nonce}"
                run = self._find_unlisted_run(label, job.get_tag("store"))
                if run:
                    return run
        if is_defined and not self.cluster.find_job(name):
            raise ConfigError(
                f"an input names the job `{name}`, but no run of it that you submitted to "
                f"{self.cluster.name or self.cluster.address} has succeeded or is unfinished",
                f"run `rayjob submit {name}` first, or give a job's ID instead of its name",
            )
        return None

    def _iter_job_lists(self, query: str) -> Iterator[tuple[Sequence[JobRecord], bool]]:
        """Yield ever older lists of jobs, each with whether the cluster still has them."""
        yield self.cluster.list_jobs(), True
        if self.cluster.find_job(query):
            return
        yield list_all_jobs(self.cluster), True
        if self.cluster.is_local or self.config.settings.store:
            yield list(self.list_recorded_jobs())[::-1], False

    def _get_project_name(self, job_name: str) -> str:
        """Return the project of the job `job_name`, whose entrypoint may run another member."""
        request = self.config.request
        if job_name in self.config.sources.jobs and not self.original:
            with suppress(ConfigError):
                job_request = Request(job_name, project=request.project, package=request.package)
                return load_config(job_request).project.member.name
        return self.bundle.manifest.name

    def _find_by_id(self, query: str) -> RunReference:
        with suppress(JobNotFoundError):
            (job,) = resolve_jobs(self.cluster, [query], with_restored=True)
            if job.is_finished and job.status != "SUCCEEDED" and not job.is_sweep:
                log.warning("an input comes from %s, which is %s", job.id, job.display_status)
            return _refer_to_job(self.cluster, job)
        run = self._find_unlisted_run(query, self.config.settings.store)
        if run:
            return run
        raise ConfigError(
            f"an input names `{query}`, which is neither a job of this project nor an ID that "
            f"{self.cluster.name or self.cluster.address} knows",
            "`rayjob list` shows the IDs; a job that only the `store` has needs its full ID",
        )

    def _find_unlisted_run(self, label: str, store_url: str | None) -> RunReference | None:
        """Find `ID` or `ID@TOKEN` among the earlier jobs of the `local` cluster, or in a store."""
        partial_id, _, token = label.partition("@")
        if self.cluster.is_local:
            from rayjob.job.pull.local_jobs import list_local_runs

            runs = list_local_runs().items()
            run_ids = {each.job_id: run_id for run_id, each in runs if run_id.startswith(token)}
            job_id = match_partial_id(partial_id, run_ids)
            if job_id:
                return RunReference(job_id, run_ids[job_id])
        record = StoredRun(store_url, partial_id, token).record if store_url else None
        if record and record.run_id:
            return RunReference(partial_id, record.run_id, store_url)
        return None

    def _check_content(self, spec: InputSpec) -> tuple[InputSpec, Collection[str]]:
        """Return `spec` with its digest, and the paths that it creates, if those can be known."""
        if not spec.source.run_id or not self.cluster.serves_log_files:
            return spec, ()
        with progress.report_step(f"checking the input {spec.label}"):
            results = find_results(self.cluster, spec.source)
            if results is None:
                failure = input_files.describe_missing_run(spec)
                raise ConfigError(failure.message, failure.fix)
            items = results.list_items(input_files.create_patterns(spec.path))
        _raise_failure(input_files.check_items(spec, items))
        spec = replace(spec, digest=input_files.compute_digest(items))
        return spec, input_files.map_paths(spec, items)


def parse_input(text: str) -> InputSpec:
    """Parse `JOB:PATH[:TARGET]`."""
    parts = text.split(":")
    if len(parts) not in (2, 3) or not all(parts) or "\0" in text:
        raise ConfigError(
            f"the input {text!r} is not JOB:PATH or JOB:PATH:TARGET",
            "write it as in train:checkpoints/best.pt:model.pt",
        )
    query, path, target = parts[0], posixpath.normpath(parts[1]), posixpath.normpath(parts[-1])
    if path.split("/")[0] in ("", ".."):
        raise ConfigError(
            f"the PATH of the input {text!r} is not relative to its job's project",
            f"write it as `rayjob pull --list` shows it, such as {OUTSIDE_PROJECT_PREFIX}PATH",
        )
    if target.split("/")[0] in ("", ".."):
        raise ConfigError(
            f"the TARGET of the input {text!r} is outside the project",
            "give a relative path without `..`",
        )
    if len(parts) == 3 and posixpath.basename(parts[2]) in ("", "."):
        target += "/"
    return InputSpec(RunReference(query), path, target, query=query)


def list_requested_inputs(config: Config) -> list[InputSpec]:
    """Return the `inputs` setting, and those of flags, which replace any with the same TARGET."""
    inputs: list[InputSpec] = []
    for layer in config.layers.stack:
        if "inputs" not in layer.values:
            continue
        new_inputs = [parse_input(text) for text in layer.values["inputs"]]
        replaced_keys = set(map(get_target_key, new_inputs))
        is_flag = any(layer is each for each in config.overrides)
        inputs = [each for each in inputs if is_flag and get_target_key(each) not in replaced_keys]
        inputs += dict.fromkeys(new_inputs)
    return inputs


def describe_job_inputs(cluster: Dashboard, job: JobRecord) -> str:
    """Return the job's `inputs` tag, with the hashes that were unknown at its submission."""
    lines = (job.get_tag("inputs") or "").splitlines()
    for run in list_started_runs(job)[-1:] if job.controller else ():
        record = read_run_record(cluster, replace(run, store_url=None))
        inputs = record.inputs if record else ()
        lines[: len(inputs)] = [escape_unprintable(describe_input(each)) for each in inputs]
    return "\n".join(lines)


def describe_input(spec: InputSpec) -> str:
    return f"{spec.label} (hash {spec.short_digest})" if spec.digest else spec.label


def get_target_key(spec: InputSpec) -> tuple[str, str]:
    """Return the key of an input's target. Several inputs may share a target directory."""
    return spec.target, spec.path if spec.target.endswith("/") else ""


def _refer_to_job(cluster: Dashboard, job: JobRecord) -> RunReference:
    if job.is_sweep:
        raise ConfigError(
            f"an input names {job.id}, which is a sweep, and so has no results of its own",
            f"name one of its points, such as {job.id}.0; see `rayjob list --sweep {job.id}`",
        )
    if not job.nonce:
        raise ConfigError(
            f"an input names {job.id}, whose files are unknown, since rayjob did not submit it",
            "send them with --file, or reach them through `links`",
        )
    if not job.is_finished:
        return RunReference(job.id, store_url=job.get_tag("store"))
    runs = list_started_runs(job)
    if not runs:
        raise ConfigError(f"an input names {job.id}, which never ran", "name another job")
    run_id = select_attempt(cluster, job).run_id
    return next((run for run in runs if run.run_id == run_id), runs[-1])


def _raise_failure(failure: Failure | None) -> None:
    if failure:
        raise ConfigError(failure.message, failure.fix)
