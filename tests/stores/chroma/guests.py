"""What a guest does through its proxy."""

import asyncio

from fleetspec.contract import layout
from fleetspec.scheduler.stores import naming
from fleetspec.scheduler.stores.chroma.proxy import Proxy
from tests.support.stores import Chroma, call_chroma

EVERYTHING = {"include": ["embeddings", "documents", "uris", "metadatas"]}


class Guest:
    def __init__(self, client, store):
        self.client, self.store, self.stores = client, store, [store]
        self.database = naming.place(store)
        self.collections = f"{Chroma.DATABASES}/{self.database}/collections"
        client.run(self._start())
        try:
            self.grant()
        except BaseException:
            self.close()
            raise

    async def _start(self):
        def spawn(work):
            self._serving = asyncio.create_task(work)

        self.proxy = Proxy(self.store, self.client.client.writes, spawn)

    def close(self):
        async def closing():
            self.proxy.close()
            await self._serving

        self.client.run(closing())

    def grant(self, password=None):
        url = self.client.url(self.store, password=password or f"of-{self.store.instance}")
        self.url = url.replace(f"{layout.HOST_ADDRESS}:8000", f"127.0.0.1:{self.proxy.port}")

    def ask(self, method, path="", content=None):
        """The status and the answer. `path` follows that of its collections."""
        return call_chroma(self.url, method, self.collections + path, content)

    def call(self, method, path="", content=None):
        status, answer = self.ask(method, path, content)
        assert status < 300, answer
        return answer

    def collection(self, name="facts", space="cosine", **fields):
        index = {"configuration": {"hnsw": {"space": space}}, "get_or_create": True}
        return self.call("POST", "", {"name": name, **index, **fields})["id"]

    def write(self, *facts, name="facts", **columns):
        columns = {"embeddings": [[0.1, 0.2, len(fact)] for fact in facts], **columns}
        records = {"ids": facts, "documents": facts, **columns}
        self.call("POST", f"/{self.collection(name)}/upsert", records)

    def records(self, name="facts"):
        found = self.call("POST", f"/{self.call('GET', f'/{name}')['id']}/get", EVERYTHING)
        columns = [found[key] for key in EVERYTHING["include"]]
        return dict(sorted(zip(found["ids"], zip(*columns, strict=True), strict=True)))

    def facts(self):
        names = sorted(each["name"] for each in self.call("GET"))
        return {name: list(self.records(name)) for name in names}

    def capture(self, **options):
        return self.client.capture(self.stores, **options)

    def restore(self, captures):
        self.client.restore(self.stores, captures)
        self.grant()
