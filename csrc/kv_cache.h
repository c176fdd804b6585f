// Keys and values in float16, as [page][layer][head], so that only pages in use are ever touched.
#pragma once

#include <memory>
#include <span>

#include "kernels.h"

namespace baton {

class KVCache {
 public:
  KVCache(int layers, int heads, int size, int pages);

  // Copies between slots and rows of [layer][head][key, value][size].
  void read(std::span<const int32_t> slots, Half* rows) const;
  void write(std::span<const int32_t> slots, const Half* rows);

  // Stores one head's [key, value][size]. The slot is not checked.
  void put(int slot, int layer, int head, const Half* key_and_value);

  size_t row_halves() const { return size_t(layers) * heads * 2 * size; }
  size_t page_halves() const { return size_t(layers) * heads * head_halves(size); }
  Half* share(int page, int layer, int head) const {
    return reinterpret_cast<Half*>(data_.get()) + page * page_halves() + (layer * heads + head) * head_halves(size);
  }

  const int layers, heads, size, pages;

 private:
  void check(std::span<const int32_t> slots) const;

  std::shared_ptr<char> data_;
};

}  // namespace baton
