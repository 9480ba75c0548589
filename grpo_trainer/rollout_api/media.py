"""The images of the queued groups. Each is stored once, in its group's transaction, and until its last use."""

from collections.abc import Iterable
from typing import Literal

from grpo_trainer.base.pictures import require_whole
from grpo_trainer.errors import Refused
from grpo_trainer.rollout_api.store import Store
from grpo_trainer.wire.atropos import PostedGroup
from grpo_trainer.wire.images import Image, by_reference
from grpo_trainer.wire.posted_images import read_images


class Media:
    """A use ends with the row of its group, in the queue or in replay. All but `image` run inside a transaction."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def take_from(self, group: PostedGroup, is_stored: bool) -> list[str]:
        """Store a group's images, and leave references in their place. Returns those. Raises UserError.

        Only a group that `is_stored` may refer to what is here already, since another's could go at any moment.
        """
        by_sequence = read_images(group.images, len(group.tokens), self.image if is_stored else None)
        for image in {each for images in by_sequence for each in images}:
            if not self._store.value("SELECT 1 FROM images WHERE reference = ?", image.reference):
                require_whole(image.content)
                self._store.execute("INSERT INTO images VALUES (?, ?)", image.reference, image.content)
                self._store.execute("INSERT OR IGNORE INTO released VALUES (?)", image.reference)  # Until it is used.
        group.images = [[each.reference for each in images] for images in by_sequence]
        group.messages = group.messages and list(map(by_reference, group.messages))
        return [each for references in group.images for each in references]

    def use(self, references: Iterable[str], group_id: int | None = None, replay_id: int | None = None) -> None:
        for reference in set(references):
            self._store.execute("INSERT INTO image_uses VALUES (?, ?, ?)", reference, group_id, replay_id)

    def used_by(self, kind: Literal["queued", "replay"], id_: int) -> list[str]:
        return [each for (each,) in self._store.execute(f"SELECT reference FROM image_uses WHERE {kind} = ?", id_)]

    def remove_unused(self) -> None:
        """Only at a transaction's end, since a group that moves to replay or back has no row for a moment."""
        self._store.execute(
            "DELETE FROM images WHERE reference IN (SELECT reference FROM released) "
            "AND NOT EXISTS (SELECT 1 FROM image_uses WHERE reference = images.reference)"
        )
        self._store.execute("DELETE FROM released")

    def image(self, reference: str) -> Image:
        if (content := self._store.value("SELECT content FROM images WHERE reference = ?", reference)) is None:
            raise Refused(404, f"No queued group has the image {reference:.80}.", code="image_missing")
        return Image(reference, content)
