// Writes one row's share of a group or a header, in the layouts of formats.h.
#pragma once

#include <bit>
#include <cstring>

#include "formats.h"

namespace baton {

static_assert(std::endian::native == std::endian::little);

using Quads = uint32_t[kGroup / 4];  // a group's values, a byte each

struct LaneWriter {
  char* field;
  int lane;

  template <class T>
  void put(T value) {
    std::memcpy(field + lane * sizeof value, &value, sizeof value);
    field += kLanes * sizeof value;
  }

  template <int kBits>
  void put_values(const Quads& quads) {
    if constexpr (kBits == 8) {
      for (uint32_t quad : quads) put(quad);
    } else if constexpr (kBits == 6) {
      for (int q = 0; q < 8; q += 4) {
        for (int i = 0; i < 3; i++) put(quads[q + i] | (quads[q + 3] << (6 - 2 * i) & 0xc0c0c0c0));
      }
    } else {
      for (int q = 0; q < 8; q += 2) put((quads[q] & 0x0f0f0f0f) | (quads[q + 1] & 0x0f0f0f0f) << 4);
      if constexpr (kBits == 5) {
        uint32_t tops = 0;
        for (int q = 0; q < 8; q++) tops |= (quads[q] >> 4 & 0x01010101) << q;
        put(tops);
      }
    }
  }
};

}  // namespace baton
