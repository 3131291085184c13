"""fleetspec with the real Ansible, OpenTofu, sops, actionlint and bash."""

import contextlib
import os
import re
import shutil

import pytest
import yaml

from fleetspec import spec
from fleetspec.spec import secrets
from fleetspec.spec.access import load_hosts
from tests.support import command, operator_tools, specs
from tests.support.debian import Signer
from tests.support.git import Origin
from tests.support.specs import write

INVENTORY = """\
[kvm_eu]
KVM-[1:2] ansible_user=ops ansible_ssh_private_key_file=keys/ops
[gpu]
KVM-2 ansible_host=192.0.2.2 ansible_port=2222 ansible_password=planted-password
[kvm:children]
kvm_eu
[kvm:vars]
ansible_ssh_common_args='-o ProxyJump=ops@192.0.2.9'
[others]
laptop ansible_connection=local
templated ansible_host="{{ address }}"
"""
WORKFLOW = command.CHECKOUT / "inventories/github-review.yml.example"


@pytest.fixture
def sh(tmp_path, monkeypatch):
    for name, value in operator_tools.environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", f"{command.PROGRAM.parent}:{os.environ['PATH']}")
    return lambda line, **options: command.fleetspec(
        "-ec", line, program="bash", **{"cwd": tmp_path, **options}
    )


def test_an_ansible_inventory_is_imported_without_its_passwords(sh, tmp_path):
    write(tmp_path, INVENTORY, "hosts.ini")
    done = sh("mkdir fleet; fleetspec import --ansible hosts.ini -f fleet")
    first, second = load_hosts(tmp_path / "fleet").values()
    assert (first.name, first.address, first.group) == ("kvm-1", "KVM-1", "kvm_eu")
    assert (first.ssh.key, first.ssh.jump) == (tmp_path / "keys/ops", "ops@192.0.2.9")
    assert (second.address, second.ssh.port) == ("192.0.2.2", 2222)
    assert second.labels == {"group/gpu": "true", "group/kvm": "true"}
    assert "hosts.ini:10: laptop is left out" in done.stderr
    assert "hosts.ini:11: templated is left out" in done.stderr
    assert b"planted" not in b"".join(specs.tree(tmp_path / "fleet").values())

    write(tmp_path, "[a]\nweb\n[b:wrong]\nansible_password=planted-password", "hosts.ini")
    done = sh("fleetspec import --ansible hosts.ini -f fleet", check=False)
    assert done.returncode == 2 and re.match(r"hosts.ini:\d: Ansible cannot list", done.stderr)


def test_ansible_reads_the_fleet_and_a_label_stays_text(sh, tmp_path):
    labels = {"note": "{{ 1 + 1 }}", "group/gpu": "true"}
    hosts = {"alpha": specs.host("alpha", labels=labels, group="eu-west", ssh={"port": 2222})}
    write(tmp_path / "fleet", specs.document(hosts=hosts, groups={"eu-west": {}}))
    write(tmp_path, '#!/bin/sh\nexec fleetspec inventory -f fleet "$@"\n', "inventory")
    # The debug module runs here, and connects to nothing.
    message = "msg='{{ ansible_port }} {{ fleetspec_labels.note }} {{ group_names | join }}'"
    said = sh(f'chmod +x inventory; ansible -i inventory gpu -m debug -a "{message}"').stdout
    assert "2222 {{ 1 + 1 }} eu_westgpu" in said


def test_what_opentofu_prints_is_imported(sh, tmp_path):
    hosts = (
        'for n in [1, 2] : "kvm-${n}" => {public_ip = "192.0.2.${n}", private_ip = "10.0.0.${n}"}'
    )
    write(tmp_path, f'output "hosts" {{\n  value = {{{hosts}}}\n}}\n', "main.tf")
    sh("tofu apply -auto-approve; tofu output -json | fleetspec import --terraform -")
    found = [(host.name, host.address, host.peer_address) for host in load_hosts(tmp_path).values()]
    assert found == [("kvm-1", "192.0.2.1", "10.0.0.1"), ("kvm-2", "192.0.2.2", "10.0.0.2")]


