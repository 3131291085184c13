"""The Firecracker releases that fleetspec knows."""

from fleetspec.policy.compatibility import release_number

DEFAULT_VERSION = "1.16.2"
OLDEST_USABLE = (1, 12, 0)

# The SHA-256 of each official archive, by version and architecture.
CHECKSUMS = {
    "1.15.1": {
        "x86_64": "d4a32ab2322d887ca1bc4a4e7afa9cc35393e6362dfc2b3becb389d362e4275a",
        "aarch64": "00654ac1e702a22744121ea9f10a4f792ebd7c3a744cba587dfac9fcb79b41a5",
    },
    "1.16.0": {
        "x86_64": "bd04e26952d4e158085778c6230a0b383d2619c319182e27eaa9d61a212e92d6",
        "aarch64": "531c713cdbc37d4b8bc2533d851aabc0267096afa1768086a37672abb668efd7",
    },
    "1.16.1": {
        "x86_64": "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
        "aarch64": "8d0e69f6d6f9a1724551f607f18504052c16c1828ee3d4d7b6e6c73380871e0e",
    },
    "1.16.2": {
        "x86_64": "32e3cdcd4081f91fe2b024a266f57dcb3b4e5fec5033e0cb22467ad7f7820bda",
        "aarch64": "751365040ca3dde7616c5a1d97cc1304674fae469ce02993104eab22f5961950",
    },
    "1.17.0": {
        "x86_64": "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558",
        "aarch64": "e351ebe4f7a16b5873bbd51005d2e6767103cff4d5ebc829df2d3f95a93e2256",
    },
}


def official_url(version: str, architecture: str = "x86_64") -> str:
    return (
        "https://github.com/firecracker-microvm/firecracker/releases/download/"
        f"v{version}/firecracker-v{version}-{architecture}.tgz"
    )


def flaw(version: str) -> str | None:
    """Return why a release needs `allow_unsupported`, if it does."""
    release = release_number(version)
    if release < (1, 13, 2) or release == (1, 14, 0):
        return "is out of support, and its jailer can be made to overwrite files (CVE-2026-1386)"
    if release < (1, 16, 0):
        return "is out of support"
    if release < (1, 16, 2):
        return "can lose the channel to a guest after a resume"
    return None
