"""A FastAPI agent goes from staging to production, and lives through the fleet's own deploys."""

import copy
import json
import shutil

import pytest
import yaml

from fleetspec.contract import layout
from fleetspec.lab import vm
from tests.support import command, lab_firewall, lab_host, lab_services, releases
from tests.support.specs import write
from tests.support.waiting import eventually

pytestmark = pytest.mark.full

ANN = "demo/chat/ann"
MODEL_PORT, INGRESS_PORT, OTHER_PORT = 9102, 8080, 9200
TOKEN = "planted-client-token-5f2c9a71-web"
PROMPT = "You are a helpful assistant. "
JOURNAL_SETTINGS = "/etc/systemd/journald.conf.d/size.conf"
COMMON = f"""
images:
  chat:
    debian: {{pip: ./chat/requirements.txt, copy: {{./chat: /app}}}}
    command: [uvicorn, --app-dir=/app, --host=0.0.0.0, --port=8080, "main:app"]
    start: warm
ingress: {{address: 0.0.0.0, port: {INGRESS_PORT}, insecure: true}}
services:
  model: {{kind: model, url: "http://127.0.0.1:{MODEL_PORT}/v1", bearer: {{file: secrets/model}}}}
risk_policies:
  chat: {{default: low, tiers: {{low: {{}}}}}}
suspend_policies:
  manual: {{idle_after: 1h, wake_timeout: 120s}}
tenants:
  demo:
    key: {{file: "../${{var.environment}}/secrets/demo/key"}}
    clients:
      web: {{tokens: [{{file: secrets/client}}]}}
    agents:
      chat:
        image: chat
        per_user: {{max: 5}}
        persist: [/data]
        hooks: {{after_restore: ["true"]}}
        services: [model]
        risk: chat
        suspend: manual
deploys: {{before: [./deploys/tune.py]}}
"""
# The example keeps its conversation on disk, which would outlast a restart too.
HEAP = """

heap = []


@app.post("/remember")
async def remember(message: Message):
    heap.append((message.text, os.urandom(2**20)))
    return [text for text, _ in heap]
"""
POST = """
import json, sys, urllib.request
url, token, text = sys.argv[1:]
headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
request = urllib.request.Request(url, json.dumps({"text": text}).encode(), headers)
print(json.dumps(urllib.request.urlopen(request).read().decode()))
"""


class Environment(lab_host.Host):
    """A fleet of one host that includes ../common."""

    def __init__(self, lab, directory, host, **settings):
        own = copy.copy(lab)
        own.directory, own.hosts = directory, [host]
        shutil.copytree(lab.directory, directory, symlinks=True)
        fleet = yaml.safe_load(lab.fleet_file.read_text())
        del fleet["images"], fleet["tenants"]
        fleet |= {"name": directory.name, "hosts": {host: fleet["hosts"][host]}, **settings}
        fleet |= {"include": ["../common"], "vars": {"environment": directory.name}}
        own.fleet_file.write_text(yaml.safe_dump(fleet))
        super().__init__(own)
        self.ann = self.agent(ANN)

    def apply(self):
        return self.lab.run("apply", "--yes", timeout=1800).stdout

    def post(self, to, path, text):
        """Call the ingress of the host `to` from this host."""
        address = "127.0.0.1" if to is self else vm.peer_address(to.name)
        url = f"http://{address}:{INGRESS_PORT}/v1/agents/{ANN}/-{path}"
        return json.loads(self.python(POST, url, TOKEN, text))

    def reaches(self, other, port):
        target = f"TCP:{vm.peer_address(other.name)}:{port},connect-timeout=5"
        return self.sh(f"socat -u {target} - || true") == "open"

    def image_digest(self):
        agent = json.loads(self.sh(f"cat {layout.CURRENT}/agents/demo/chat/{layout.AGENT_FILE}"))
        artifact = f"{layout.artifacts_dir(lab_host.STORAGE)}/{agent['boot']['image']}"
        return self.sh(f"sha256sum < {artifact}/{layout.IMAGE_DRIVE}")[:64]


def write_common(common):
    write(common, COMMON, "shop.yaml")
    write(common, "planted-model-key", "secrets/model")
    write(common, TOKEN, "secrets/client")
    shutil.copytree(
        command.CHECKOUT / "inventories/environments/common/deploys", common / "deploys"
    )
    shutil.copytree(command.CHECKOUT / "examples/chat", common / "chat")
    with (common / "chat/main.py").open("a") as source:
        source.write(HEAP)


@pytest.fixture
def environments(lab, tmp_path):
    write_common(tmp_path / "common")
    staging = Environment(lab, tmp_path / "staging", "lab-1", deploys={"after": ["firewall"]})
    production = Environment(lab, tmp_path / "production", "lab-2", promote_from="../staging")
    with (
        releases.model() as url,
        lab_services.forwarded(lab, MODEL_PORT, url, staging.name),
        lab_services.forwarded(lab, MODEL_PORT, url, production.name),
        lab_firewall.removed_afterwards(lab),
    ):
        yield staging, production
    for each in (staging, production):
        each.disconnect()
        lab.ssh(each.name, f"rm -f {JOURNAL_SETTINGS}; systemctl stop lab-listener", check=False)


def test_an_agent_is_promoted_and_keeps_its_memory_through_new_deploys(environments, tmp_path):
    staging, production = environments
    common = tmp_path / "common"
    assert "unproven" not in staging.apply()
    assert staging.post(staging, "/chat", "Hello") == PROMPT
    staging.ann.sleep()  # Under emulation, FastAPI starts in time only with a core to itself.

    write(common, "raise SystemExit('a rebuild would have this')", "chat/main.py")
    digest = staging.image_digest()
    assert f"chat: sha256:{digest} from staging" in production.lab.run("promote").stdout
    assert "unproven" not in production.apply()
    assert production.image_digest() == digest

    def remember(fact):
        return json.loads(staging.post(production, "/remember", fact))

    assert staging.post(production, "/chat", "Hello") == PROMPT
    assert remember("promoted") == ["promoted"]
    before = production.ann.info
    listener = f"socat TCP-LISTEN:{OTHER_PORT},fork,reuseaddr 'EXEC:echo open'"
    production.sh(f"systemd-run --collect --unit lab-listener {listener}")
    eventually(lambda: staging.reaches(production, OTHER_PORT), 60)

    tune = common / "deploys/tune.py"
    tune.write_text(tune.read_text().replace("'1G'", "'2G'"))
    with production.lab.edit() as fleet:
        fleet["deploys"] = {"after": ["firewall"]}
    said = production.apply()
    assert "bound the journal" in said and "Agents to restart: 0." in said
    assert "SystemMaxUse=2G" in production.sh(f"cat {JOURNAL_SETTINGS}")
    assert not staging.reaches(production, OTHER_PORT)
    assert remember("deployed") == ["promoted", "deployed"]
    after = production.ann.info
    assert (after.pid, after.generation) == (before.pid, before.generation)

    production.ann.sleep()
    assert remember("woken") == ["promoted", "deployed", "woken"]
    assert staging.post(production, "/chat", "Again") == PROMPT
    said = [each["content"] for each in production.ann.ask("/history")]
    assert said == ["Hello", PROMPT, "Again", PROMPT]
    production.lab.run("plan", "--check")
