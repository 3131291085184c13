"""Refuses a well-formed spec that would leak data or credentials."""

from fleetspec.spec.context import INSTANCE, Context
from fleetspec.spec.groups import named_stores


def check_safety(context: Context) -> None:
    _check_stores(context)


def _check_stores(context: Context) -> None:
    for group_name, group in context.document.consistency_groups.items():
        for name, within, store in named_stores(group):
            at = ("consistency_groups", group_name, *within)
            if context.report.is_damaged(*at):
                continue
            key = {"command": "capture", "redis": "prefix"}.get(store.type, "schema")
            where = "its commands" if store.type == "command" else f"its `{key}`"
            if store.has_one_place and not store.shared:
                context.report.add(
                    (*at, key),
                    f"the store `{name}` has no {INSTANCE} in {where}, so all instances would "
                    f"share data that is never captured, restored or erased; put {INSTANCE} in "
                    f"{where}, or add `shared: true` if that is meant",
                )
            elif store.shared and not store.has_one_place:
                context.report.add(
                    (*at, "shared"),
                    f"the store `{name}` says `shared: true`, but each instance has its own "
                    f"place in it; remove `shared`, or write {where} without {INSTANCE}",
                )
            elif store.type == "command" and not (store.shared or store.erase):
                context.report.add(
                    at,
                    f"the store `{name}` has no `erase`, so it would keep the data of erased "
                    f'users and of drills; add erase: [PROGRAM, "{INSTANCE}"]',
                )
