"""An agent with egress, and another tenant's without."""

EGRESS = [
    "10.77.5.2:7701",
    "[fd77:5::2]:7701",
    "self.lab.test:7701",
    "api.lab.test:7702",
    "*.cdn.lab.test:7702",
    "10.77.5.0/24:7703",
    "[fd77:5::/64]:7703",
]


def declare(lab, fleet, stack):
    notes = {"image": "notes", "suspend": "manual"}
    limits = {"disk_operations": 5000}
    fleet["tenants"]["demo"]["agents"]["caller"] = {**notes, "egress": EGRESS, "limits": limits}
    fleet["tenants"]["other"]["agents"]["neighbour"] = notes
