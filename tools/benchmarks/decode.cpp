// Times decoding from shuffled pages, and prefill in the layouts of a serving engine, in bf16 with 32 heads over 8 of
// dim 128. Every call is replayed from a CUDA graph and timed by experimental::time_on_gpu, and sampled rows are
// checked against float64. Without a GPU it runs tiny shapes on the CPU, which only tests this program.
//
//   bench_decode [decode|prefill]
#include <chrono>
#include <cstdio>
#include <future>
#include <string>

#include "support/numbers.hpp"

namespace example {
namespace {

constexpr std::int64_t heads = 32, kv_heads = 8, dim = 128, page_size = 16;
constexpr std::int64_t page_elements = page_size * kv_heads * dim;

using MakeInputs = std::function<maskl::Inputs(Copy)>;

struct Timing {
  double forward_us, update_us, error;
};

class Bench {
 public:
  explicit Bench(Device device) : stream(device), shrink(device == Device::cpu() ? 128 : 1) {}

  /// `out` is laid out like the inputs' q.
  Timing measure(const maskl::Attention& attention, const MakeInputs& inputs, Bf16s& out) const {
    const maskl::Inputs in = inputs(Copy::device);
    const auto output = [&](Copy copy) {
      Tensor like_q = inputs(copy).q;
      like_q.data = out.list(copy).data;
      return like_q;
    };
    std::ranges::fill(out.host, 0);
    out.upload();
    const Buffer home(stream.device(), attention.plan_bytes(in));
    const Buffer scratch(stream.device(), attention.workspace_bytes(in));
    const maskl::RunOptions options{.stream = stream.handle(), .workspace = scratch.workspace()};
    maskl::Plan plan = attention.plan(in, {.stream = stream.handle(), .workspace = home.workspace()});
    const DeviceGraph forward(stream, [&] { attention.forward(plan, in, {.out = output(Copy::device)}, options); });
    const DeviceGraph update(stream, [&] { plan.update({.stream = stream.handle()}); });
    stream.synchronize();
    const std::vector<double> ms = time({[&] { update.replay(nullptr); }, [&] { forward.replay(nullptr); }});
    out.download();
    return {1000 * ms[1], 1000 * ms[0], worst_error(attention, inputs(Copy::host), output(Copy::host))};
  }

  /// Prints one line, which `remark` ends.
  void report(const std::string& name, const Timing& timing, const char* remark, double figure) {
    const bool is_right = timing.error <= accuracy_bound;
    std::printf("%-44s %9.1f us   update %6.1f us   error %.1e%s   ", name.c_str(), timing.forward_us, timing.update_us,
                timing.error, is_right ? "" : " WRONG");
    std::printf(remark, figure);
    std::puts("");
    std::fflush(stdout);
    passed = passed && is_right;
  }

  DeviceStream stream;
  std::int64_t shrink;  ///< What lengths are divided by.
  Noise noise;
  bool passed = true;

 private:
  std::vector<double> time(const std::vector<std::function<void()>>& calls) const {
    if (stream.device() != Device::cpu()) return maskl::experimental::time_on_gpu(stream.device(), calls);
    std::vector<double> times;
    for (const auto& call : calls) {
      const auto start = std::chrono::steady_clock::now();
      call();
      times.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
    }
    return times;
  }

  /// Over the last row of the first, the middle and the last sequence.
  static double worst_error(const maskl::Attention& attention, const maskl::Inputs& host, const Tensor& out) {
    const auto* starts = host.cu_seqlens_q ? static_cast<const std::int32_t*>(host.cu_seqlens_q->data) : nullptr;
    const std::int64_t last = starts != nullptr ? host.cu_seqlens_q->shape[0] - 2 : host.q.shape[0] - 1;
    double worst = 0;
    for (std::int64_t b = 0; b <= last; b += std::max<std::int64_t>(last / 2, 1)) {
      const std::int64_t rows = starts != nullptr ? starts[b + 1] - starts[b] : host.q.shape[2];
      worst = std::max(worst, row_error(attention, host, out, b, rows - 1));
    }
    return worst;
  }
};

/// [pages, page size, kv_heads, dim]. The device's pages repeat a few random ones, which are all that the host keeps.
class Pool {
 public:
  static constexpr std::int64_t distinct_pages = 251;

