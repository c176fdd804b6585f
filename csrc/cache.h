// What layers remember: pages of keys and values, and a state for each sequence.
//
// Pages are [page][layer][head] and states [state][layer], so that only those in use are ever touched.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "batch.h"
#include "kernels.h"

namespace baton {

// Keys and values in pages, or in a ring within the state, or else `floats` of recurrent state.
struct LayerCache {
  int heads = 0, size = 0, ring_pages = 0;
  size_t floats = 0;
};

class Cache {
 public:
  Cache(std::vector<LayerCache> layers, int pages, int states);

  const LayerCache& layer(int index) const;
  KVPages pages_of(int layer, int head, const Span&) const;
  float* recurrent_state(int layer, const Span& span) const {
    return reinterpret_cast<float*>(state(span.state).data() + offsets_[layer]);
  }

  // Copies between positions from `begin` on and rows of [paged layer][head][key, value][size].
  void read(std::span<const int32_t> pages, int begin, int count, Half* rows) const;
  void write(std::span<const int32_t> pages, int begin, int count, const Half* rows);
  void copy_page(int source, int target);

  std::span<char> state(int index) const;
  // Of a sequence that has `tokens` tokens: the rest of a ring is left untouched.
  void copy_state(int source, int target, int tokens);

  size_t row_halves() const { return row_halves_; }
  size_t state_bytes() const { return state_bytes_; }

  const int pages, states;

 private:
  template <class Each>
  void each_head_of_rows(std::span<const int32_t> pages, int begin, int count, Each) const;
  Half* page(int index) const;

  std::vector<LayerCache> layers_;
  std::vector<size_t> offsets_;  // in bytes, within a page or a state
  size_t page_bytes_ = 0, page_stride_ = 0, state_bytes_ = 0, row_halves_ = 0;
  std::shared_ptr<char> page_data_, state_data_;
};

// Stores [key, value][size] in one head's share of a page.
void put_key_and_value(Half* share, int offset, int size, const Half* key_and_value);

}  // namespace baton
