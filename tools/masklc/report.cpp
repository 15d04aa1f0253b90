#include "report.hpp"

#include <nlohmann/json.hpp>

namespace masklc {

std::string Report::json() const {
  using Json = nlohmann::ordered_json;
  Json object = Json::object();
  for (const auto& [path, field] : fields) {
    object[Json::json_pointer("/" + path)] = std::visit([](const auto& value) { return Json(value); }, field);
  }
  return object.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace masklc
