#pragma once

#include "options.hpp"
#include "report.hpp"

namespace masklc {

Report check(const Options& options);
Report emit(const Options& options);
Report explain(const Options& options);
Report show(const Options& options);
Report eval(const Options& options);
Report blocks(const Options& options);
Report run(const Options& options);
Report bench(const Options& options);
Report export_bundle(const Options& options);
Report cache(const Options& options);
Report doctor(const Options& options);

}  // namespace masklc
