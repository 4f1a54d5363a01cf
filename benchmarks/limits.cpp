// Measure this machine's ceilings: bytes read from memory per second, then multiply-adds per second
// in fp32, in bf16, and of 8-bit inputs with 8-bit and with 4-bit weights.
// usage: limits THREADS    Prints the five figures, with 0 where the processor has no instructions
// for the purpose. Each is the best of many tries, since noise can only lower it.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

// kChains: enough independent sums to hide the latency, and few enough to stay in registers.
#if defined(__AVX512BW__)
constexpr int kVectorBytes = 64, kChains = 24;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32, kChains = 12;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kChains = 24;
#else
constexpr int kVectorBytes = 16, kChains = 12;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Words = long __attribute__((vector_size(kVectorBytes), may_alias));

constexpr size_t kLineBytes = 64, kMiB = 1 << 20;

// Make the compiler believe that a result is needed.
template <class T>
void keep(T value) {
  asm volatile("" : : "m"(value));
}

// The seconds that work(thread) takes on all threads at once, at the best of some tries.
template <class Work>
double best_seconds(int num_threads, int num_tries, Work work) {
  double best = 1e9;
  while (num_tries--) {
    auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> others;
    for (int thread = 1; thread < num_threads; thread++) others.emplace_back(work, thread);
    work(0);
    for (auto& other : others) other.join();
    std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::min(best, elapsed.count());
  }
  return best;
}

// Read a buffer as several interleaved streams, since one stream cannot keep a core's memory
// requests in flight. kLocality picks the cache to prefetch into: 3 is L1, 2 is L2.
template <int kLocality>
void read_streams(const char* data, size_t bytes, int num_streams, size_t prefetch_bytes) {
  size_t stride = bytes / num_streams;
  Words sum = {};
  for (size_t offset = 0; offset < stride; offset += kLineBytes) {
    for (const char* line = data + offset; line < data + bytes; line += stride) {
      if (prefetch_bytes) __builtin_prefetch(line + prefetch_bytes, 0, kLocality);
      sum ^= *reinterpret_cast<const Words*>(line);  // one load brings in the whole line
    }
  }
  keep(sum);
}

double read_bytes_per_second(int num_threads, int page_advice) {
  size_t cache_bytes = std::max(0L, sysconf(_SC_LEVEL3_CACHE_SIZE));
  size_t wanted = std::max({1024 * kMiB, 16 * cache_bytes, 64 * kMiB * num_threads});
  // An odd number of lines in every 16th, so that the streams fall into different cache sets.
  size_t share = (wanted / num_threads / (16 * kLineBytes) | 0x55) * 16 * kLineBytes;
  size_t bytes = share * num_threads;
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    std::perror("mmap");
    std::exit(1);
  }
  madvise(mapping, bytes, page_advice);
  auto part = [&](int thread) { return static_cast<char*>(mapping) + thread * share; };
  // Each thread touches its own part first, which places it in that thread's NUMA node.
  best_seconds(num_threads, 1, [&](int thread) { std::memset(part(thread), 1, share); });

  double best = 1e9;
  auto attempt = [&](auto read, int num_streams, size_t prefetch_bytes) {
    auto work = [&](int thread) { read(part(thread), share, num_streams, prefetch_bytes); };
    best = std::min(best, best_seconds(num_threads, 2, work));
  };
  for (int num_streams : {1, 2, 4, 8, 16}) {
    for (size_t prefetch_bytes : {0, 512, 4096}) {
      attempt(read_streams<3>, num_streams, prefetch_bytes);
      if (prefetch_bytes) attempt(read_streams<2>, num_streams, prefetch_bytes);
    }
  }
  munmap(mapping, bytes);
  return bytes / best;
}

