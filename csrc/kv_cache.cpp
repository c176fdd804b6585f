#include "kv_cache.h"

#include <algorithm>

#include "machine.h"
#include "memory.h"

namespace baton {

KVCache::KVCache(int layers, int heads, int size, int pages) : layers(layers), heads(heads), size(size), pages(pages) {
  require(layers > 0 && layers <= 1024 && heads > 0 && heads <= 1024, "layers and heads must be from 1 to 1024");
  require(size > 0 && size <= 1024 && size % 2 == 0, "the head size must be even and at most 1024");
  require(pages > 0 && pages <= 1 << 26, "pages must be from 1 to 2^26");
  data_ = map_memory(pages * page_halves() * sizeof(Half));
}

void KVCache::check(std::span<const int32_t> slots) const {
  for (int slot : slots) require(slot >= 0 && slot < pages * kPageTokens, "a slot is outside the KV cache");
}

void KVCache::put(int slot, int layer, int head, const Half* key_and_value) {
  Half* keys = share(slot / kPageTokens, layer, head);
  const int offset = slot % kPageTokens;
  for (int i = 0; i < size; i++) keys[i * kPageTokens + offset] = key_and_value[i];
  std::copy_n(key_and_value + size, size, keys + size * kPageTokens + offset * padded(size));
}

// Both go head by head within a run of 16 slots: a head's share of a page stays in the first-level cache.
void KVCache::read(std::span<const int32_t> slots, Half* rows) const {
  check(slots);
  for (size_t first = 0; first < slots.size(); first += kPageTokens) {
    for (int head = 0; head < layers * heads; head++) {
      for (size_t row = first; row < std::min(slots.size(), first + kPageTokens); row++) {
        const Half* keys = share(slots[row] / kPageTokens, 0, head);
        const int offset = slots[row] % kPageTokens;
        Half* out = rows + row * row_halves() + size_t(head) * 2 * size;
        for (int i = 0; i < size; i++) out[i] = keys[i * kPageTokens + offset];
        std::copy_n(keys + size * kPageTokens + offset * padded(size), size, out + size);
      }
    }
  }
}

void KVCache::write(std::span<const int32_t> slots, const Half* rows) {
  check(slots);
  for (size_t first = 0; first < slots.size(); first += kPageTokens) {
    for (int head = 0; head < layers * heads; head++) {
      for (size_t row = first; row < std::min(slots.size(), first + kPageTokens); row++) {
        put(slots[row], 0, head, rows + row * row_halves() + size_t(head) * 2 * size);
      }
    }
  }
}

}  // namespace baton