@pytest.mark.parametrize("tool", ["sops", "ansible-vault"])
def test_the_manuals_recipe_reads_a_secret(sh, tmp_path, monkeypatch, tool):
    page = (command.CHECKOUT / "docs/environments.md").read_text()
    recipe = yaml.safe_load(re.search(rf"\{{command: \[{tool},.*\}}", page)[0])
    file = recipe["command"][-1]
    write(tmp_path, f"{recipe['field']}: planted-key\nother: 1\n", file)
    with contextlib.ExitStack() as stack:
        if tool == "sops":
            home = tmp_path / "gnupg"
            home.mkdir(mode=0o700)
            monkeypatch.setenv("GNUPGHOME", str(home))
            stack.callback(sh, "gpgconf --kill gpg-agent")
            sh("gpg --batch --passphrase '' --quick-generate-key test rsa2048 encrypt never")
            key = re.search(r"fpr:+(\w+)", sh("gpg --with-colons --list-keys").stdout)[1]
            sh(f"sops encrypt --in-place --pgp {key} {file}")
        else:
            write(tmp_path, "planted-password", "password")
            monkeypatch.setenv("ANSIBLE_VAULT_PASSWORD_FILE", str(tmp_path / "password"))
            sh(f"ansible-vault encrypt {file}")
        assert "planted-key" not in (tmp_path / file).read_text()
        fleet = spec.load(write(tmp_path, specs.document({"clerk": {"secrets": {"A": recipe}}})))
        assert (
            secrets.resolve(fleet.tenants["sales"].agents["clerk"].secrets["A"]) == b"planted-key"
        )


def test_bash_completes_commands_and_names_from_the_spec(sh, tmp_path):
    write(tmp_path, specs.document({"clerk": {"count": 2}}, hosts=("alpha", "beta")))
    script = sh("fleetspec --show-completion; true", env={"SHELL": "/bin/bash"}).stdout

    def completed(line):
        words = f"COMP_WORDS=({line}); COMP_CWORD={len(line.split()) - 1}"
        return sh(
            f'{script}\n{words}; _fleetspec_completion fleetspec; echo "${{COMPREPLY[*]}}"'
        ).stdout.split()

    assert completed("fleetspec app") == ["apply"]
    assert completed("fleetspec plan --limit b") == ["beta"]
    assert completed("fleetspec agent wake sa") == ["sales/clerk/1", "sales/clerk/2"]


def test_actionlint_accepts_the_workflow(sh):
    assert sh(f"actionlint - < {WORKFLOW}").stdout == ""


@pytest.mark.parametrize("from_fork", ["true", "false"])
def test_the_workflows_steps_review_a_pull_request(sh, tmp_path, monkeypatch, from_fork):
    """`pipx` and `gh` would call the network, so stand-ins record their arguments."""
    for name in ("pipx", "gh"):
        write(tmp_path, f'#!/bin/sh\necho {name} "$@" >> {tmp_path}/called\n', f"bin/{name}")
        (tmp_path / "bin" / name).chmod(0o755)
    origin = Origin(tmp_path / "repository")
    examples = command.CHECKOUT / "inventories/environments"
    shutil.copytree(examples, origin.directory, dirs_exist_ok=True)
    (tmp_path / "key").mkdir(mode=0o700)
    with contextlib.closing(Signer(tmp_path / "key")) as signer:
        (tmp_path / "mirror").mkdir()
        mirror = {"FLEETSPEC_DEBIAN_MIRROR": signer.mirror(tmp_path / "mirror")}
        mirror["APT_CONFIG"] = str(signer.apt_config)
        sh("fleetspec lock -f staging", cwd=origin.directory, env=mirror)
    origin.commit({})
    text = (examples / "common/shop.yaml").read_text()
    origin.commit({"common/shop.yaml": text.replace("docs.example.com", "0.0.0.0/0")})

    workflow = yaml.safe_load(WORKFLOW.read_text())
    env = workflow["env"] | {"FLEETSPEC_FLEET": "staging", "FLEETSPEC_SOURCE": "fleetspec.whl"}
    env |= {"RUNNER_TEMP": str(tmp_path), "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    env |= {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "NUMBER": "7", "FROM_FORK": from_fork}
    steps = [step["run"] for step in workflow["jobs"]["review"]["steps"] if "run" in step]
    ended = [sh(step, cwd=origin.directory, env=env, check=False) for step in steps]
    assert [each.returncode for each in ended] == [0, 0, 0, 1, 0], ended
    assert "FAIL egress_open" in (tmp_path / "summary").read_text()
    comment = [] if from_fork == "true" else [f"gh pr comment 7 --body-file {tmp_path}/review.md"]
    assert (tmp_path / "called").read_text().splitlines() == [
        "pipx install fleetspec.whl",
        *comment,
    ]
