"""`demo/judged`, whose risk policy asks a classifier. It needs the part `actions` too."""

PORT = 9103
TOKEN = "planted-classifier-token"


def declare(lab, fleet, stack):
    (lab.directory / "secrets/classifier").write_text(TOKEN)
    classifier = {"url": f"http://127.0.0.1:{PORT}", "bearer": {"file": "secrets/classifier"}}
    policies, agents = fleet["risk_policies"], fleet["tenants"]["demo"]["agents"]
    policies["judged"] = {**policies["rollback"], "classifier": {**classifier, "timeout": "30s"}}
    agents["judged"] = {**agents["actor"], "risk": "judged"}
