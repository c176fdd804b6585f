"""What each kind of layer remembers. An engine sees only two sizes: bytes a token, and bytes of a sequence's state."""

from dataclasses import dataclass

PAGE_TOKENS = 16

# A ring takes its whole size from the first token on. A wider window would cost short requests more than it saves.
WIDEST_RING = 2048


@dataclass(frozen=True)
class FullKV:
    """Keys and values of every position, in pages that sequences with a common prefix share."""

    heads: int
    head_size: int

    @property
    def token_bytes(self) -> int:
        return 2 * self.heads * self.head_size * 2


@dataclass(frozen=True)
class WindowKV:
    """Keys and values of the last `window` positions, in a ring within the state. Page p lies at p % ring_pages."""

    heads: int
    head_size: int
    window: int

    def ring_pages(self, longest_span: int) -> int:
        """A span is stored before it attends, and must not overwrite what its first token sees."""
        return -(-(self.window + longest_span) // PAGE_TOKENS)


@dataclass(frozen=True)
class Recurrent:
    """Floats within the state, which every token changes. They count as zero at position 0."""

    floats: int


LayerCache = FullKV | WindowKV | Recurrent


@dataclass(frozen=True)
class CacheShape:
    """A layer that reads another's keys and values has no entry."""

    layers: tuple[LayerCache, ...]

    @property
    def token_bytes(self) -> int:
        return sum(layer.token_bytes for layer in self.layers if isinstance(layer, FullKV))

    @property
    def has_windows(self) -> bool:
        return any(isinstance(layer, WindowKV) for layer in self.layers)

    @property
    def is_recurrent(self) -> bool:
        """Whether a token can be taken back only by returning to an earlier copy of the state."""
        return any(isinstance(layer, Recurrent) for layer in self.layers)

    def state_bytes(self, longest_span: int) -> int:
        """Before any padding."""
        total = 0
        for layer in self.layers:
            if isinstance(layer, WindowKV):
                total += layer.ring_pages(longest_span) * PAGE_TOKENS * FullKV(layer.heads, layer.head_size).token_bytes
            elif isinstance(layer, Recurrent):
                total += 4 * layer.floats
        return total
