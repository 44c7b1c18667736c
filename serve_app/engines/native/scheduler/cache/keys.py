"""Prefix caching keys, for the engine's cache, the host tier and the router alike."""

from collections.abc import Sequence
from hashlib import sha256

from msgspec import msgpack

from serve_app.executor.request import Request

Key = bytes


class KeyChain:
    """A key for each full block of one sequence, hashed when first asked for.

    A block's key covers its tokens, the images that start in it, and the key before it. The chain's
    root covers all else that KV depends on or is fenced by: the weights, the adapter and the salt.
    A tuned prompt's virtual tokens have the same ids whatever their vectors are, so the adapter
    tells those apart too.
    The hash is cryptographic, so that no prompt can be made to collide with another.
    """

    def __init__(self, request: Request, block_tokens: int, weights_version: str = "") -> None:
        adapter = request.adapter and (request.adapter.kind, request.adapter.content_id)
        root = ascii((weights_version, adapter, request.cache_salt))
        self._keys = [sha256(root.encode()).digest()]
        self._block_tokens = block_tokens
        self._images: dict[int, bytes] = {}  # by the first token of their block
        for image in request.images:
            start = image.spans[0][0] + (
                request.adapter.num_virtual_tokens if request.adapter else 0
            )
            block_start = start - start % block_tokens
            placed = start.to_bytes(4, "little") + image.digest
            self._images[block_start] = self._images.get(block_start, b"") + placed

    @property
    def root(self) -> Key:
        return self._keys[0]

    def first(self, count: int, tokens: Sequence[int]) -> list[Key]:
        """The keys of the first `count` blocks of `tokens`, which only ever grow at their end."""
        keys, size = self._keys, self._block_tokens
        for start in range((len(keys) - 1) * size, count * size, size):
            block = msgpack.encode(tokens[start : start + size])  # the quickest way to bytes
            keys.append(sha256(keys[-1] + block + self._images.get(start, b"")).digest())
        return keys[1 : count + 1]

    def copy(self) -> "KeyChain":
        """Beams do this at every step, and `copy.copy` would take several times as long."""
        chain = object.__new__(KeyChain)
        chain.__dict__ = self.__dict__ | {"_keys": self._keys.copy()}
        return chain
