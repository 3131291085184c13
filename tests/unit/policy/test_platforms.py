"""Where saved memory may run."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.contract.manifest import Platform
from fleetspec.policy import compatibility

AVX2, RTM = 1 << 5, 1 << 11


def platform(kernel="6.12.48+deb13-amd64", **features):
    features = {"7.0.ebx": features["ebx"]} if features else {}
    return Platform(architecture="x86_64", cpu="a cpu", kernel=kernel, features=features)


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("6.12.96+deb13-cloud-amd64", "6.12.100+deb13-cloud-amd64"),
        ("6.1.0-9-amd64", "6.1.0-40-amd64"),
        ("6.8.0-85-generic", "6.8.0-101-generic"),
        ("6.12.9", "6.12.10"),
    ],
)
def test_memory_follows_a_patch_and_not_its_rollback(earlier, later):
    assert compatibility.incompatibility(platform(earlier), platform(later)) is None
    why = compatibility.incompatibility(platform(later), platform(earlier))
    assert why == f"it was saved under the host kernel {later}, and this host has {earlier}"


@pytest.mark.parametrize(
    ("one", "other"),
    [("6.1.0-40-amd64", "6.12.48+deb13-amd64"), ("6.1.5", "6.10.5"), ("custom", "6.1.0")],
)
def test_memory_never_changes_series(one, other):
    assert not compatibility.kernel_keeps_memory(one, other)
    assert not compatibility.kernel_keeps_memory(other, one)


@given(st.text(max_size=64) | st.from_regex(r"\A[0-9.+-]{1,20}\Z"))
def test_every_kernel_runs_its_own_memory(kernel):
    assert compatibility.kernel_keeps_memory(kernel, kernel)


def test_a_lost_feature_is_named_and_a_new_one_does_no_harm():
    before, after = platform(ebx=AVX2 | RTM | 1 << 29), platform(ebx=AVX2)
    assert compatibility.incompatibility(before, after).endswith("(rtm, CPUID 7.0.ebx bit 29)")
    assert compatibility.incompatibility(after, before) is None


def test_a_guest_keeps_its_features_and_takes_the_kernel_that_it_runs_under():
    here = platform("6.12.57+deb13-amd64", ebx=AVX2 | RTM)
    assert compatibility.after_load(platform(ebx=AVX2), here) == platform(here.kernel, ebx=AVX2)


def test_a_snapshot_that_records_no_features_runs_and_takes_the_hosts():
    here = platform(ebx=AVX2)
    assert compatibility.incompatibility(platform(), here) is None
    assert compatibility.after_load(platform(), here) == here
