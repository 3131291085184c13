"""Includes and variables."""

import json
import shutil

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from fleetspec import images, spec
from fleetspec.spec import keys, local_paths, secrets
from fleetspec.spec.model.deploys import Deploy
from fleetspec.spec.model.words import LocalPath
from fleetspec.spec.printing import as_yaml
from tests.support import specs
from tests.support.command import CHECKOUT
from tests.support.git import Origin
from tests.support.specs import TEXT, problems, run, with_agent, write

OWN, _, SHARED = TEXT.partition("images:")
SHARED = f"images:{SHARED}"


def load(directory, **files):
    for name, content in files.items():
        write(directory, content, f"{name.replace('__', '/')}.yaml")
    return spec.load(directory / "fleet")


def refusals(directory, **files):
    with pytest.raises(spec.SpecError) as caught:
        load(directory, **files)
    return str(caught.value).replace(f"{directory}/", "").split("\n")


@pytest.fixture
def example(tmp_path):
    return shutil.copytree(CHECKOUT / "inventories/environments", tmp_path / "shop")


def test_the_example_shares_one_source_and_no_secret(example):
    staging, production = (spec.load(example / name) for name in ("staging", "production"))
    shops = [fleet.tenants["shop"] for fleet in (staging, production)]
    assert [shop.agents["assistant"].per_user.max for shop in shops] == [50, 5000]
    assert shops[0].keys[0].origin[1] == str(example / "staging/secrets/key")
    assert shops[1].keys[0].origin[1] == str(example / "production/secrets/key")
    for name in ("staging", "production"):
        assert "3 passing tests" in run("validate", "-f", example / name).stdout


@pytest.mark.parametrize("name", ["staging", "production"])
def test_the_resolved_spec_is_the_same_fleet(example, name):
    fleet = spec.load(example / name)
    printed = run("render", "--spec", "-f", example / name).stdout
    assert not {"include", "vars"} & yaml.safe_load(printed).keys()
    assert spec.load(write(example / name, printed)) == fleet


def test_diff_compares_environments_and_shows_no_value_of_a_variable(example):
    done = run("diff", "-f", example / "production", "--against", example / "staging")
    assert done.returncode == 0
    assert "per_user.max: 50 in shop-staging, 5000 in shop-production" in done.stdout
    assert "hosts.stage-1: only in shop-staging" in done.stdout
    assert "not promoted in shop-production" in done.stdout
    assert "8G" not in done.stdout


def test_diff_reads_the_includes_and_deploys_of_a_revision_and_runs_no_code(tmp_path):
    origin = Origin(tmp_path / "repository")
    shutil.copytree(CHECKOUT / "inventories/environments", origin.directory, dirs_exist_ok=True)
    origin.commit({})
    shared, staging = origin.directory / "common", origin.directory / "staging"
    assert "no changes" in run("diff", "-f", staging, "--against", "HEAD").stdout
    text = (shared / "shop.yaml").read_text()
    write(shared, text.replace("docs.example", "wiki.example"), "shop.yaml")
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')"
    write(shared, trap, "deploys/tune.py")
    write(shared, trap, "checks/test_tuning.py")
    said = run("diff", "-f", staging, "--against", "HEAD").stdout
    assert "may now reach wiki.example.com:443" in said
    assert "../common/deploys/tune.py changed, on stage-1" in said
    assert "the check ../common/checks/test_tuning.py changed" in said
    for command in (["validate"], ["render", "--spec"], ["render", "--out", tmp_path / "out"]):
        assert run(*command, "-f", staging).returncode == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("named", ["../common", "../common/shared.yaml", "../c*/*", "../common/"])
def test_an_include_is_a_folder_a_file_or_a_glob(tmp_path, named):
    write(tmp_path, "not YAML: [", "common/README.md")
    fleet = load(tmp_path, fleet__fleet=f"{OWN}include: ['{named}']", common__shared=SHARED)
    assert fleet.position("tenants", "sales") == (str(tmp_path / "common/shared.yaml"), 4)


def test_paths_and_commands_start_at_the_included_folder(tmp_path):
    def tenant(name):
        agent = "{image: web, secrets: {A: {file: a}, B: {command: [cat, a]}}}"
        return f"tenants:\n  {name}: {{key: {{env: KEY}}, agents: {{clerk: {agent}}}}}\n"

    for folder in ("fleet", "common"):
        write(tmp_path, folder, f"{folder}/a")
    image = "images: {web: {debian: {copy: {.: /app}}, command: [x]}}\n"
    own = f"{OWN}include: ../common\n{tenant('own')}"
    fleet = load(tmp_path, fleet__fleet=own, common__tenants__x=tenant("other") + image)
    for name, value in (("own", b"fleet"), ("other", b"common")):
        references = fleet.tenants[name].agents["clerk"].secrets.values()
        assert [secrets.resolve(each) for each in references] == [value, value]
    # The included folder's secret and its spec stay out of the image.
    assert set(images.contents(fleet.images["web"])) == {"/app"}


def test_an_image_takes_nothing_from_another_fleets_directory(tmp_path):
    for name in ("other/fleet.lock", "other/secrets/key", "app/main.py"):
        write(tmp_path, "x", name)
    text = TEXT.replace("packages: [busybox]", "copy: {..: /app}")
    copied = images.contents(load(tmp_path, fleet__fleet=text).images["web"])
    assert "/app/app/main.py" in copied and not any("other" in path for path in copied)


