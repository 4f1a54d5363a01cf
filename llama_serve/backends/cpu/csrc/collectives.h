// Collectives between the ranks of one machine, through memory that they all map.
#pragma once

#include <signal.h>

#include <cerrno>
#include <stdexcept>
#include <string>

#include "threads.h"

constexpr int64_t MAILBOX_FLOATS = 1 << 16;

// Two slots are enough: a rank can reuse one only after every other has entered the next round,
// and so has finished reading it.
struct Mailbox {
  alignas(64) std::atomic<uint64_t> round;
  alignas(64) float slots[2][MAILBOX_FLOATS];
};

struct Peers {  // as backend.py fills it in
  Mailbox* mailboxes;
  int64_t rank, size, timeout_ms;
  const int64_t *pids, *world_ranks;

  // Posts our floats, and returns the slot in which every rank's are now to be found.
  int exchange(const float* data, int64_t count) const {
    uint64_t round = mailboxes[rank].round + 1;
    std::copy_n(data, count, mailboxes[rank].slots[round % 2]);
    mailboxes[rank].round = round;
    for (int peer = 0; peer < size; peer++) wait_for(peer, round);
    return round % 2;
  }

  void wait_for(int peer, uint64_t round) const {
    auto arrived = [&] { return mailboxes[peer].round >= round; };
    if (spin_until(arrived)) return;
    auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(timeout_ms);
    for (; !arrived(); std::this_thread::sleep_for(std::chrono::microseconds(50))) {
      if (kill(pids[peer], 0) != 0 && errno == ESRCH)
        throw std::runtime_error("rank " + std::to_string(world_ranks[peer]) + " has died");
      if (std::chrono::steady_clock::now() > deadline)
        throw std::runtime_error("rank " + std::to_string(world_ranks[peer]) +
                                 " did not answer within --collective_timeout");
    }
  }
};

// Every rank adds in rank order, so all of them get the same bits.
inline void all_reduce(int64_t rows, const Peers* peers, int64_t width, float* x) {
  for (int64_t start = 0; start < rows * width; start += MAILBOX_FLOATS) {
    int64_t count = std::min(MAILBOX_FLOATS, rows * width - start);
    int slot = peers->exchange(x + start, count);
    for (int64_t i = 0; i < count; i += LANES) {
      Vec sum = {};
      for (int peer = 0; peer < peers->size; peer++)
        sum += load(peers->mailboxes[peer].slots[slot] + i);
      store(x + start + i, sum, count - i);
    }
  }
}

// Rank r holds columns edges[r] to edges[r + 1]. Only rank 0 has a `y`.
inline void gather(int64_t rows, const Peers* peers, const float* x, const int64_t* edges,
                   float* y) {
  auto width = [&](int rank) { return edges[rank + 1] - edges[rank]; };
  int64_t widest = 0;
  for (int peer = 0; peer < peers->size; peer++) widest = std::max(widest, width(peer));
  for (int64_t row = 0; row < rows; row++)
    for (int64_t start = 0; start < widest; start += MAILBOX_FLOATS) {
      auto count = [&](int rank) {
        return std::clamp<int64_t>(width(rank) - start, 0, MAILBOX_FLOATS);
      };
      int slot = peers->exchange(x + row * width(peers->rank) + start, count(peers->rank));
      for (int peer = 0; y && peer < peers->size; peer++)
        std::copy_n(peers->mailboxes[peer].slots[slot], count(peer),
                    y + row * edges[peers->size] + edges[peer] + start);
    }
}
