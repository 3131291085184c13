"""An instance's login and the progress of its restore, which are kept on the server.

Each login is the metadata of an empty collection, in a database that no guest can reach. So a
password that any host revokes is revoked on all of them.
"""

import hashlib
import hmac

import msgspec

from fleetspec.scheduler.stores import naming, probe
from fleetspec.scheduler.stores.chroma.api import Api, Collection, Refused, parsed

DATABASE = f"{naming.STAGING}logins"

_PATH = f"{probe.CHROMA_DATABASES}/{DATABASE}/collections"


class Login(msgspec.Struct, frozen=True, kw_only=True):
    password_hash: str = ""  # empty while it is revoked
    mark: str = ""
    staged: str = ""  # the token of the restore whose collections are all staged
    staged_fingerprint: str = ""
    switched: str = ""  # the token of the last restore
    # That restore left `loaded_fingerprint`, which stands for its capture's.
    loaded_fingerprint: str = ""
    captured_fingerprint: str = ""

    def admits(self, password: str) -> bool:
        return hmac.compare_digest(self.password_hash, hashed(password))


def hashed(password: str) -> str:
    """Passwords are random and long, so a fast hash is enough."""
    return hashlib.sha256(password.encode(errors="replace")).hexdigest()


async def read(api: Api) -> Login:
    return _login(await api.find(f"{_PATH}/{naming.user(api.store)}"))


async def change(api: Api, **fields: str) -> None:
    name = naming.user(api.store)
    if (found := await api.find(f"{_PATH}/{name}")) is None:
        await api.create_database(DATABASE)
        found = await api.ask(Collection, "POST", _PATH, {"name": name, "get_or_create": True})
    if (login := msgspec.structs.replace(_login(found), **fields)) != _login(found):
        await api.call("PUT", f"{_PATH}/{found.id}", {"new_metadata": login})


async def marks(api: Api) -> dict[str, str]:
    await api.create_database(DATABASE)
    return {each.name: _login(each).mark async for each, _ in api.listing(_PATH)}


async def delete(api: Api) -> None:
    try:
        await api.call("DELETE", f"{_PATH}/{naming.user(api.store)}")
    except Refused as error:
        if not error.is_missing:
            raise


def _login(collection: Collection | None) -> Login:
    return msgspec.convert(parsed(collection.metadata) if collection else {}, Login)