def test_every_key_with_a_local_path_is_rewritten():
    def has_path(annotation):
        inner = getattr(annotation, "__args__", ())
        marks = getattr(annotation, "__metadata__", ())
        is_path = any(kind.__metadata__[0] in marks for kind in (LocalPath, Deploy))
        return is_path or any(map(has_path, inner))

    found = {
        (kind, field.alias or name)
        for kind in keys.sections().values()
        for name, field in kind.model_fields.items()
        if has_path(field.rebuild_annotation()) and name != "include"
    }
    assert len(found) > 10
    assert found <= {(kind, key) for kind, own in local_paths.REWRITES.items() for key in own}


def test_a_file_that_two_includes_reach_is_read_once(tmp_path):
    both = "include: [../common]"
    own = f"{OWN}include: [../a, ../b]"
    assert load(tmp_path, fleet__fleet=own, a__a=both, b__b=both, common__shared=SHARED).tenants


def test_an_included_file_beside_a_named_one_gets_no_warning(tmp_path):
    write(write(tmp_path, f"{OWN}include: [shared.yaml]"), SHARED, "shared.yaml")
    assert run("validate", "-f", tmp_path / "fleet.yaml").stderr == ""


@pytest.mark.parametrize(
    ("shared", "said"),
    [
        (
            "include: [../fleet]",
            "common/shared.yaml:1: `include` goes in a cycle (fleet/fleet.yaml",
        ),
        ("\ninclude:\n- .", "common/shared.yaml:3: `include` goes in a cycle"),
        ("include: [../none]", "common/shared.yaml:1: `../none` matches no YAML file"),
        ("include: ['*.yml']", "common/shared.yaml:1: `*.yml` matches no YAML file"),
        ("include: [{a: b}]", "common/shared.yaml:1: `include` lists files or folders"),
        ("include: ${var.where}", "common/shared.yaml:1: the variable `where` is not defined"),
        (f"{SHARED}        vcpus: many", "common/shared.yaml:9: vcpus: "),
        (f"{SHARED}vars: {{spare: 1}}", "common/shared.yaml:9: the variable `spare` is not used"),
        (f"{SHARED}name: other", "common/shared.yaml:9: `name` is defined twice"),
    ],
)
def test_a_problem_names_the_file_and_line_that_has_it(tmp_path, shared, said):
    own = f"{OWN}include: [../common]"
    (found,) = refusals(tmp_path, fleet__fleet=own, common__shared=shared)
    assert found.startswith(said)


def test_a_key_types_its_variable_and_a_wrong_value_names_both_lines():
    text = with_agent("vcpus: ${var.n}", "memory: ${var.n}GiB", "env: {N: '${var.n} $${var.n}'}")
    agent = specs.clerk(f"{text}vars: {{n: '${{var.two}}', two: 2}}")
    assert (agent.vcpus, agent.memory, agent.env["N"]) == (2, 2 * 2**30, "2 ${var.n}")
    line, message = problems(f"{text}vars: {{n: many}}")[0]
    assert line == 15 and message.endswith("fleet.yaml:18)")


@pytest.mark.parametrize(
    ("key", "variables", "line", "said"),
    [
        ("vcpus: ${var.cpu}", "{cpus: 1}", 15, "`cpu` is not defined; did you mean `cpus`?"),
        ("vcpus: ${var.n}", "{n: [1]}", 16, "must be one value"),
        ("vcpus: ${var.n}", "{n: }", 16, "has no value"),
        ("vcpus: ${var.n}", "{n: '${var.n}'}", 16, "cycle"),
        ("vcpus: ${var.n", "{n: 1}", 15, "a variable is written"),
        ("env: {'${var.n}': x}", "{n: A}", 15, "never a key"),
        ("env: {A: ${var.n}}", "{n: A}", 15, "needs quotes"),
        ("env: ${var.n}", "{n: '{A: b}'}", 15, "must be a mapping"),
    ],
)
def test_a_bad_variable_is_refused(key, variables, line, said):
    found = problems(f"{with_agent(key)}vars: {variables}")
    assert any(at == line and said in message for at, message in found), found


def test_variables_cannot_blow_up():
    chain = {f"v{n}": f"${{var.v{n + 1}}}" * 10 for n in range(12)} | {"v12": "x"}
    text = f"{with_agent('env: {A: ' + json.dumps('${var.v0}') + '}')}vars: {json.dumps(chain)}"
    assert "too long" in problems(text)[0][1]


@given(
    st.text(st.sampled_from("a:-#[]{},&*!|>'\"%@`\n\t $~é\u00a0"), max_size=20) | st.just("null")
)
def test_any_text_stays_one_value_and_survives_printing(text):
    written = f"{with_agent('env:', '  A: ${var.a}')}vars: {json.dumps({'a': text})}"
    fleet = specs.load(written)
    assert fleet.tenants["sales"].agents["clerk"].env == {"A": text}
    assert specs.clerk(as_yaml(fleet.source.root)).env == {"A": text}


def test_a_secrets_command_runs_once_however_many_secrets_and_fields_name_it(tmp_path):
    command = ["sh", "-c", "echo >> runs; printf 'a: one\\nb: {c: two}'"]
    fields = {"A": "a", "B": "b.c", "C": "missing"}
    named = {name: {"command": command, "field": field} for name, field in fields.items()}
    fleet = spec.load(write(tmp_path, specs.document({"clerk": {"secrets": named}})))
    first, second, third = fleet.tenants["sales"].agents["clerk"].secrets.values()
    assert (secrets.resolve(first), secrets.resolve(second)) == (b"one", b"two")
    with pytest.raises(secrets.SecretError, match="has no value under `missing`"):
        secrets.resolve(third)
    assert (tmp_path / "runs").read_text() == "\n"
