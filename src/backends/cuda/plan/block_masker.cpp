// Builds a plan at any block size, and reads its tiles back.
#include "backends/cuda/backend.hpp"
#include "backends/cuda/plan/planner.hpp"
#include "core/lazy.hpp"

namespace maskl::cuda {
namespace {

template <class T>
std::vector<T> download(const T* source, std::int64_t count, Device device, Stream stream) {
  std::vector<T> host(static_cast<std::size_t>(count));
  copy_to_host(host.data(), source, host.size() * sizeof(T), device, stream);
  return host;
}

Block block_of(const abi::TileWord& word, std::int64_t bit) {
  if ((word.kept >> bit & 1) == 0) return Block::empty;
  return (word.dropped >> bit & 1) != 0 ? Block::partial : Block::full;
}

class DeviceBlockMasker final : public runtime::BlockMasker {
 public:
  DeviceBlockMasker(passes::Optimised program, Device device)
      : program_(std::move(program)), mask_(ProgramData::of_mask(program_)), device_(device), gpu_(gpu_of(device)) {}

  BlockMask block_mask(const runtime::Problem& problem, std::int64_t block_rows, std::int64_t block_columns,
                       const runtime::Queue& queue) const override {
    const ContextScope scope(gpu_);
    const abi::Batch& batch = problem.batch;
    const TileShape tile{std::clamp<std::int64_t>(batch.q.max_len, 1, block_rows),
                         std::clamp<std::int64_t>(batch.kv.max_len, 1, block_columns)};
    std::vector<std::uint64_t> data;
    const auto lay_out = [&](Carver& memory) {
      mask_.pack(problem, memory, data);
      return lay_out_plan(batch, traits_of(mask_), tile, false, memory);
    };
    Carver measure;
    lay_out(measure);
    const experimental::DeviceBuffer buffer(device_, measure.bytes());
    Carver memory(buffer.data());
    const abi::Plan plan = lay_out(memory);
    planner().launch(plan, data.data(), stream_of(queue.stream));
    return read_back(plan, queue.stream);
  }

 private:
  const Planner& planner() const {
    return planner_.get([&] { return std::make_unique<Planner>(Module(Planner::source(mask_), gpu_), mask_, gpu_); });
  }

  BlockMask read_back(const abi::Plan& plan, Stream stream) const {
    const abi::Grid& grid = plan.grid;
    const std::int64_t row_count = std::int64_t{grid.heads} * grid.rows.slots;
    const std::int64_t row_words = grid.key_spans.per_sequence;
    const std::vector<abi::TileWord> words = download(plan.words, row_count * row_words, device_, stream);
    BlockMask mask{.batch = grid.sequences,
                   .heads = grid.heads,
                   .rows = ceil_div(grid.batch.q.max_len, grid.rows.size),
                   .columns = ceil_div(grid.batch.kv.max_len, grid.tile_columns),
                   .evaluated = static_cast<std::int64_t>(download(plan.tried_count, 1, device_, stream)[0])};
    mask.blocks.resize(static_cast<std::size_t>(mask.batch * mask.heads * mask.rows * mask.columns));
    for (const abi::TileRow& row : download(plan.rows, row_count, device_, stream)) {
      if (row.first_query < 0) continue;
      const std::int64_t plane = row.b * mask.heads + row.id / grid.rows.slots;
      Block* blocks = mask.blocks.data() + (plane * mask.rows + row.first_query / grid.rows.size) * mask.columns;
      const std::int64_t end = std::min<std::int64_t>(row.end_tile, mask.columns);
      for (std::int64_t column = row.first_tile; column < end; ++column) {
        blocks[column] = block_of(words[row.id * row_words + column / abi::span_tiles], column % abi::span_tiles);
      }
    }
    return mask;
  }

  passes::Optimised program_;
  ProgramData mask_;
  Device device_;
  const Gpu& gpu_;
  Lazy<Planner> planner_;
};

}  // namespace

std::unique_ptr<runtime::BlockMasker> make_block_masker(passes::Optimised program, Device device) {
  return std::make_unique<DeviceBlockMasker>(std::move(program), device);
}

std::string block_masker_source(const passes::Optimised& program) {
  return Planner::source(ProgramData::of_mask(program));
}

}  // namespace maskl::cuda
