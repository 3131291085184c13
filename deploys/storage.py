"""The directories for releases, artifacts and the agents' state, and the storage's own files."""

from pyinfra.operations import files

from fleetspec.engine import operations
from fleetspec.planning import storage_files
from fleetspec.rollout.deploy_context import current_target

target = current_target()

for path, mode in target.plan.directories.items():
    files.directory(
        name=target.progress.step("storage", f"making {path}"),
        path=f"{path}/",  # The slash follows a link to another volume.
        user="root",
        group="root",
        mode=f"={mode}",  # Without `=`, chmod keeps a directory's setgid bit.
    )

for filename, content in storage_files.wanted(target):
    operations.durable_file(
        name=target.progress.step("storage", f"writing {filename}"),
        directory=target.host.storage.path,
        filename=filename,
        content=content,
    )
