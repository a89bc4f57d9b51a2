"""A registry's image, as an overlay on its layers. One more entry lists them, and so stands for the image."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from enroot_lifecycle.images.layer_list import LayerList
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.policy.facts import Item, key_of
from enroot_lifecycle.state import locks
from enroot_lifecycle.store import entries, layers, share
from enroot_lifecycle.store.backend import Backend, Image, Lacking
from enroot_lifecycle.store.build import Build
from enroot_lifecycle.store.idmap import BUILDER
from enroot_lifecycle.store.layout import LAYERS, TOP
from enroot_lifecycle.store.overlay import NoOverlay
from enroot_lifecycle.text import digest


class Layers(Backend[LayerList]):
    takes = LayerList

    @contextmanager
    def prepare(self) -> Iterator[Image]:
        state, what = self.node.state, f"{len(self.file.diff_ids) - 1} layer(s) of {self.file.shown}"
        # An overlay takes a directory only once. Below its own top copy, a repeated layer adds nothing.
        diff_ids = list(dict.fromkeys(self.file.diff_ids))
        shown = {key_of(name): name for name in sorted(entries.uses(self.store, self.account.uid))}
        for owner in (None, self.account):
            names = [shown.get(layers.key_of(diff_id, owner), "") for diff_id in diff_ids]
            if all(names):
                with state.lock(locks.image(key := _key(names)), self.deadline, shared=True):
                    if found := entries.whole_copy(self.store, key):
                        yield self.source.use(found, what, is_new=False)
                        return
        parts = self._require_layers(diff_ids)
        key = _key([str(part.image) for part in parts])
        with state.lock(locks.image(key), self.deadline):
            found = entries.whole_copy(self.store, key)
            yield self.source.use(found or self._list(key, parts), what, is_new=not found)

    def finish(self, image: Image) -> None:
        self.source.note_stored(image)

    def _require_layers(self, diff_ids: list[str]) -> list[Item]:
        store, uid, owner = self.store, self.account.uid, self._owner()
        found = {each: entries.whole_copy(store, layers.key_of(each, owner)) for each in diff_ids}
        had = {each: e for each, e in found.items() if e and layers.is_shown(store, uid, str(e.image))}
        if len(had) == len(found):
            return list(had.values())
        self.order.require_unpacking(self.file.shown)
        place_of = self.file.diff_ids.index
        # A layer's files take no less than its download does.
        share.require(self.source, sum(self.file.sizes[place_of(each)] for each in found if not found[each]))
        for entry in had.values():
            # So that they do not go with an earlier image while the others come.
            entries.note_use(store, uid, entry, entries.layer_of(self.file.shown))
        raise Lacking("own" if owner else "shared", [place_of(each) for each in found if each not in had])

    def _owner(self) -> Account | None:
        try:
            self.source.probe(BUILDER)
            return None
        except NoOverlay:
            self.source.probe(self.account)
        self.source.notes.append("its layers are this user's alone, since the node has no idmapped mounts")
        return self.account

    def _list(self, key: str, parts: list[Item]) -> Item:
        node, store, deadline = self.node, self.store, self.deadline
        sizes = {str(part.image): part.size or 0 for part in parts}
        inodes = sum(part.inodes or 0 for part in parts)
        # They come side by side.
        seconds = max(part.unpack_seconds or 0 for part in parts)
        with Build(node, store, key, self.account.uid, self.file.shown, BUILDER, deadline) as build:
            os.mkdir(f"{entries.tree_of(build.path)}/{TOP}")
            os.mkdir(f"{build.path}/{LAYERS}")
            for place, name in enumerate(sizes):
                os.mknod(f"{build.path}/{LAYERS}/{place:03}.{name}")
            build.finish(layers=sizes, seconds=seconds, size=sum(sizes.values()), inodes=inodes)
            with node.state.lock(locks.edit(LAYERS), deadline):
                if not all(os.path.isdir(part.path) for part in parts):
                    raise NoOverlay("a layer was evicted before the others had come")
                return entries.describe(store, build.publish(key))


def _key(names: list[str]) -> str:
    return digest(" ".join(names), 48)


BACKEND = Layers
