// Results as bits, to compare instruction sets in one process and processors across machines.
#pragma once

#include <bit>
#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

struct Bits {
  std::vector<uint32_t> words;

  // All NaNs are one value: processors differ in the sign and payload that they give it, and nothing reads those.
  void add(float value) { words.push_back(value == value ? std::bit_cast<uint32_t>(value) : 0x7fc00000); }
  void add(int value) { words.push_back(value); }

  template <class T>
  void add(const std::vector<T>& values) {
    for (const T& value : values) add(value);
  }

  bool operator==(const Bits&) const = default;

  // tests/native/run compares these lines with tests/native/hashes.txt.
  void print(const std::string& name) const {
    uint64_t hash = 0xcbf29ce484222325;  // FNV-1a, a word at a time
    for (uint32_t word : words) hash = (hash ^ word) * 0x100000001b3;
    std::printf("%s %016llx\n", name.c_str(), static_cast<unsigned long long>(hash));
  }
};

inline int failures = 0;

inline void expect(bool condition, const std::string& otherwise) {
  if (!condition) std::fprintf(stderr, "FAILED: %s\n", otherwise.c_str());
  failures += !condition;
}