  Pool(Bench& bench, std::int64_t pages)
      : device_(bench.stream.device()),
        pages_(pages),
        distinct_(bench.stream, bench.noise.values(distinct_pages * page_elements)),
        memory_(device_, pages * page_elements * sizeof(Bf16)) {
    for (std::int64_t page = 0; page < pages; page += distinct_pages) {
      bench.stream.copy(static_cast<Bf16*>(memory_.data()) + page * page_elements, distinct_.list(Copy::device).data,
                        std::min(distinct_pages, pages - page) * page_elements * sizeof(Bf16));
    }
  }

  Tensor view(Copy copy) const {
    if (copy == Copy::host) return distinct_.view(copy, {distinct_pages, page_size, kv_heads, dim}).transposed(1, 2);
    return Tensor::view(memory_.data(), DType::bf16, device_, {pages_, page_size, kv_heads, dim}).transposed(1, 2);
  }

 private:
  Device device_;
  std::int64_t pages_;
  Bf16s distinct_;
  Buffer memory_;
};

void decode(Bench& bench, const maskl::Attention& causal, const maskl::Attention& streaming) {
  struct Case {
    const maskl::Attention& attention;
    std::int64_t batch, keys, kept_keys;
  };
  const std::int64_t pages = std::int64_t{64} * 8192 / page_size / bench.shrink;
  const Pool k(bench, pages), v(bench, pages);
  Ints table(bench.stream, shuffled_pages(pages));
  bench.stream.synchronize();
  for (std::int32_t& page : table.host) page %= Pool::distinct_pages;

  for (const Case& each : {Case{causal, 64, 8192, 8192}, Case{causal, 1, 131072, 131072}, Case{causal, 8, 2048, 2048},
                           Case{streaming, 64, 8192, 1028}}) {
    const std::int64_t batch = each.batch, keys = each.keys / bench.shrink;
    const Bf16s q(bench.stream, bench.noise.values(batch * heads * dim));
    Bf16s out(bench.stream, std::vector<Bf16>(q.host.size()));
    const Ints lengths(bench.stream, std::vector<std::int32_t>(batch, keys));
    const auto inputs = [&](Copy copy) {
      return maskl::Inputs{.q = q.view(copy, {batch, heads, 1, dim}),
                           .k = k.view(copy),
                           .v = v.view(copy),
                           .q_offset = maskl::align_end,
                           .kv_lens = lengths.list(copy),
                           .page_table = table.view(copy, {batch, keys / page_size})};
    };
    const Timing timing = bench.measure(each.attention, inputs, out);
    const auto bytes = static_cast<double>(batch * std::min(keys, each.kept_keys) * 2 * kv_heads * dim * sizeof(Bf16));
    bench.report("decode " + std::to_string(batch) + " x " + std::to_string(keys) + ", " + each.attention.source().mask,
                 timing, "%.2f TB/s", bytes / timing.forward_us / 1e6);
  }
}

/// One set of tokens, in several layouts.
class Prefill {
 public:
  explicit Prefill(Bench& bench)
      : bench_(bench),
        tokens_(32768 / bench.shrink),
        q_(bench.stream, bench.noise.values(tokens_ * heads * dim)),
        k_(bench.stream, bench.noise.values(tokens_ * kv_heads * dim)),
        v_(bench.stream, bench.noise.values(tokens_ * kv_heads * dim)),
        out_(bench.stream, std::vector<Bf16>(q_.host.size())) {}

