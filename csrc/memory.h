// Zeroed memory that costs nothing until it is touched, on huge pages where the system has them.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace baton {

std::shared_ptr<char> map_memory(size_t bytes);

// Weights are packed side by side into shared mappings, because most matrices are smaller than a huge page.
std::shared_ptr<char> weight_memory(size_t bytes);

// A buffer aligned to cache lines that only grows. Growing discards its contents.
template <class T>
class Scratch {
 public:
  T* reserve(size_t count) {
    const size_t lines = (count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line);
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines);
    return data();
  }

  T* data() { return reinterpret_cast<T*>(lines_.data()); }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace baton
