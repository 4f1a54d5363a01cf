// How a product of few rows reads its weights. It waits on memory, and the way of reading that
// keeps the most requests in flight differs by processor. No pattern changes a result.
#pragma once

#include "vec.h"

constexpr int MAX_STREAMS = 16;

enum CacheLevel { L2 = 2, L1 = 3 };  // as __builtin_prefetch numbers them

template <CacheLevel INTO>
INLINE void prefetch(const void* start, int64_t bytes) {
  UNROLLED for (int64_t at = 0; at < bytes; at += 64)
    __builtin_prefetch(static_cast<const char*>(start) + at, 0, INTO);
}

struct ReadPattern {    // as in read_pattern.py
  int64_t streams;      // panels that a thread reads in turn
  int64_t ahead_bytes;  // how far ahead each is prefetched
  int64_t into_l2;      // instead of L1

  INLINE void prefetch_ahead(const void* stream, int64_t bytes) const {
    const char* ahead = static_cast<const char*>(stream) + ahead_bytes;
    int64_t is_far = into_l2;
    asm volatile("" : "+r"(is_far));  // Or GCC would copy the caller's loop for each value.
    is_far ? prefetch<L2>(ahead, bytes) : prefetch<L1>(ahead, bytes);
  }
};

// This stands until a faster one is measured. A late Zen reads best in one stream.
inline ReadPattern read_pattern = IS_LATE_ZEN ? ReadPattern{1, 8192, 0} : ReadPattern{8, 1024, 0};

// As a kernel, so that it never runs in the middle of a product.
inline void swap_read_pattern(int64_t, ReadPattern* other) { std::swap(read_pattern, *other); }
