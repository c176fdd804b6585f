#include "cache.h"

#include <algorithm>
#include <cstring>

#include "memory.h"

namespace baton {
namespace {

size_t layer_page_bytes(const LayerCache& layer) { return layer.heads * head_halves(layer.size) * sizeof(Half); }
bool is_paged(const LayerCache& layer) { return layer.heads && !layer.ring_pages; }

using EightHalves = uint16_t __attribute__((vector_size(16)));

// Interleaving the upper four rows with the lower four, three times over, transposes them.
void transpose_eight(const Half* from, size_t from_stride, Half* to, size_t to_stride) {
  EightHalves rows[8], next[8];
  for (int i = 0; i < 8; i++) std::memcpy(&rows[i], from + i * from_stride, sizeof(EightHalves));
  for (int round = 0; round < 3; round++) {
    for (int i = 0; i < 4; i++) {
      next[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      next[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
    for (int i = 0; i < 8; i++) rows[i] = next[i];
  }
  for (int i = 0; i < 8; i++) std::memcpy(to + i * to_stride, &rows[i], sizeof(EightHalves));
}

// For the next head, whose pieces are too short for the processor to fetch ahead by itself.
void prefetch(const Half* start, size_t count) {
  for (size_t i = 0; i < count; i += 64 / sizeof(Half)) __builtin_prefetch(start + i);
}

// From [rows][columns] to [columns][rows]. One element at a time, this cost a hand-off more than its transport did.
void transpose(const Half* from, size_t from_stride, Half* to, size_t to_stride, int rows, int columns) {
  const int block_rows = rows / 8 * 8, block_columns = columns / 8 * 8;
  for (int row = 0; row < block_rows; row += 8) {
    for (int column = 0; column < block_columns; column += 8) {
      transpose_eight(from + row * from_stride + column, from_stride, to + column * to_stride + row, to_stride);
    }
  }
  for (int row = block_columns == columns ? block_rows : 0; row < rows; row++) {
    for (int column = row < block_rows ? block_columns : 0; column < columns; column++) {
      to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
}

}  // namespace

Cache::Cache(std::vector<LayerCache> layers, int pages, int states)
    : pages(pages), states(states), layers_(std::move(layers)) {
  require(pages > 0 && pages <= 1 << 26, "pages must be from 1 to 2^26");
  require(states >= 0 && states <= 1 << 16 && layers_.size() <= 4096, "there are too many states or layers");
  for (const LayerCache& layer : layers_) {
    require(layer.heads >= 0 && layer.heads <= 1024, "a layer has at most 1024 heads");
    require(layer.size >= 0 && layer.size <= kLargestHead && layer.size % 2 == 0,
            "the head size must be even and at most 1024");
    require(layer.ring_pages >= 0 && layer.ring_pages <= 1 << 16 && layer.floats <= 1 << 30, "a state is too large");
    offsets_.push_back(is_paged(layer) ? page_bytes_ : state_bytes_);
    if (is_paged(layer)) {
      page_bytes_ += layer_page_bytes(layer);
      row_halves_ += 2 * layer.heads * layer.size;
    } else {
      state_bytes_ += layer.ring_pages * layer_page_bytes(layer) + (layer.floats * sizeof(float) + 63) / 64 * 64;
    }
  }
  // At a round distance, one head's pages would all fall into the same few sets of the second-level cache.
  page_stride_ = page_bytes_ + (page_bytes_ > 0 && page_bytes_ % (64 << 10) == 0 ? 4096 : 0);
  page_data_ = map_memory(pages * page_stride_);
  state_data_ = map_memory(states * state_bytes_);
}

const LayerCache& Cache::layer(int index) const {
  require(index >= 0 && size_t(index) < layers_.size(), "the layer is outside the cache");
  return layers_[index];
}

Half* Cache::page(int index) const {
  require(index >= 0 && index < pages, "a page is outside the cache");
  return reinterpret_cast<Half*>(page_data_.get() + index * page_stride_);
}

std::span<char> Cache::state(int index) const {
  require(index >= 0 && index < states, "a state is outside the cache");
  return {state_data_.get() + index * state_bytes_, state_bytes_};
}

KVPages Cache::pages_of(int index, int head, const Span& span) const {
  const LayerCache& layer = layers_[index];
  const auto share = [&](char* data) {
    return reinterpret_cast<Half*>(data + offsets_[index]) + head * head_halves(layer.size);
  };
  if (is_paged(layer)) return {share(page_data_.get()), page_stride_ / sizeof(Half), span.pages.data(), 0};
  return {share(state(span.state).data()), layer_page_bytes(layer) / sizeof(Half), nullptr, layer.ring_pages};
}

void put_key_and_value(Half* share, int offset, int size, const Half* key_and_value) {
  for (int i = 0; i < size; i++) share[i * kPageTokens + offset] = key_and_value[i];
  std::copy_n(key_and_value + size, size, share + size * kPageTokens + offset * padded(size));
}

// Head by head within a page, so that a head's share of it stays in the first-level cache.
template <class Each>
void Cache::each_head_of_rows(std::span<const int32_t> table, int begin, int count, Each each) const {
  require(begin >= 0 && count >= 0 && size_t(begin) + count <= table.size() * kPageTokens, "there are too few pages");
  for (int first = begin, end = begin + count; first < end;) {
    const int last = std::min(end, (first / kPageTokens + 1) * kPageTokens);
    Half* share = page(table[first / kPageTokens]);
    size_t column = 0;
    for (const LayerCache& layer : layers_) {
      for (int head = 0; is_paged(layer) && head < layer.heads; head++) {
        prefetch(share + head_halves(layer.size), head_halves(layer.size));
        each(share, first % kPageTokens, last - first, layer.size, (first - begin) * row_halves_ + column);
        share += head_halves(layer.size);
        column += 2 * layer.size;
      }
    }
    first = last;
  }
}

void Cache::read(std::span<const int32_t> table, int begin, int count, Half* rows) const {
  each_head_of_rows(table, begin, count, [&](const Half* share, int offset, int tokens, int size, size_t at) {
    transpose(share + offset, kPageTokens, rows + at, row_halves_, size, tokens);
    const Half* values = share + size * kPageTokens + offset * padded(size);
    for (int i = 0; i < tokens; i++) std::copy_n(values + i * padded(size), size, rows + at + i * row_halves_ + size);
  });
}

void Cache::write(std::span<const int32_t> table, int begin, int count, const Half* rows) {
  each_head_of_rows(table, begin, count, [&](Half* share, int offset, int tokens, int size, size_t at) {
    for (int i = 0; i < tokens; i++) prefetch(rows + at + i * row_halves_ + 2 * size, 2 * size);
    transpose(rows + at, row_halves_, share + offset, kPageTokens, tokens, size);
    Half* values = share + size * kPageTokens + offset * padded(size);
    for (int i = 0; i < tokens; i++) std::copy_n(rows + at + i * row_halves_ + size, size, values + i * padded(size));
  });
}

void Cache::copy_page(int source, int target) { std::memmove(page(target), page(source), page_bytes_); }

void Cache::copy_state(int source, int target, int tokens) {
  require(tokens >= 0, "a state cannot have fewer than no tokens");
  const char* from = state(source).data();
  char* to = state(target).data();
  for (size_t index = 0; index < layers_.size(); index++) {
    const LayerCache& layer = layers_[index];
    if (is_paged(layer)) continue;
    const size_t filled = std::min(layer.ring_pages, tokens / kPageTokens + 1) * layer_page_bytes(layer);
    std::memmove(to + offsets_[index], from + offsets_[index], filled + layer.floats * sizeof(float));
  }
}

}  // namespace baton
