"""A cache or work directory on a volume that other users can write to."""

import copy
import os
import stat

import pytest

from rayjob.node import ownership
from rayjob.node.errors import SetupError

pytestmark = pytest.mark.skipif(os.getuid() != 0, reason="only root can change a file's owner")

OTHER_UID = 12345
USER_DIRECTORY = f"rayjob-{os.getuid()}"


def create_foreign_directory(path, mode=0o777):
    path.mkdir(parents=True)
    os.chown(path, OTHER_UID, -1)
    path.chmod(mode)
    return path


def run_job_with_env(node, app, *argv, **env):
    configured_node = copy.copy(node)
    configured_node.env = {**node.env, **{name: str(value) for name, value in env.items()}}
    return configured_node.run_job(app, *argv)


def test_own_or_missing_cache_directory_is_used_directly(tmp_path):
    assert ownership.select_cache_directory(tmp_path) == tmp_path
    assert ownership.select_cache_directory(tmp_path / "new") == tmp_path / "new"


def test_subdirectory_stays_selected_if_the_owner_of_the_volume_changes(tmp_path):
    volume = create_foreign_directory(tmp_path / "volume")
    ownership.create_private_directory(ownership.select_cache_directory(volume))
    os.chown(volume, os.getuid(), -1)
    assert ownership.select_cache_directory(volume) == volume / USER_DIRECTORY


def test_work_directory_moves_only_if_it_has_the_jobs_of_another_user(tmp_path):
    volume = create_foreign_directory(tmp_path / "volume")
    ownership.create_work_directory(volume, volume / "job")
    assert ownership.select_work_directory(volume) == volume
    os.chown(volume / ".rayjob", OTHER_UID, -1)
    assert ownership.select_work_directory(volume) == volume / USER_DIRECTORY


def test_symbolic_link_of_another_user_is_rejected(tmp_path):
    link = tmp_path / "link"
    link.symlink_to(tmp_path)
    os.lchown(link, OTHER_UID, -1)
    with pytest.raises(SetupError, match=f"link belongs to user {OTHER_UID}"):
        ownership.create_private_directory(link)


@pytest.mark.parametrize("name", ["", ".rayjob", "job"])
def test_work_subdirectory_of_another_user_is_rejected(tmp_path, name):
    directory = tmp_path / USER_DIRECTORY
    create_foreign_directory(directory / name)
    with pytest.raises(SetupError, match=f"belongs to user {OTHER_UID}"):
        ownership.create_work_directory(directory, directory / "job")


@pytest.mark.slow
@pytest.mark.parametrize("mode", [0o777, 0o2775], ids=["emptyDir", "fsGroup"])
def test_job_runs_in_a_private_subdirectory_of_a_volume(node, project, tmp_path, mode):
    volume = create_foreign_directory(tmp_path / "volume", mode)
    create_foreign_directory(volume / "environments")
    app = project().lock()
    result = run_job_with_env(node, app, "touch", "result", RAYJOB_NODE_CACHE=volume).ok
    assert (result.project_directory / "result").exists()
    assert result.project_directory.is_relative_to(volume / USER_DIRECTORY)
    assert not (volume / USER_DIRECTORY).stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    assert not os.listdir(volume / "environments")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["environments", "trash"])
def test_job_fails_if_another_user_created_a_part_of_its_cache(node, project, tmp_path, name):
    path = create_foreign_directory(tmp_path / "cache" / name)
    result = run_job_with_env(node, project().lock(), "true", RAYJOB_NODE_CACHE=path.parent)
    result.assert_failed(125, f"{path} belongs to user {OTHER_UID}")


@pytest.mark.slow
def test_task_uses_the_same_subdirectory_of_a_volume_as_its_driver(job, ray, tmp_path):
    volume = create_foreign_directory(tmp_path / "volume")
    body = "import ray; report([sys.prefix, ray.get(ray.remote(lambda: sys.prefix).remote())])"
    driver_prefix, task_prefix = (
        job(body, env={"RAYJOB_NODE_CACHE": str(volume)}).submit(ray).report
    )
    assert task_prefix == driver_prefix
    assert task_prefix.startswith(f"{volume}/{USER_DIRECTORY}/")