// The rate of add_products(sum, operand), which adds kProducts products to each 32-bit lane. All
// stays in registers, with no loads, unpacking or scales: no real kernel can be faster.
template <int kProducts, class AddProducts>
double multiply_adds_per_second(int num_threads, AddProducts add_products) {
  constexpr long kSteps = 2'000'000 / kProducts;
  double seconds = best_seconds(num_threads, 40, [&](int) {
    volatile float tiny = 1e-9f;  // opaque to the compiler, and too small to overflow the sums
    Floats operand = Floats{} + tiny, sums[kChains];
#pragma GCC unroll 32
    for (int i = 0; i < kChains; i++) sums[i] = operand + float(i + 1);
    for (long step = 0; step < kSteps; step++) {
#pragma GCC unroll 32
      for (int i = 0; i < kChains; i++) add_products(sums[i], operand);
    }
#pragma GCC unroll 32
    for (int i = 0; i < kChains; i++) keep(sums[i]);
  });
  return double(num_threads) * kSteps * kChains * (kVectorBytes / 4) * kProducts / seconds;
}

double fp32_rate(int num_threads) {
  return multiply_adds_per_second<1>(num_threads, [](Floats& sum, Floats x) { sum += sum * x; });
}

// The rest is in assembly, since a compiler would compute a product that never changes only once.
// %0 is the sum, %1 and %2 are spare registers, and %3 is the operand.
#if defined(__aarch64__)
#define REGISTER "w"
#else
#define REGISTER "v"
#endif
#define RATE(num_products, code)                                                               \
  multiply_adds_per_second<num_products>(num_threads, [](Floats& sum, Floats x) {              \
    Floats a, b;                                                                               \
    asm volatile(code : "+" REGISTER(sum), "=&" REGISTER(a), "=&" REGISTER(b) : REGISTER(x));  \
  })

double bf16_rate([[maybe_unused]] int num_threads) {
#if defined(__AVX512BF16__)
  return RATE(2, "vdpbf16ps %3, %3, %0");
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  return std::max(RATE(2, "bfdot %0.4s, %3.8h, %3.8h"), RATE(4, "bfmmla %0.4s, %3.8h, %3.8h"));
#else
  return 0;
#endif
}

double int8_rate([[maybe_unused]] int num_threads) {
#if defined(__AVX512VNNI__)
  return RATE(4, "vpdpbusd %3, %3, %0");
#elif defined(__AVXVNNI__)
  return RATE(4, "%{vex%} vpdpbusd %3, %3, %0");
#elif defined(__AVX2__)
  return RATE(4, "vpmaddubsw %3, %3, %1; vpmaddwd %3, %1, %1; vpaddd %1, %0, %0");
#elif defined(__ARM_FEATURE_MATMUL_INT8)
  return std::max(RATE(4, "sdot %0.4s, %3.16b, %3.16b"), RATE(8, "smmla %0.4s, %3.16b, %3.16b"));
#elif defined(__ARM_FEATURE_DOTPROD)
  return RATE(4, "sdot %0.4s, %3.16b, %3.16b");
#else
  return 0;
#endif
}

// A group of 32 products with 4-bit weights fits in 16-bit sums, which are widened only once.
double int4_rate([[maybe_unused]] int num_threads) {
#if defined(__AVX2__)
  return RATE(32,
              "vpmaddubsw %3, %3, %1; .rept 7; vpmaddubsw %3, %3, %2; vpaddw %2, %1, %1; .endr;"
              "vpmaddwd %3, %1, %1; vpaddd %1, %0, %0");
#else
  return 0;
#endif
}

int main(int argc, char** argv) {
  int num_threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (num_threads < 1) {
    std::fputs("usage: limits THREADS\n", stderr);
    return 2;
  }
  // Over several passes, so that a burst of other load cannot spoil every try of one rate.
  double bandwidth = 0, rates[4] = {};
  auto try_rates = [&] {
    double* best = rates;
    for (auto rate : {fp32_rate, bf16_rate, int8_rate, int4_rate}) {
      *best = std::max(*best, rate(num_threads));
      best++;
    }
  };
  try_rates();
  for (int page_advice : {MADV_HUGEPAGE, MADV_NOHUGEPAGE}) {
    bandwidth = std::max(bandwidth, read_bytes_per_second(num_threads, page_advice));
    try_rates();
  }
  std::printf("%.0f %.0f %.0f %.0f %.0f\n", bandwidth, rates[0], rates[1], rates[2], rates[3]);
}
