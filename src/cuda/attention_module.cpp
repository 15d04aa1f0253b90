#include "cuda/attention_module.hpp"

#include <array>

#include "cuda/emit/program.hpp"
#include "cuda/planner.hpp"

namespace maskl::cuda {

const Gpu& attention_gpu(Device device) {
  const Gpu& gpu = gpu_of(device);
  if (gpu.capability != 90) {
    fail(ErrorCode::unsupported, "attention needs a Hopper GPU (sm_90), and GPU {} is {} ({})", device.index, gpu.name,
         gpu.arch());
  }
  return gpu;
}

Formats Formats::of(const Signature& signature) {
  if (signature.dtype != DType::bf16 && signature.dtype != DType::f16) {
    fail(ErrorCode::unsupported, "attention on a GPU takes bf16 or f16, not {}", name_of(signature.dtype));
  }
  const DType kv_dtype = signature.kv_dtype.value_or(signature.dtype);
  if (kv_dtype != signature.dtype && kv_dtype != DType::e4m3) {
    fail(ErrorCode::unsupported, "on a GPU, keys and values are {}, as the queries are, or e4m3, not {}",
         name_of(signature.dtype), name_of(kv_dtype));
  }
  if ((signature.head_dim != 64 && signature.head_dim != 128) || signature.value_dim != signature.head_dim) {
    fail(ErrorCode::unsupported,
         "attention on a GPU takes a head dim of 64 or 128, the same for keys and values, not {} and {}",
         signature.head_dim, signature.value_dim);
  }
  return {signature.dtype, kv_dtype, signature.head_dim, signature.paged, signature.dropout};
}

std::string attention_source(AttentionModule module, const ProgramData& mask, const ProgramData& score) {
  const Formats& formats = module.formats;
  const std::string config = fmt::format(
      "struct Config {{\n"
      "using Element = {};\n"
      "using Stored = {};\n"
      "static constexpr i32 head_dim = {};\n"
      "static constexpr bool paged = {};\n"
      "static constexpr bool dropout = {};\n"
      "{}}};\n",
      stored_type(formats.dtype), stored_type(formats.kv_dtype), formats.head_dim, formats.paged, formats.dropout,
      module.config);
  const std::string table_entries = module.fills_score_tables ? TableKernels::entries(score, "Score") : "";
  module.includes.emplace_back(table_entries.empty() ? "language/reads.cuh" : "plan/tables.cuh");
  const ProgramParts score_parts{
      .name = "Score", .tables = !table_entries.empty(), .coarse_tanh = formats.dtype == DType::bf16};
  return emit_file(module.includes, config + "\n" + emit_program(mask, {.name = "Mask"}) + "\n" +
                                        emit_program(score, score_parts) + table_entries + module.entries);
}

std::string attention_entry(const char* name, const char* arguments, int threads, int blocks_per_multiprocessor) {
  return emit_entry(
      fmt::format("maskl_{}", name), threads,
      std::array<std::string, 3>{fmt::format("{} args", arguments), "Mask::Data mask", "Score::Data score"},
      fmt::format("{}_kernel<Config, Mask, Score>(args, mask, score)", name), blocks_per_multiprocessor);
}

}  // namespace maskl::cuda
