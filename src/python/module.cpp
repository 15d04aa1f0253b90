// maskl._native: the library as the maskl package calls it. Whatever can compile or compute runs without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "analysis.hpp"
#include "arguments.hpp"
#include "arrays.hpp"
#include "maskl/capacity.hpp"
#include "maskl/experimental.hpp"
#include "maskl/maskl.hpp"
#include "recent_plans.hpp"

namespace maskl::python {
namespace {

/// Takes a call's scratch memory from q's framework. The blocks go back after the call, when the GIL is held again;
/// torch's allocator orders their reuse after the work on the current stream.
class FrameworkAllocator final : public Allocator {
 public:
  FrameworkAllocator(nb::handle allocate, nb::handle q) : allocate_(allocate), q_(q) {}

  void* allocate(std::size_t bytes, Device device, Stream /*stream*/) override {
    const nb::gil_scoped_acquire held;
    blocks_.push_back(allocate_(q_, bytes + workspace_alignment));
    return workspace_of(blocks_.back(), device).data;
  }
  void release(void* /*data*/, std::size_t /*bytes*/, Device /*device*/, Stream /*stream*/) noexcept override {}

 private:
  nb::handle allocate_, q_;
  std::vector<nb::object> blocks_;
};

/// A plan, with the shapes that update() needs again.
struct ShapedPlan {
  Plan plan;
  Tensor q, k, v;
  bool trusts_reads;
};

/// A call's Python arguments are (q, k, v, params, options, stream, status, keeps_plans, heads_third). With the last,
/// q, k, v and a forward call's out are [batch, length, heads, dim], unless they are packed.
Tensor heads_second(const Tensor& tensor, const nb::tuple& given) {
  return given[8].ptr() == Py_True && tensor.rank == 4 ? tensor.transposed(1, 2) : tensor;
}

Call call_from(const nb::tuple& given) {
  const Tensor q = heads_second(tensor_of(given[0], "q"), given);
  const Tensor k = heads_second(tensor_of(given[1], "k"), given);
  const Tensor v = heads_second(tensor_of(given[2], "v"), given);
  Call call = call_of(q, k, v, given[3], nb::cast<nb::dict>(given[4]), nb::cast<std::uintptr_t>(given[5]));
  call.options.status = nb::cast<const Status&>(given[6]);
  return call;
}

/// The caller's plan, or one that was kept from a call like this one, or null.
std::shared_ptr<const Plan> plan_for(const Attention& attention, const Call& call, const nb::tuple& given,
                                     const ShapedPlan* plan, nb::handle allocate) {
  if (plan != nullptr) return {std::shared_ptr<void>(), &plan->plan};
  if (given[7].ptr() != Py_True || call.options.workspace.data != nullptr) return nullptr;
  return recent_plan(attention, call, {.q = given[0], .status = given[6], .allocate = allocate});
}

void forward(const Attention& attention, const nb::tuple& given, const ShapedPlan* plan, nb::handle out, nb::handle lse,
             nb::handle workspace, nb::handle allocate, bool is_new) {
  Call call = call_from(given);
  call.options.clear_unused = is_new;
  Outputs outputs{.out = heads_second(tensor_of(out, "out", Use::write), given)};
  if (!lse.is_none()) outputs.lse = tensor_of(lse, "lse", Use::write);
  if (workspace.is_none()) {
    call.options.allocator = std::make_shared<FrameworkAllocator>(allocate, given[0]);
  } else {
    call.options.workspace = workspace_of(workspace, call.inputs.q.device);
  }
  const std::shared_ptr<const Plan> planned = plan_for(attention, call, given, plan, allocate);
  const nb::gil_scoped_release released;
  if (planned) {
    attention.forward(*planned, call.inputs, outputs, call.options);
  } else {
    attention.forward(call.inputs, outputs, call.options);
  }
}

/// (d_out, d_lse, dq, dk, dv, d_params, d_sinks), of which d_lse and d_sinks may be None.
Gradients gradients_from(const nb::tuple& given, Device device) {
  Gradients gradients{.d_out = tensor_of(given[0], "d_out"),
                      .dq = tensor_of(given[2], "dq", Use::write),
                      .dk = tensor_of(given[3], "dk", Use::write),
                      .dv = tensor_of(given[4], "dv", Use::write),
                      .d_params = params_of(given[5], device)};
  if (!given[1].is_none()) gradients.d_lse = tensor_of(given[1], "d_lse");
  if (!given[6].is_none()) gradients.d_sinks = tensor_of(given[6], "d_sinks", Use::write);
  return gradients;
}

void backward(const Attention& attention, const nb::tuple& given, const ShapedPlan* plan, nb::handle out,
              nb::handle lse, const nb::tuple& given_gradients, nb::handle allocate) {
  Call call = call_from(given);
  const Outputs outputs{.out = tensor_of(out, "out"), .lse = tensor_of(lse, "lse")};
  const Gradients gradients = gradients_from(given_gradients, call.inputs.q.device);
  call.options.allocator = std::make_shared<FrameworkAllocator>(allocate, given[0]);
  call.options.for_backward = true;
  call.options.trust_reads = true;  // Forward has judged them.
  const std::shared_ptr<const Plan> planned = plan_for(attention, call, given, plan, allocate);
  const nb::gil_scoped_release released;
  if (planned) {
    attention.backward(*planned, call.inputs, outputs, gradients, call.options);
  } else {
    attention.backward(call.inputs, outputs, gradients, call.options);
  }
}

ShapedPlan plan(const Attention& attention, const nb::tuple& given, bool for_backward, nb::handle workspace) {
  Call call = call_from(given);
  call.options.for_backward = for_backward;
  const Inputs& inputs = call.inputs;
  call.options.workspace = workspace_of(workspace, inputs.q.device);
  return {without_gil([&] { return attention.plan(inputs, call.options); }), inputs.q, inputs.k, inputs.v,
          call.options.trust_reads};
}

/// The call gives the types, the device and the parameters. The sizes are in the order of _capacity.py.
Capacity capacity_from(const Inputs& like, const nb::list& sizes) {
  const auto size = [&](std::size_t index) { return nb::cast<std::int64_t>(sizes[index]); };
  return {.device = like.q.device,
          .dtype = like.q.dtype,
          .head_dim = nb::cast<int>(sizes[0]),
          .value_dim = nb::cast<int>(sizes[1]),
          .kv_dtype = like.k.dtype,
          .heads = size(2),
          .kv_heads = size(3),
          .batch = size(4),
          .max_q_len = size(5),
          .max_kv_len = size(6),
          .q_tokens = size(7),
          .kv_tokens = size(8),
          .page_size = size(9),
          .params = like.params};
}

ShapedPlan plan_for_capacity(const Attention& attention, const nb::tuple& given, const nb::list& sizes,
                             nb::handle workspace) {
  Call call = call_from(given);
  const Capacity capacity = capacity_from(call.inputs, sizes);
  call.options.workspace = workspace_of(workspace, capacity.device);
  const Tensor unset{.device = capacity.device};
  return {without_gil([&] { return maskl::plan_for(attention, capacity, call.options); }), unset, unset, unset,
          call.options.trust_reads};
}

template <auto size>
std::size_t bytes_for_capacity(const Attention& attention, const nb::tuple& given, const nb::list& sizes) {
  const Call call = call_from(given);
  const Capacity capacity = capacity_from(call.inputs, sizes);
  return without_gil([&] { return size(attention, capacity, call.options); }) + workspace_alignment;
}

void update(ShapedPlan& shaped, nb::handle params, const nb::dict& options, std::uintptr_t stream) {
  const Call call = call_of(shaped.q, shaped.k, shaped.v, params, options, stream);
  without_gil([&] { shaped.plan.update(call.inputs, call.options); });
}

/// (call, backward, d_params)
Signature signature_from(nb::handle given) {
  Signature signature = signature_of(call_from(nb::cast<nb::tuple>(given[0])).inputs);
  signature.backward = nb::cast<bool>(given[1]);
  for (const nb::handle name : given[2]) signature.d_params.push_back(nb::cast<std::string>(name));
  return signature;
}

void prepare(const Attention& attention, nb::handle given) {
  const Signature signature = signature_from(given);
  without_gil([&] { attention.prepare(signature); });
}

bool is_prepared(const Attention& attention, nb::handle given) {
  const Signature signature = signature_from(given);
  return without_gil([&] { return attention.is_prepared(signature); });
}

nb::bytes exported(const Attention& attention, const nb::list& given, const nb::list& archs) {
  ExportOptions options;
  for (const nb::handle arch : archs) options.archs.push_back(nb::cast<std::string>(arch));
  std::vector<Signature> signatures;
  for (const nb::handle each : given) signatures.push_back(signature_from(each));
  const std::string bundle = without_gil([&] { return export_bundle(attention, signatures, options); });
  return nb::bytes(bundle.data(), bundle.size());
}

/// The attention, and its mask, score and constants.
nb::tuple loaded(const nb::bytes& bundle, bool allow_compiling) {
  const std::string_view bytes(bundle.c_str(), bundle.size());
  const Attention attention = without_gil([&] { return load_bundle(bytes, {allow_compiling}).attention; });
  const nb::dict constants;
  for (const Param& constant : attention.source().constants) {
    const auto store = [&]<class Held>(const Held& held) {
      if constexpr (!std::is_same_v<Held, Tensor>) constants[constant.name.c_str()] = held;
    };
    std::visit(store, constant.value.held);
  }
  return nb::make_tuple(attention, attention.source().mask, attention.source().score, constants);
}

/// Each part is (out, lse).
void merge_parts(nb::handle first, nb::handle second, nb::handle merged, std::uintptr_t stream) {
  const auto part = [](nb::handle pair, Use use) {
    return Outputs{tensor_of(pair[0], "a part's output", use), tensor_of(pair[1], "a part's lse", use)};
  };
  const std::array parts{part(first, Use::read), part(second, Use::read), part(merged, Use::write)};
  without_gil([&] { merge(parts[0], parts[1], parts[2], {.stream = reinterpret_cast<Stream>(stream)}); });
}

template <auto size>
std::size_t bytes_for(const Attention& attention, const nb::tuple& given, bool for_backward) {
  Call call = call_from(given);
  call.options.for_backward = for_backward;
  return without_gil([&] { return (attention.*size)(call.inputs, call.options); }) + workspace_alignment;
}

nb::tuple to_python(const BlockMask& mask) {
  return nb::make_tuple(nb::bytearray(mask.blocks.data(), mask.blocks.size()),
                        nb::make_tuple(mask.batch, mask.heads, mask.rows, mask.columns));
}

nb::tuple block_mask(const Attention& attention, const nb::tuple& given, std::int64_t rows, std::int64_t columns) {
  const Call call = call_from(given);
  const BlockMaskOptions options{.block_rows = rows,
                                 .block_columns = columns,
                                 .stream = call.options.stream,
                                 .check_reads = call.options.check_reads,
                                 .threads = call.options.threads,
                                 .trust_reads = call.options.trust_reads};
  return to_python(without_gil([&] { return attention.block_mask(call.inputs, options); }));
}

nb::tuple planned_block_mask(const ShapedPlan& shaped, std::int64_t rows, std::int64_t columns, std::uintptr_t stream) {
  const BlockMaskOptions options{.block_rows = rows,
                                 .block_columns = columns,
                                 .stream = reinterpret_cast<Stream>(stream),
                                 .trust_reads = shaped.trusts_reads};
  return to_python(without_gil([&] { return shaped.plan.block_mask(options); }));
}

Attention compile_source(std::string mask, std::string score, nb::handle constants) {
  const Source source{std::move(mask), std::move(score), params_of(constants, Device::cpu())};
  return without_gil([&] { return compile(source); });
}

nb::list parameters(const Attention& attention) {
  nb::list result;
  for (const Parameter& each : attention.parameters()) {
    result.append(nb::make_tuple(each.type.name, each.in_mask, each.in_score));
  }
  return result;
}

nb::tuple simplified(const Attention& attention) {
  const experimental::Description description = without_gil([&] { return experimental::describe(attention); });
  return nb::make_tuple(description.mask, description.score);
}

void raise_in_python(const Error& error) {
  // A message can quote a line of the source that was cut inside a character.
  const auto length = static_cast<Py_ssize_t>(std::strlen(error.what()));
  const nb::object message = nb::steal(PyUnicode_DecodeUTF8(error.what(), length, "replace"));
  nb::object span = nb::none();
  if (error.span()) span = nb::make_tuple(error.span()->in_score, error.span()->begin, error.span()->end);
  const nb::object raised =
      nb::module_::import_("maskl._error").attr("from_native")(message, static_cast<int>(error.code()), span);
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
}

void define(nb::module_& module) {
  using namespace nb::literals;

  // Cached programs live until the interpreter exits.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      raise_in_python(error);
    }
  });

  nb::class_<Status>(module, "Status")
      .def(nb::init<bool>())
      .def("poll", &Status::poll)
      .def("check", &Status::check, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<ShapedPlan>(module, "Plan")
      .def("update", update)
      .def("block_mask", planned_block_mask)
      .def("poll", [](const ShapedPlan& shaped) { shaped.plan.status().poll(); })
      .def("check", [](const ShapedPlan& shaped) { without_gil([&] { shaped.plan.check(); }); });
  nb::class_<Attention>(module, "Attention")
      .def("forward", forward, "call"_a, "plan"_a.none(), "out"_a, "lse"_a.none(), "workspace"_a.none(), "allocate"_a,
           "is_new"_a = false)
      .def("backward", backward, "call"_a, "plan"_a.none(), "out"_a, "lse"_a, "gradients"_a, "allocate"_a)
      .def("plan", plan)
      .def("plan_for", plan_for_capacity)
      .def("plan_bytes_for", bytes_for_capacity<plan_bytes_for>)
      .def("workspace_bytes_for", bytes_for_capacity<workspace_bytes_for>)
      .def("prepare", prepare)
      .def("is_prepared", is_prepared)
      .def("export_bundle", exported)
      .def("plan_bytes", bytes_for<&Attention::plan_bytes>)
      .def("workspace_bytes", bytes_for<&Attention::workspace_bytes>)
      .def("block_mask", block_mask)
      .def("parameters", parameters)
      .def("variables", experimental::variables)
      .def("simplified", simplified);

  define_analysis(module);
  module.def("compile", compile_source);
  module.def("load_bundle", loaded);
  module.def("merge", merge_parts);
  module.def("options", list_options);
  module.def("version", version);
  module.def("add_nvrtc_directory", experimental::add_nvrtc_directory);
  module.def("counters", [] {
    const experimental::Counters counters = experimental::counters();
    return nb::make_tuple(counters.compilations, counters.disk_hits);
  });
}

}  // namespace
}  // namespace maskl::python

NB_MODULE(_native, module) { maskl::python::define(module); }  // NOLINT(performance-unnecessary-value-param)
