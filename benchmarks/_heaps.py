"""The parts of the wake benchmark that run examples/chat with a large heap."""

import json
import subprocess
from statistics import mean, median

from benchmarks._host import on_host, spread
from fleetspec.contract import layout
from fleetspec.lab import access
from tests.support import ballast, oci, released, wheel

MIB = 2**20
COLD_RUNS = 3
GROWTH_RUNS = 5


def provision(lab, *, roomy):
    lab = lab.only(lab.hosts[0], reset=True)
    with lab.edit() as fleet:
        chat = ballast.declare(lab, fleet) | {"memory": "512MiB"}
        agents = fleet["tenants"]["demo"]["agents"] = {"chat": chat}
        if roomy:
            agents["roomy"] = chat | {"memory": "1GiB"}
        del fleet["images"]["notes"]
    lab.run("apply", "--yes", timeout=1800)
    return lab


def heavy(lab, runs):
    samples = on_host(lab, "heaps", "heavy", runs, COLD_RUNS)
    own, light, (first, second) = samples["heavy"], samples["light"], samples["checkpoints"]
    return {
        "wake_over_bare": _ratio(own["wake"], samples["bare"]),
        "heavy_over_light_wake": _ratio(own["wake"], light["wake"]),
        "heavy_over_light_sleep": _ratio(own["sleep"], light["sleep"]),
        "pause_over_full": _ratio(own["pause"], samples["full"]),
        "cycle_written_mib": round(mean(own["written"]) / MIB, 1),
        "cycle_read_mib": round(mean(own["read"]) / MIB, 1),
        "second_checkpoint_over_first": round(second / first, 4),
        "heavy": _seconds(own),
        "light": _seconds(light),
        **{f"{name}_seconds": spread(samples[name]) for name in ("bare", "full", "cold")},
    }


def freeing(lab):
    stored = on_host(lab, "heaps", "freeing")
    return {
        "stored_after_free": round(stored["after"] / stored["before"], 3),
        "stored_mib": {when: round(size / MIB, 1) for when, size in stored.items()},
    }


def growth(lab):
    small, large = on_host(lab, "heaps", "growth", GROWTH_RUNS).values()
    return {"growth": {name: _ratio(large[name], small[name]) for name in ("sleep", "wake")}}


def against_release(lab, work, cold_seconds):
    """The first release builds no image with `pip`, so it gets the same files as an OCI archive."""
    boot = lab.ssh(lab.hosts[0], f"cat {layout.CURRENT}/agents/demo/chat/agent.json").stdout
    drive = f"{layout.DEFAULT_STORAGE}/artifacts/{json.loads(boot)['boot']['image']}"
    copy = access.ssh_command(lab.record, lab.hosts[0], [f"cat {drive}/{layout.IMAGE_DRIVE}"])
    (work / "image.squashfs").write_bytes(subprocess.check_output(copy))
    layer = subprocess.check_output(["sqfs2tar", work / "image.squashfs"])
    lab = lab.only(lab.hosts[0], reset=True)
    lab.program = wheel.install_release(work, released.COMMIT)
    (lab.directory / "ballast.tar").write_bytes(oci.archive_of(layer))
    with lab.edit() as fleet:
        chat = ballast.declare(lab, fleet) | {"memory": "512MiB"}
        del chat["snapshots"], fleet["images"]["notes"], fleet["images"]["ballast"]["debian"]
        fleet["images"]["ballast"]["oci"] = "./ballast.tar"
        fleet["tenants"]["demo"]["agents"] = {"chat": chat}
    lab.run("apply", "--yes", timeout=1800)
    then = on_host(lab, "heaps", "cold", COLD_RUNS)
    return {
        "cold_wake_over_release": round(cold_seconds["median"] / median(then), 2),
        "release_cold_seconds": spread(then),
    }


def _ratio(these, those):
    return round(median(these) / median(those), 3)


def _seconds(samples):
    first = {name: round(samples["first"][0][name][0], 2) for name in ("sleep", "wake")}
    return {name: spread(samples[name]) for name in ("sleep", "pause", "wake")} | {"first": first}
