#include "memory.h"

#include <sys/mman.h>

#include <cstdint>
#include <mutex>
#include <new>

namespace baton {

std::shared_ptr<char> map_memory(size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  const size_t length = bytes + kHugePage;
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  char* start = static_cast<char*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
  return {start, [mapping, length](char*) { munmap(mapping, length); }};
}

std::shared_ptr<char> weight_memory(size_t bytes) {
  constexpr size_t kBlock = 64 << 20;
  if (bytes > kBlock / 2) return map_memory(bytes);
  static std::mutex mutex;
  static std::weak_ptr<char> current;
  static size_t used = 0;
  std::lock_guard lock(mutex);
  std::shared_ptr<char> block = current.lock();
  if (!block || used + bytes > kBlock) {
    current = block = map_memory(kBlock);
    used = 0;
  }
  char* start = block.get() + used;
  used += (bytes + 63) / 64 * 64;
  return {block, start};
}

}  // namespace baton
