# Stored in the job's working_dir as .rayjob/__main__.py, with the launcher's zip archive. All jobs
# of a release share one unpacked copy of that archive, so that each node compiles it only once.
if __name__ in ("__main__", "rayjob_task"):
    import os
    import sys

    launcher_directory = os.path.dirname(os.path.abspath(__file__))
    (archive_name,) = (name for name in os.listdir(launcher_directory) if name.endswith(".zip"))
    archive_path = f"{launcher_directory}/{archive_name}"
    # The working_dir is SESSION/runtime_resources/working_dir_files/NAME.
    session_directory = os.path.normpath(f"{launcher_directory}/../../../..")
    shared_directory = f"{session_directory}/rayjob/{archive_name.removesuffix('.zip')}"

    if not os.path.exists(shared_directory):
        import shutil
        import zipfile

        temporary_directory = f"{shared_directory}.{os.urandom(4).hex()}"
        try:
            zipfile.ZipFile(archive_path).extractall(temporary_directory)
            os.rename(temporary_directory, shared_directory)
        except OSError:
            shutil.rmtree(temporary_directory, ignore_errors=True)

    sys.path[0] = shared_directory if os.path.exists(shared_directory) else archive_path
    if __name__ == "__main__":
        launcher = __import__("rayjob_node.node.main", fromlist=["main"])
        launcher.main(os.path.dirname(launcher_directory))
