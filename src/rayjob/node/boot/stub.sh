# Starts the launcher with Ray's own Python. It is used in two ways:
#   as the job's entrypoint:       stub.sh -- COMMAND
#   as the workers' py_executable: bash -c SOURCE rayjob URI STATE_NAME FETCH_SOURCE default_worker.py FLAGS
# A task may replace working_dir and py_modules, so a worker finds its job by STATE_NAME alone.
# Variables start with `_`, since assigning to one that the job exports would change its value.
_working_dir=$PWD
if [[ $1 != --* ]]; then
  _uri=$1 _state_name=$2 _fetch_source=$3
  shift 3
  # Serve's controller gives a later job's replicas its own py_executable, but their working_dir.
  _cwd_name=${PWD##*/}
  if [[ -s .rayjob.json && $_cwd_name != _ray_pkg_* && $_state_name != "$_cwd_name"* ]]; then
    _state_name=$_cwd_name
    unset RAYJOB_DRIVER RAYJOB_ID RAYJOB_IMPORT_PATH
  fi
  for _arg; do
    case $_arg in
      --temp-dir=*) _temp_dir=${_arg#*=} ;;
      --session-name=*) _session=${_arg#*=} ;;
      --gcs-address=*) _gcs=${_arg#*=} ;;
    esac
  done
  # Fast path: the node is set up, and the task has no working_dir or packages of its own.
  # The start script ends with `exec`. Its path is defined by `context.JobState`.
  _cache=${RAYJOB_NODE_CACHE:-$_temp_dir}
  [[ $RAYJOB_NODE_CACHE && -O $_cache && ! -O $_cache/rayjob-$UID ]] || _cache+=/rayjob-$UID
  _state=$_cache/jobs/$_state_name
  _start_script=$_state/run.$RAYJOB_ENVIRONMENT
  if [[ -O $_cache && ! -L $_cache/jobs && -O $_start_script && ! -L $_start_script
    && (! $RAYJOB_DRIVER || -e $_state/run-for-driver.$RAYJOB_DRIVER)
    && $_cwd_name == "${_state_name%+*}" && $VIRTUAL_ENV$CONDA_PREFIX != */runtime_resources/* ]]; then
    set -- worker python "$@"
    . "$_start_script"
  fi
  _working_dir=$_temp_dir/$_session/runtime_resources/working_dir_files/${_state_name%+*}
  set -- --worker "$_state_name" "$_gcs" "$@"
fi
# Ray's Python may not be on PATH, but it is in the arguments of the raylet, an ancestor process.
_python=python3 _pid=$PPID
while [[ $_pid -gt 0 && -r /proc/$_pid/stat ]]; do
  while IFS= read -rd '' _arg; do
    if [[ $_arg == --python_worker_command=* ]]; then
      _arg=${_arg#*=}
      _python=${_arg%% *}
      export RAYJOB_RAYLET=$_pid
      break 2
    fi
  done <"/proc/$_pid/cmdline"
  read -r _stat_line <"/proc/$_pid/stat"
  read -r _ _pid _ <<<"${_stat_line##*) }"
done
[[ -s $_working_dir/.rayjob.json ]] || (
  # The node's HOME or PYTHONPATH may be where its Python finds Ray.
  unset "${!PYTHON@}"
  while IFS= read -rd '' _arg; do export "$_arg"; done <"/proc/$_pid/environ" 2>/dev/null
  cd / && "$_python" -c "$_fetch_source" "$_uri" "${_working_dir%/*}" "$_gcs" >/dev/null
)
exec "$_python" -E "$_working_dir/.rayjob" "$@"
