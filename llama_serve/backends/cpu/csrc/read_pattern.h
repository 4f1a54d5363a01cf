// How a product of few rows reads its weights. It waits on memory, and the way of reading that
// keeps the most requests in flight differs by processor. No pattern changes a result.
#pragma once

#include "vec.h"

constexpr int MAX_STREAMS = 16;

struct ReadPattern {    // as in read_pattern.py
  int64_t streams;      // panels that a thread reads in turn
  int64_t ahead_bytes;  // how far ahead each is prefetched
  int64_t into_l2;      // instead of L1

  INLINE void prefetch(const void* stream, int64_t bytes) const {
    const char* ahead = static_cast<const char*>(stream) + ahead_bytes;
    int64_t is_far = into_l2;
    if (!__builtin_constant_p(is_far)) asm volatile("" : "+r"(is_far));  // GCC would copy the loop.
    if (is_far) {
      UNROLLED for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(ahead + at, 0, 2);
    } else {
      UNROLLED for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(ahead + at, 0, 3);
    }
  }
};

// This stands until a faster one is measured. A late Zen reads best in one stream.
inline ReadPattern read_pattern = IS_LATE_ZEN ? ReadPattern{1, 8192, 0} : ReadPattern{8, 1024, 0};

// As a kernel, so that it never runs in the middle of a product.
inline void swap_read_pattern(int64_t, ReadPattern* other) { std::swap(read_pattern, *other); }
