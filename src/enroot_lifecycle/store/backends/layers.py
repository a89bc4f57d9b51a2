"""A registry's image, as an overlay on its layers. One more entry lists them, and so stands for the image."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from enroot_lifecycle.images.layer_list import LayerList
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.policy.facts import Item, key_of
from enroot_lifecycle.state import locks
from enroot_lifecycle.store import cover, entries, layers
from enroot_lifecycle.store.backend import Backend, Entry, Image, Lacking
from enroot_lifecycle.store.build import Build
from enroot_lifecycle.store.idmap import BUILDER
from enroot_lifecycle.store.layout import LAYERS, TOP
from enroot_lifecycle.store.overlay import NoOverlay
from enroot_lifecycle.store.share import Share
from enroot_lifecycle.text import digest


class Layers(Backend[LayerList]):
    takes = LayerList

    @contextmanager
    def prepare(self) -> Iterator[Image]:
        source, store = self.source, self.source.store
        # An overlay takes a directory only once. Below its own top copy, a repeated layer adds nothing.
        self.diff_ids = list(dict.fromkeys(self.file.diff_ids))
        shown = {key_of(name): name for name in sorted(entries.uses(store, self.account.uid))}
        for owner in (None, self.account):
            names = [shown.get(layers.key_of(diff_id, owner), "") for diff_id in self.diff_ids]
            if all(names):
                with self.node.state.lock(locks.image(key := _key(names)), source.deadline, shared=True):
                    if found := entries.whole_copy(store, key):
                        yield self._use(found, is_new=False)
                        return
        parts = self._require_layers()
        with self.node.state.lock(
            locks.image(key := _key([str(part.image) for part in parts])), source.deadline
        ):
            found = entries.whole_copy(store, key)
            yield self._use(found or self._list(key, parts), is_new=not found)

    def finish(self, image: Image) -> None:
        self.source.note_stored(image)

    def _require_layers(self) -> list[Item]:
        store, uid, owner = self.source.store, self.account.uid, self._owner()
        found = {each: entries.whole_copy(store, layers.key_of(each, owner)) for each in self.diff_ids}
        had = {each: e for each, e in found.items() if e and layers.is_shown(store, uid, str(e.image))}
        if len(had) == len(found):
            return list(had.values())
        self.source.order.require_unpacking(self.file.shown)
        lacking = [self.file.diff_ids.index(each) for each in found if each not in had]
        # A layer's files take no less than its download does.
        Share(self.source).require(
            sum(self.file.sizes[n] for n in lacking if not found[self.file.diff_ids[n]])
        )
        for entry in had.values():
            # So that they do not go with an earlier image while the others come.
            entries.note_use(store, uid, entry, entries.layer_of(self.file.shown))
        raise Lacking.these(lacking, own=bool(owner))

    def _owner(self) -> Account | None:
        try:
            self.source.probe(BUILDER)
            return None
        except NoOverlay:
            self.source.probe(self.account)
            self.source.notes.append(
                "its layers are this user's alone, since the node has no idmapped mounts"
            )
            return self.account

    def _list(self, key: str, parts: list[Item]) -> Item:
        source, store = self.source, self.source.store
        sizes = {str(part.image): part.size or 0 for part in parts}
        with Build(
            self.node, store, key, self.account.uid, self.file.shown, BUILDER, source.deadline
        ) as build:
            os.mkdir(f"{entries.tree_of(build.path)}/{TOP}")
            os.mkdir(f"{build.path}/{LAYERS}")
            for place, name in enumerate(sizes):
                os.mknod(f"{build.path}/{LAYERS}/{place:03}.{name}")
            # They come side by side.
            seconds = max(part.unpack_seconds or 0 for part in parts)
            build.finish(
                layers=sizes,
                seconds=seconds,
                size=sum(sizes.values()),
                inodes=sum(part.inodes or 0 for part in parts),
            )
            with self.node.state.lock(locks.edit(LAYERS), source.deadline):
                if not all(os.path.isdir(part.path) for part in parts):
                    raise NoOverlay("a layer was evicted before the others had come")
                return entries.describe(store, build.publish(key))

    def _use(self, entry: Item, is_new: bool) -> Image:
        store, name = self.source.store, str(entry.image)
        cover.note_checked(store, entry.path)
        entries.note_use(store, self.account.uid, entry, self.file.shown)
        below = [Entry(name=each, path=entries.tree_of(store.entry(each))) for each in store.layers_of(name)]
        how = "unpacked into the store" if is_new else "in the store"
        description = f"{len(self.file.diff_ids) - 1} layer(s) of {self.file.shown}, {how}"
        return Image(
            entries=[Entry(name=name), *below],
            description=description,
            is_new=is_new,
            size=entry.size,
            unpack_seconds=entry.unpack_seconds,
        )


def _key(names: list[str]) -> str:
    return digest(" ".join(names), 48)


BACKEND = Layers
