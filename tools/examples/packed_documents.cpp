// Causal attention within packed documents, through the C++ API. The documents are this system's header files, at
// four bytes a token. It runs on the GPU if there is one, and checks sampled rows against float64.
//
//   packed_documents [FILE]    FILE receives the document ids, for masklc's --bind doc=FILE
#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <random>
#include <stdexcept>
#include <vector>

#include "maskl/experimental.hpp"
#include "maskl/maskl.hpp"

namespace {

namespace experimental = maskl::experimental;
using maskl::Device;
using maskl::DType;
using maskl::Tensor;

using Bf16 = std::uint16_t;  // the upper half of a float

constexpr std::int64_t dim = 128;
constexpr double accuracy_bound = 4e-3;

std::vector<std::int32_t> document_ids(std::size_t tokens) {
  std::vector<std::filesystem::path> headers;
  for (const auto& entry : std::filesystem::directory_iterator("/usr/include")) {
    if (entry.is_regular_file()) headers.push_back(entry.path());
  }
  if (headers.empty()) throw std::runtime_error("/usr/include holds no header files");
  std::ranges::sort(headers);
  std::vector<std::int32_t> ids;
  for (std::int32_t id = 0; ids.size() < tokens; ++id) {
    ids.insert(ids.end(), std::filesystem::file_size(headers[id % headers.size()]) / 4 + 1, id);
  }
  ids.resize(tokens);
  return ids;
}

/// Drawn from a pool, because hundreds of millions of fresh samples would take far longer than the attention.
std::vector<Bf16> normal_values(std::size_t count, unsigned seed) {
  std::minstd_rand generator(seed);
  std::normal_distribution<float> normal;
  std::vector<Bf16> pool(1 << 16), values(count);
  for (Bf16& value : pool) value = std::bit_cast<std::uint32_t>(normal(generator)) >> 16;
  for (Bf16& value : values) value = pool[generator() % pool.size()];
  return values;
}

/// Stands in for an application's own GPU memory.
class Memory {
 public:
  explicit Memory(Device device) : device_(device) {}

  Tensor copy_of(Tensor tensor) {
    if (device_ == Device::cpu()) return tensor;
    auto& buffer = buffers_.emplace_back(device_, tensor.elements() * maskl::size_of(tensor.dtype));
    buffer.upload(tensor.data);
    tensor.data = buffer.data();
    tensor.device = device_;
    return tensor;
  }

  void copy_back(const Tensor& copy, void* host) const {
    for (const auto& buffer : buffers_) {
      if (buffer.data() == copy.data) buffer.download(host);
    }
  }

  void wait() const {
    if (device_ != Device::cpu()) experimental::synchronize(device_);
  }

 private:
  Device device_;
  std::vector<experimental::DeviceBuffer> buffers_;
};

/// The largest relative L2 error of any head, over a few rows of each.
double worst_error(const maskl::Attention& attention, const maskl::Inputs& host, const Tensor& out) {
  constexpr std::int64_t samples = 8;
  const std::int64_t heads = out.shape[1], tokens = out.shape[2];
  double worst = 0;
  for (std::int64_t head = 0; head < heads; ++head) {
    std::vector<experimental::RowIndex> rows;
    for (std::int64_t sample = 1; sample <= samples; ++sample) {
      rows.push_back({.h = head, .row = sample * tokens / samples - 1 - head});
    }
    const auto wanted = experimental::reference(attention, host, rows);
    double error = 0, norm = 0;
    for (std::int64_t sample = 0; sample < samples; ++sample) {
      const Bf16* row = static_cast<const Bf16*>(out.data) + head * out.strides[1] + rows[sample].row * out.strides[2];
      for (std::int64_t column = 0; column < dim; ++column) {
        error += std::pow(std::bit_cast<float>(std::uint32_t{row[column]} << 16) - wanted[sample].out[column], 2);
        norm += std::pow(wanted[sample].out[column], 2);
      }
    }
    worst = std::isnan(error) ? INFINITY : std::max(worst, std::sqrt(error / norm));
  }
  return worst;
}

void save(const std::vector<std::int32_t>& ids, const std::string& path) {
  std::ofstream file(path);
  for (const std::int32_t id : ids) file << id << '\n';
  if (!file.flush()) throw std::runtime_error("cannot write " + path);
}

bool run(const char* ids_path) {
  const bool on_gpu = experimental::environment().gpu.found;
  const std::int64_t tokens = on_gpu ? 32768 : 8192, heads = on_gpu ? 32 : 4, kv_heads = heads / 4;

  const std::vector<std::int32_t> doc = document_ids(32768);
  if (ids_path != nullptr) save(doc, ids_path);
  const std::vector<Bf16> q = normal_values(tokens * heads * dim, 1);
  const std::vector<Bf16> k = normal_values(tokens * kv_heads * dim, 2), v = normal_values(k.size(), 3);
  std::vector<Bf16> result(q.size());

  // Models hold [batch, length, heads, dim]. A transposed view gives attention its order without a copy.
  const auto view = [&](const std::vector<Bf16>& data, std::int64_t head_count) {
    return Tensor::view(data.data(), DType::bf16, Device::cpu(), {1, tokens, head_count, dim}).transposed(1, 2);
  };
  const Tensor ids = Tensor::view(doc.data(), DType::i32, Device::cpu(), {tokens});
  const maskl::Inputs host{
      .q = view(q, heads), .k = view(k, kv_heads), .v = view(v, kv_heads), .params = {{"doc", ids}}};
  Memory memory(on_gpu ? Device::cuda() : Device::cpu());
  const maskl::Inputs in{.q = memory.copy_of(host.q),
                         .k = memory.copy_of(host.k),
                         .v = memory.copy_of(host.v),
                         .params = {{"doc", memory.copy_of(ids)}}};
  const Tensor out = memory.copy_of(view(result, heads));

  const maskl::Attention attention = maskl::compile({.mask = "q>=kv && doc[q]==doc[kv]"});
  const maskl::Plan plan = attention.plan(in);  // once a step...
  attention.forward(plan, in, {.out = out});    // ...and this for every layer. The first call compiles the kernel.
  memory.wait();

  const auto start = std::chrono::steady_clock::now();
  attention.forward(plan, in, {.out = out});
  memory.wait();
  const std::chrono::duration<double, std::milli> elapsed = std::chrono::steady_clock::now() - start;

  memory.copy_back(out, result.data());
  const double error = worst_error(attention, host, view(result, heads));
  std::printf("%s\n%ld tokens in %d documents, %ld heads over %ld, bf16: %.2f ms on the %s\n",
              attention.source().mask.c_str(), tokens, doc[tokens - 1] + 1, heads, kv_heads, elapsed.count(),
              on_gpu ? "GPU" : "CPU");
  std::printf("error against float64: %.1e, %s the bound of %.0e\n", error, error <= accuracy_bound ? "within" : "PAST",
              accuracy_bound);
  return error <= accuracy_bound;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc > 1 ? argv[1] : nullptr) ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
