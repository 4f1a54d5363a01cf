// The plain C interface. Python writes calls down as 64-bit words, and `run` plays them in order:
// each is a kernel's address, then its arguments. Every kernel also gets the number of rows.
#include <utility>

#include "attention.h"
#include "collectives.h"
#include "elementwise.h"
#include "experts.h"
#include "indexer.h"
#include "linear.h"
#include "ngram_table.h"
#include "quantized.h"
#include "recurrent.h"
#include "sample.h"
#include "streams.h"

using Word = uint64_t;
using Entry = const Word* (*)(int64_t rows, const Word* arguments);  // returns the next call

template <class... Args, size_t... I>
void apply(void (*kernel)(int64_t, Args...), int64_t rows, const Word* words,
           std::index_sequence<I...>) {
  static_assert(((sizeof(Args) == sizeof(Word)) && ...),
                "arguments are int64_t, double or pointers");
  kernel(rows, read<Args>(words + I)...);
}

template <class... Args>
constexpr size_t arity(void (*)(int64_t, Args...)) {
  return sizeof...(Args);
}

#define EXPORT extern "C" __attribute__((visibility("default")))
#define KERNEL(name)                                                   \
  EXPORT const Word* kernel_##name(int64_t rows, const Word* words) {  \
    apply(name, rows, words, std::make_index_sequence<arity(name)>{}); \
    return words + arity(name);                                        \
  }

KERNEL(touch_pages)
KERNEL(pack)
KERNEL(swap_read_pattern)
KERNEL(embed)
KERNEL(embed_images)
KERNEL(linear)
KERNEL(pack_quantized)
KERNEL(embed_quantized)
KERNEL(linear_quantized)
KERNEL(linear_by_head)
KERNEL(add)
KERNEL(norm_rows)
KERNEL(add_norm)
KERNEL(act_and_mul)
KERNEL(route)
KERNEL(experts)
KERNEL(rope_table)
KERNEL(rotate_and_cache)
KERNEL(rotate_and_cache_latent)
KERNEL(attend)
KERNEL(select_keys)
KERNEL(causal_conv)
KERNEL(delta_rule)
KERNEL(add_norm_streams)
KERNEL(mix_streams)
KERNEL(gate_streams)
KERNEL(silu)
KERNEL(sigmoid_gate)
KERNEL(read_token_ids)
KERNEL(embed_ngrams)
KERNEL(mask_logits)
KERNEL(sample)
KERNEL(all_reduce)
KERNEL(gather)

// Returns null, or what went wrong.
EXPORT const char* run(const Word* calls, int64_t num_words, int64_t rows, Pool* threads) {
  thread_local std::string failure;
  pool = threads;
  try {
    for (const Word* end = calls + num_words; calls < end;)
      calls = read<Entry>(calls)(rows, calls + 1);
    return nullptr;
  } catch (const std::exception& error) {
    return (failure = error.what()).c_str();
  }
}

// Never freed: its threads live as long as the process. Any build of this library may use it.
EXPORT Pool* make_pool(int64_t size) { return new Pool(size); }

EXPORT const int64_t vector_bits = VECTOR_BITS, panel_size = PANEL, input_unit = INPUT_UNIT,
                     max_head_dim = MAX_HEAD_DIM, mailbox_bytes = sizeof(Mailbox),
                     rounds_to_bf16 = COUPLED;