  /// The documents' lengths are log-normal.
  void packed_beside_masked(const maskl::Attention& causal, const maskl::Attention& documents, int median) {
    std::mt19937 random;
    std::lognormal_distribution<double> length(std::log(static_cast<double>(median) / bench_.shrink), 1);
    std::vector<std::int32_t> starts{0}, ids;
    std::int64_t longest = 0;
    while (starts.back() < tokens_) {
      const auto tokens = std::clamp<std::int64_t>(std::llround(length(random)), 1, tokens_ - starts.back());
      ids.insert(ids.end(), tokens, static_cast<std::int32_t>(starts.size()));
      starts.push_back(static_cast<std::int32_t>(ids.size()));
      longest = std::max(longest, tokens);
    }
    const Ints doc(bench_.stream, ids), cu_seqlens(bench_.stream, starts);
    const auto masked = [&](Copy copy) {
      maskl::Inputs in = contiguous(copy, 1);
      in.params = {{"doc", doc.list(copy)}};
      return in;
    };
    const auto packed = [&](Copy copy) {
      return maskl::Inputs{.q = q_.view(copy, {tokens_, heads, dim}),
                           .k = k_.view(copy, {tokens_, kv_heads, dim}),
                           .v = v_.view(copy, {tokens_, kv_heads, dim}),
                           .cu_seqlens_q = cu_seqlens.list(copy),
                           .cu_seqlens_kv = cu_seqlens.list(copy),
                           .max_q_len = longest,
                           .max_kv_len = longest};
    };
    const std::string name = "prefill " + std::to_string(starts.size() - 1) + " documents, ";
    const Timing first = bench_.measure(documents, masked, out_);
    compare(name + "under a mask", first, name + "packed", bench_.measure(causal, packed, out_));
  }

  void paged_beside_contiguous(const maskl::Attention& causal, std::int64_t batch) {
    const std::int64_t length = tokens_ / batch, pages = tokens_ / page_size;
    const Ints table(bench_.stream, shuffled_pages(pages));
    const Ints lengths(bench_.stream, std::vector<std::int32_t>(batch, length));
    const auto paged = [&](Copy copy) {
      return maskl::Inputs{.q = contiguous(copy, batch).q,
                           .k = contiguous(copy, pages).k,
                           .v = contiguous(copy, pages).v,
                           .q_offset = 0,
                           .kv_lens = lengths.list(copy),
                           .page_table = table.view(copy, {batch, length / page_size})};
    };
    const std::string name = "prefill " + std::to_string(batch) + " x " + std::to_string(length) + ", ";
    const Timing first = bench_.measure(
        causal, [&](Copy copy) { return contiguous(copy, batch); }, out_);
    compare(name + "contiguous", first, name + "paged", bench_.measure(causal, paged, out_));
  }

 private:
  maskl::Inputs contiguous(Copy copy, std::int64_t batch) const {
    const auto view = [&](const Bf16s& array, std::int64_t head_count) {
      return array.view(copy, {batch, tokens_ / batch, head_count, dim}).transposed(1, 2);
    };
    return {.q = view(q_, heads), .k = view(k_, kv_heads), .v = view(v_, kv_heads)};
  }

  void compare(const std::string& first_name, const Timing& first, const std::string& second_name,
               const Timing& second) {
    bench_.report(first_name, first, "%.2f x", 1);
    bench_.report(second_name, second, "%.2f x", second.forward_us / first.forward_us);
  }

  Bench& bench_;
  std::int64_t tokens_;
  Bf16s q_, k_, v_, out_;
};

bool run(const std::string& part) {
  if (!part.empty() && part != "decode" && part != "prefill") {
    throw std::invalid_argument("usage: bench_decode [decode|prefill]");
  }
  const Device device = best_device();
  const maskl::Attention causal = maskl::compile({.mask = "causal"});
  const maskl::Attention streaming = maskl::compile({.mask = "kv < 4 || window(1024)"});
  const maskl::Attention documents = maskl::compile({.mask = "causal && doc[q] == doc[kv]"});
  const auto prepare = [](const maskl::Attention& attention, const maskl::Signature& signature) {
    return std::async(std::launch::async, &maskl::Attention::prepare, attention, signature);
  };
  std::array compiling{prepare(causal, {.device = device, .paged = true}), prepare(causal, {.device = device}),
                       prepare(streaming, {.device = device, .paged = true}),
                       prepare(documents, {.device = device, .params = {{"doc", DType::i32, 1, true}}})};
  Bench bench(device);
  for (std::future<void>& each : compiling) each.get();

  if (part != "prefill") decode(bench, causal, streaming);
  if (part != "decode") {
    Prefill prefill(bench);
    for (const int median : {2000, 300}) prefill.packed_beside_masked(causal, documents, median);
    prefill.paged_beside_contiguous(causal, 4);
  }
  return bench.passed;
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  try {
    return example::run(argc > 1 ? argv[1] : "") ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
