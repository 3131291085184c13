"""Fleets for the tests of images."""

import subprocess
import tarfile

from fleetspec import images, spec
from fleetspec.contract import layout
from fleetspec.images import archive, local_files
from fleetspec.planning.intent import Intent
from tests.support.oci import archive_of, entry, tar_of
from tests.support.specs import document, run, write


def versioned(version, **options):
    return archive_of(tar_of(entry("version", version.encode())), **{"Cmd": ["serve"], **options})


class Fleet:
    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()

    def uses(self, reference, others=None, **keys):
        write(
            self.directory, document(images={"web": {"oci": reference, **keys}, **(others or {})})
        )
        return self

    def saved(self, content, tag=""):
        (self.directory / "my app.tar").write_bytes(content)
        return self.uses(f"./my app.tar{tag}")

    def run(self, *arguments):
        return run(*arguments, "-f", self.directory)

    def lock(self, *arguments):
        result = self.run("lock", *arguments)
        assert result.returncode == 0, result.stderr
        return (self.directory / "fleet.lock").read_text()

    def refusal(self):
        result = self.run("lock")
        assert (result.returncode, (self.directory / "fleet.lock").exists()) == (1, False)
        assert result.stderr.startswith("images.web: ")
        return result.stderr

    def intent(self, **options):
        return Intent.of(spec.load(self.directory), (), **options)

    def built(self, path="version"):
        """A file of the drive that `apply` would push."""
        intent = self.intent()
        name = intent.desired["alpha"].agents["sales/clerk"].boot.image
        drive = self.directory.parent / "drive"
        with tarfile.open(images.build(intent.fleet, name, pins=intent.lock.inputs)) as tar:
            drive.write_bytes(tar.extractfile(layout.IMAGE_DRIVE).read())
        return subprocess.check_output(["rdsquashfs", "--cat", path, drive], text=True)


def fleet_copying(directory, copy, key="secrets/sales", agents=None):
    write(directory, "print(1)", "app/main.py")
    write(directory, "a made-up key", "secrets/sales")
    images = {"web": {"debian": {"copy": copy}, "command": ["run"]}}
    return write(directory, document(agents, tenant={"key": {"file": key}}, images=images))


def files(directory):
    entries = local_files.entries(spec.load(directory).images["web"].debian.copy)
    return {name for name, entry in entries.items() if isinstance(entry, archive.File)}
