"""How `snapshot diff` reads on a terminal."""

from fleetspec.cli import printing
from fleetspec.contract import control


def show(diff: control.Diff) -> None:
    for mark, info in (("---", diff.old), ("+++", diff.new)):
        print(f"{mark} {info.name or info.id}, taken {printing.moment(info.created)}")
    for layer in diff.layers:
        print(printing.inert(f"\n{layer.name}: {layer.summary}"))
        for line in layer.changes:
            print("  " + printing.inert(line).replace("\n", " "))
        if layer.more:
            print(f"  and {layer.more} more; raise --limit to see them")
